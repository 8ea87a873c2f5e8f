"""The kernels that stand in for a network's stock layers while it trains."""

import copy
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import fapr_fast as fapr
from fapr_fast.ops.learning.convolution import FastConvolutions
from fapr_fast.ops.learning.splines import Splines, cubic_splines
from tests.cpu.test_kernels import quick, thread_count_restored  # noqa: F401
from tests.ops.oracle import assert_near

sides, channels = st.integers(1, 37), st.sampled_from([1, 3, 16, 21, 70])


def kernels_behind(result):
    """The names of our own nodes in the graph that made `result`."""
    seen, waiting = set(), [result.grad_fn]
    while waiting:
        seen.add(node := waiting.pop())
        waiting += [parent for parent, _ in node.next_functions if parent and parent not in seen]
    return {node.name() for node in seen} & {"Conv3x3Backward", "SplinesBackward"}


def with_gradients(network, x, grad, mode=nullcontext):
    x = x.detach().requires_grad_()
    with mode():
        y = network(x)
    return y, *torch.autograd.grad(y, [x, *network.parameters()], grad.to(y))


@quick
@given(st.integers(1, 3), channels, channels, sides, sides, st.booleans(), st.booleans(), st.integers(1, 3))
def test_a_convolution_and_its_gradients_match_float64(batch, inputs, outputs, height, width, bias, last, threads):
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    layout = torch.channels_last if last else torch.contiguous_format
    layer = nn.Conv2d(inputs, outputs, 3, padding=1, bias=bias).to(memory_format=layout)
    x = torch.randn(batch, inputs, height, width).contiguous(memory_format=layout)
    grad = torch.randn(batch, outputs, width, height).mT
    ours = with_gradients(layer, x, grad, FastConvolutions)
    assert kernels_behind(ours[0]) == {"Conv3x3Backward"}
    for found, exact in zip(ours, with_gradients(layer.double(), x.double(), grad), strict=True):
        assert_near(found, exact, 1e-4)


UNUSUAL_USES = {
    "recomputed": lambda layer, x: checkpoint(lambda maps: layer(maps).tanh(), x, use_reentrant=False),
    "zeros without memory": lambda layer, x: layer(x).sgn() + layer(x),
    "lazy sign": lambda layer, x: (torch.complex(x, layer(x)).conj() * (1 + 2j)).real,
    "viewed as tokens": lambda layer, x: layer(x).permute(0, 2, 3, 1).view(-1, 4).view(x.shape),
}


@pytest.mark.parametrize("use", UNUSUAL_USES.values(), ids=UNUSUAL_USES)
def test_a_channels_last_layer_behaves_as_pytorchs_in_unusual_networks(use):
    layer, (x, grad) = nn.Conv2d(4, 4, 3, padding=1).to(memory_format=torch.channels_last), torch.randn(2, 2, 4, 9, 9)

    def network(maps):
        return use(layer, maps)

    network.parameters = layer.parameters
    ours = with_gradients(network, x, grad, FastConvolutions)
    assert kernels_behind(ours[0]) == {"Conv3x3Backward"}
    assert_near(ours, with_gradients(network, x, grad))


def test_a_first_layer_needs_no_gradient_of_its_sliced_and_expanded_input():
    layer, x = nn.Conv2d(3, 5, 3, padding=1), torch.randn(2, 1, 20, 30)[..., 1::2].expand(-1, 3, -1, -1)
    with FastConvolutions():
        (ours,) = torch.autograd.grad(layer(x).relu_().sum(), layer.weight)
    assert_near(ours, torch.autograd.grad(layer.double()(x.double()).relu().sum(), layer.weight)[0], 1e-4)


@pytest.mark.parametrize(
    "change",
    [{"stride": 2}, {"padding": 0}, {"dilation": 2}, {"groups": 2}, {"kernel_size": 1}, {"padding_mode": "reflect"}],
    ids=str,
)
def test_other_convolutions_stay_pytorchs(change):
    layer, x = nn.Conv2d(4, 4, **{"kernel_size": 3, "padding": 1} | change), torch.randn(2, 4, 9, 9)
    with FastConvolutions():
        y = layer(x)
    assert not kernels_behind(y) and torch.equal(y, layer(x))


@pytest.mark.parametrize("setting", [fapr.reference, lambda: torch.autocast("cpu")], ids=["reference", "autocast"])
def test_the_kernels_stand_aside(setting):
    with setting(), FastConvolutions():
        assert not kernels_behind(nn.Conv2d(4, 4, 3, padding=1)(torch.randn(2, 4, 9, 9)))


def test_a_wrong_input_gets_pytorchs_error():
    with FastConvolutions(), pytest.raises(RuntimeError, match="to have 4 channels"):
        nn.Conv2d(4, 4, 3, padding=1)(torch.randn(2, 5, 9, 9))


@quick
@given(sides, channels, st.integers(1, 3))
def test_the_splines_and_their_gradient_match_float64(rows, count, threads):
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    x, grad = (1.5 * torch.randn(count, rows).T).requires_grad_(), torch.randn(rows, count, 8).mT
    ours, exact = Splines.apply(x), cubic_splines(x.double()).mT
    torch.testing.assert_close(ours.double(), exact, atol=2e-6, rtol=0)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad.to(y))[0] for y in (ours, exact)), atol=2e-5, rtol=0)


def test_the_splines_have_a_second_derivative():
    x, grad = torch.randn(5, 7, requires_grad=True), torch.randn(5, 8, 7)
    slopes = (torch.autograd.grad(y, x, grad, create_graph=True)[0] for y in (Splines.apply(x), cubic_splines(x).mT))
    torch.testing.assert_close(*(torch.autograd.grad(slope.square().sum(), x)[0] for slope in slopes))


def test_ukan_learns_as_it_does_in_float64():
    network, x, grad = fapr.bases.UKAN((16, 24, 32)).eval(), torch.rand(2, 3, 64, 64), torch.randn(2, 1, 64, 64)
    ours = with_gradients(network, x, grad, FastConvolutions)
    exact = with_gradients(copy.deepcopy(network).double(), x.double(), grad)
    assert kernels_behind(ours[0]) == {"Conv3x3Backward", "SplinesBackward"}
    assert_near(*(torch.cat([tensor.flatten() for tensor in each]) for each in (ours, exact)), 1e-4)

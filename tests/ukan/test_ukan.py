import copy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy.interpolate import BSpline
from torch import nn

import fapr_fast as fapr
from fapr_fast.bases.networks.ukan import UKAN, published_preprocess
from fapr_fast.cost import count_executed
from fapr_fast.ops.learning.splines import cubic_splines


def uneven_ukan(widths=(16, 24, 40), **options):
    """With statistics and splines far from their first values, so that each shows in the result."""
    network = UKAN(widths, **options).eval().requires_grad_(False)
    for name, tensor in network.state_dict().items():
        if name.endswith(("running_mean", "bias", "spline_weight")):
            tensor.add_(0.3 * torch.randn_like(tensor))
        elif name.endswith("running_var"):
            tensor.uniform_(0.2, 0.6)
    return network


def exact(network, images):
    return copy.deepcopy(network).double().logits_and_pyramid(images.double())


def assert_near(ours, expected, atol=1e-4):
    torch.testing.assert_close(ours, expected, atol=atol, rtol=0, check_dtype=False)


def test_the_published_size():
    assert sum(parameter.numel() for parameter in UKAN().parameters()) == 6_356_689


@pytest.mark.parametrize("fused", [True, False])
def test_matches_the_authors_implementation(real_data, fused):
    network = UKAN.from_state_dict(load_file(real_data / "ukan_check/weights.safetensors"))
    expected = load_file(real_data / "ukan_check/expected.safetensors")
    with torch.set_grad_enabled(not fused):
        logits, pyramid = network.logits_and_pyramid(expected["input"])
    assert_near([logits, *pyramid], [expected[name] for name in ("logits", "t1", "t2", "t3", "t4", "bottleneck")])


def test_splines_match_scipy():
    knots = np.linspace(-2.2, 2.2, 12)
    x = np.concatenate([np.linspace(-3, 3, 241), knots, [-1e30, 1e30]])
    expected = np.stack([BSpline.basis_element(knots[j : j + 5], extrapolate=False)(x) for j in range(8)], 1)
    assert_near(cubic_splines(torch.from_numpy(x)), torch.from_numpy(np.nan_to_num(expected)), 1e-12)


@pytest.mark.parametrize("size", [(64, 32), (37, 50), (1, 1)])
@torch.no_grad()
def test_fused_inference_matches_float64_at_any_size(size):
    network, images = uneven_ukan(classes=2), torch.randn(2, 3, *size)
    logits, pyramid = network.logits_and_pyramid(images)
    assert logits.shape == (2, 2, *size)
    expected = [(count, -(-size[0] // 2**k), -(-size[1] // 2**k)) for k, count in enumerate(network.channels, 1)]
    assert [level.shape[1:] for level in pyramid] == expected
    assert_near((logits, pyramid), exact(network, images))


def test_inference_is_fused_except_under_reference():
    network, images = uneven_ukan(), torch.randn(1, 3, 32, 32)
    assert "native_batch_norm" not in count_executed(network, images).uncounted
    with fapr.reference():
        assert "native_batch_norm" in count_executed(network, images).uncounted


@torch.no_grad()
def test_edited_weights_take_effect_at_once():
    network, images = uneven_ukan(), torch.randn(1, 3, 32, 32)
    first = network(images)
    for tensor, other in zip(network.state_dict().values(), uneven_ukan().state_dict().values(), strict=True):
        tensor.data.copy_(other)
    assert not torch.allclose(network(images), first, atol=1e-2)
    assert_near(network(images), exact(network, images)[0])


@torch.no_grad()
def test_hooks_on_inner_layers_fire():
    network, seen = uneven_ukan(), []
    for layer in (network.encoder2.conv[4], network.block1[0].layer.fc2):
        layer.register_forward_hook(lambda layer, inputs, output: seen.append(output.shape))
    network(torch.randn(1, 3, 32, 32))
    assert seen == [(1, 4, 16, 16), (1, 2, 2, 24)]


def test_training_lowers_the_loss_and_reaches_every_weight():
    network, images = UKAN((16, 16, 16)), torch.rand(2, 3, 32, 32)
    optimiser, losses = torch.optim.Adam(network.parameters(), 3e-2), []
    for _ in range(8):
        optimiser.zero_grad()
        losses.append(nn.functional.binary_cross_entropy_with_logits(network(images), (images[:, :1] > 0.8).float()))
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < 0.9 * losses[0]
    assert all(parameter.grad is not None for parameter in network.parameters())


def test_attaches_with_its_pyramid_and_published_preprocessing():
    network, images = uneven_ukan(), torch.rand(1, 3, 45, 70)
    output = fapr.attach(network, preprocess="ukan", size=None)(images)
    assert_near((output.logits, list(output.features)), exact(network, published_preprocess(images)))


def test_published_preprocessing_normalises_blue_with_the_statistics_of_red():
    pixel = published_preprocess(torch.tensor([0.631, 0.456, 0.256]).view(1, 3, 1, 1))
    assert (255 * pixel).flatten().tolist() == pytest.approx([-1, 0, 1], abs=1e-5)


def test_checkpoints_that_would_give_wrong_masks_are_refused():
    state = UKAN((8, 8, 8)).state_dict()
    assert UKAN.from_state_dict({name: tensor.bfloat16().float() for name, tensor in state.items()}).widths == (8, 8, 8)
    state["block2.0.layer.fc3.grid"][3, 5] += 0.1
    with pytest.raises(ValueError, match=r"fc3\.grid is not the uniform knots"):
        UKAN.from_state_dict(state)
    with pytest.raises(ValueError, match="not U-KAN's weights"):
        UKAN.from_state_dict(nn.Linear(2, 2).state_dict())


@torch.no_grad()
def test_an_export_holds_no_fused_op():
    network, images = uneven_ukan((8, 8, 8)), torch.randn(1, 3, 32, 32)
    program = torch.export.export(network, (images,))
    assert not any("fapr" in str(node.target) for node in program.graph.nodes)
    assert_near(program.module()(images), network(images))

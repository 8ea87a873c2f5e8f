"""The fused replay against the network's own layers in float64."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fapr_fast import attach, reference
from fapr_fast.ops.backends import warn_once
from fapr_fast.ops.precision import low_precision


class Residual(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(8 if index else 3, 8, 3, 1 if index else 2, 1) for index in range(3))
        self.norms = nn.ModuleList([nn.BatchNorm2d(8), nn.BatchNorm2d(8, affine=False), nn.BatchNorm2d(8, eps=0.1)])
        self.head = nn.Conv2d(8, 1, 3, padding=1)
        self.join = join

    def forward(self, x):
        skip = self.norms[0](self.convs[0](x)).relu_()
        x = self.norms[2](self.convs[2](self.norms[1](self.convs[1](skip)).relu()))
        return self.head(self.join(x, skip))


class Operators(TorchDispatchMode):
    def __init__(self):
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__.partition(".")[0])
        return func(*args, **kwargs or {})


def add_in_place(x, skip):
    return x.add_(skip).relu_()


JOINS = {
    "in place": add_in_place,
    "skip first": lambda x, skip: (skip + x).relu(),
    "into the skip": lambda x, skip: skip.add_(x).relu(),
    "scaled": lambda x, skip: torch.add(x, skip, alpha=2).relu(),
    "read twice": lambda x, skip: x.relu() + x,
    "batch in a view": lambda x, skip: x.relu().view(len(x), -1).softmax(1).view(x.shape) * 999,
}


@pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)
def test_fused_layers_give_the_plain_result(with_statistics, join):
    model, images = with_statistics(Residual(join)), torch.rand(3, 3, 18, 26)
    options = {"size": (18, 26), "taps": ["convs.1:input", "convs.2:input", "head:input"]}
    base = attach(model, fuse=True, **options)
    expected = attach(model.double(), **options)(images.double())
    torch.testing.assert_close(base(images), expected, check_dtype=False, atol=2e-5, rtol=1e-4)
    with Operators() as fused:
        base(images[:1])
    assert "packed" in fused.names and "convolution" not in fused.names
    assert not any("batch_norm" in name for name in fused.names)
    with reference(), Operators() as plain:
        base(images)
    assert plain.names.count("convolution") == 4


def test_the_mask_alone_is_fused_through_taps_and_copies_none(with_statistics):
    model, images = with_statistics(Residual(add_in_place)).eval(), torch.rand(2, 3, 16, 16)
    for fuse in False, True:
        base = attach(model, size=16, taps=["convs.0", "norms.1", "norms.2"], fuse=fuse)
        base.mask_only(images)
        with Operators() as seen:
            output = base.mask_only(images)
        torch.testing.assert_close(output.logits, torch.nn.functional.interpolate(model(images), 16, mode="bilinear"))
        assert output.features == () and "avg_pool2d" not in seen.names
        assert any("batch_norm" in name for name in seen.names) != fuse
        assert fuse or seen.names.count("clone") == 1  # of the caller's images


def test_a_tap_before_the_norm_is_not_folded_away(with_statistics):
    model, images = with_statistics(Residual(add_in_place)), torch.rand(2, 3, 16, 16)
    fused, plain = (attach(model, size=16, taps=["convs.0", "norms.1", "norms.2"], fuse=f) for f in (True, False))
    torch.testing.assert_close(fused(images), plain(images))


def test_a_branch_on_values_runs_the_plain_layers_and_says_so():
    model = Residual(lambda x, skip: x if skip.max() > 1e3 else -x).eval()
    images = 1e5 * torch.rand(1, 3, 16, 16)
    warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="slower plain layers"):
        fused = attach(model, size=16, fuse=True)(images)
    torch.testing.assert_close(fused, attach(model, size=16)(images))


@pytest.mark.parametrize("load", ["base", "assign", "network"])
def test_folded_weights_never_go_stale(with_statistics, load):
    base, other = (attach(with_statistics(Residual(add_in_place)), size=16, fuse=True) for _ in range(2))
    images = torch.rand(1, 3, 16, 16)
    base(images)
    if load == "network":
        base.network.load_state_dict(other.network.state_dict())
    else:
        base.load_state_dict(other.state_dict(), assign=load == "assign")
    assert torch.equal(base(images).logits, other(images).logits)
    assert torch.equal(copy.deepcopy(base)(images).logits, other(images).logits)
    assert len(pickle.dumps(base.packs)) < 200


@pytest.mark.parametrize(
    ("arch", "encoder", "whole"),
    [("unet", "resnet18", True), ("linknet", "resnet18", False), ("deeplabv3plus", "mobilenet_v2", False)],
)
def test_real_networks_run_fused_in_either_precision(with_statistics, recwarn, arch, encoder, whole):
    smp = pytest.importorskip("segmentation_models_pytorch")
    base = attach(with_statistics(smp.create_model(arch, encoder, None)), "imagenet", size=64)
    images = torch.rand(2, 1, 64, 64)
    exact = base(images)
    assert torch.equal(exact.logits, base.network(base.preprocess(images.repeat(1, 3, 1, 1))))
    warn_once.cache_clear()
    with low_precision():
        low = base.mask_only(images).logits
        with Operators() as fused:
            assert torch.equal(base.mask_only(images[1:]).logits, low[1:])
    assert 0 < (low - exact.logits).norm() < 0.1 * exact.logits.norm()  # random weights amplify rounding
    assert fused.names.count("packed") == 1 if whole else "packed" in fused.names
    base.fuse = True
    torch.testing.assert_close(base(images), exact, atol=1e-4, rtol=1e-3)
    assert not [warning for warning in recwarn if "slower" in str(warning.message)]

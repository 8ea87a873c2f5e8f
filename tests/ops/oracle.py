"""Comparison with float64 definitions, and the fixtures of tests that serve every back end."""

import os
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import fapr_fast as fapr

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 3e-2, torch.float16: 4e-3}

every_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@pytest.fixture
def device():
    """The GPU where there is one, with TF32 off."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield "cuda" if torch.cuda.is_available() and not INTERPRETED else "cpu"


@pytest.fixture
def poisoned_memory(monkeypatch):
    """Fill what `torch.empty` and its kin return with NaN, so that an element left unwritten shows."""
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    # torch.use_deterministic_algorithms would spend seconds importing the compiler.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    yield
    torch._C._set_deterministic_algorithms(False)


def sliced(tensor):
    """Gaps between the elements, and a start that is not aligned."""
    wide = tensor.new_full((*tensor.shape[:-1], 2 * tensor.shape[-1] + 1), torch.nan)
    return wide[..., 1::2].copy_(tensor)


def shifted(tensor):
    """Dense, but with a start that is not aligned."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


LAYOUTS = {
    "channels_last": lambda tensor: tensor.to(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor,
    "sliced": sliced,
    "shifted": shifted,
    "transposed": lambda tensor: tensor.mT.contiguous().mT if tensor.dim() == 4 else tensor,
    "expanded": lambda tensor: tensor[:1].expand_as(tensor),
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def on_tensors(function, tree):
    return tree_map_only(torch.Tensor, function, tree)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def error(actual, expected):
    """The relative norm of the difference; values near 0 are compared absolutely."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-6))


def assert_near(actual, expected, tolerance=1e-4):
    for index, (one, other) in enumerate(zip(tensors(actual), tensors(expected), strict=True)):
        assert one.shape == other.shape
        assert error(one, other) <= tolerance, f"tensor {index} of shape {tuple(one.shape)}"


def differentiate(function, arguments, layout=None):
    """The results of a call, and the gradient of every tensor argument for fixed random result gradients."""
    arguments = on_tensors(lambda tensor: tensor.detach().requires_grad_(), arguments)
    results = tensors(function(*arguments))
    generator = torch.Generator().manual_seed(1)
    # Rounded to bf16, so that every dtype sees the same values.
    grads = [torch.randn(result.shape, generator=generator).bfloat16().to(result) for result in results]
    if layout not in (None, LAYOUTS["expanded"]):
        grads = [layout(grad) for grad in grads]
    return results, torch.autograd.grad(results, tensors(arguments), grads)


def exactly(function, arguments, device="cpu"):
    with fapr.reference():
        return differentiate(function, on_tensors(lambda tensor: tensor.to(device, torch.float64), arguments))


def assert_matches_float64(function, arguments, device, dtype=torch.float32, layout=None, slack=1):
    """Values and gradients agree with the plain definition in float64."""
    arguments = on_tensors(partial(torch.Tensor.to, device=device, dtype=dtype), arguments)
    arguments = arguments if layout is None else on_tensors(layout, arguments)
    actual = differentiate(function, arguments, layout)
    assert_near(actual, exactly(function, arguments), slack * TOLERANCES[dtype])
    return actual

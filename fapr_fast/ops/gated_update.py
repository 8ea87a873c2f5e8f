"""The gated move of a mask towards a candidate."""

from typing import Any

from torch import Tensor

from fapr_fast.ops.backends import runs_definition
from fapr_fast.ops.checks import check_companion, check_maps
from fapr_fast.ops.registry import Kernel, differentiate


def definition(mask: Tensor, candidate: Tensor, pixel_gate: Tensor, sample_gate: Tensor) -> Tensor:
    gate = sample_gate.view(-1, 1, 1, 1) * pixel_gate
    return ((1 - gate) * mask + gate * candidate).to(mask.dtype)


def _check(mask: Tensor, candidate: Tensor, pixel_gate: Tensor, sample_gate: Tensor, mixed: bool = True) -> None:
    check_maps("mask", mask)
    shape = mask.shape
    check_companion("candidate", candidate, shape, mask, mixed)
    check_companion("pixel_gate", pixel_gate, shape, mask, mixed)
    check_companion("sample_gate", sample_gate, (shape[0],), mask, mixed)


def _check_backward(grad: Tensor, mask: Tensor, *rest: Any) -> None:
    _check(mask, *rest)
    check_companion("grad", grad, mask.shape, mask, mixed=True)


def gated_update(mask: Tensor, candidate: Tensor, pixel_gate: Tensor, sample_gate: Tensor) -> Tensor:
    """`(1 - g) * mask + g * candidate` with `g = sample_gate * pixel_gate`; `sample_gate` is (N,)."""
    _check(mask, candidate, pixel_gate, sample_gate, mixed=False)
    return (definition if runs_definition(mask, "gated_update") else _forward)(mask, candidate, pixel_gate, sample_gate)


_INPUTS = "Tensor mask, Tensor candidate, Tensor pixel_gate, Tensor sample_gate"
_forward = Kernel(f"gated_update({_INPUTS}) -> Tensor", lambda mask, *rest: mask.new_empty(mask.shape), _check)
_backward = Kernel(
    f"gated_update_backward(Tensor grad, {_INPUTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    lambda grad, *inputs: tuple(tensor.new_empty(tensor.shape) for tensor in inputs),
    _check_backward,
).overload
differentiate(
    _forward,
    lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    lambda ctx, grad: _backward(grad, *ctx.saved_tensors),
)

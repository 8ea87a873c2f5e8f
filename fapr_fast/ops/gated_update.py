"""The gated move of a mask towards a candidate."""

from torch import Tensor

from fapr_fast.ops.backends import runs_definition
from fapr_fast.ops.checks import check_companion, check_maps
from fapr_fast.ops.registry import Kernel, differentiate


def definition(mask: Tensor, candidate: Tensor, pixel_gate: Tensor, sample_gate: Tensor) -> Tensor:
    gate = sample_gate.view(-1, 1, 1, 1) * pixel_gate
    return ((1 - gate) * mask + gate * candidate).to(mask.dtype)


def gated_update(mask: Tensor, candidate: Tensor, pixel_gate: Tensor, sample_gate: Tensor) -> Tensor:
    """`(1 - g) * mask + g * candidate` with `g = sample_gate * pixel_gate`; `sample_gate` is (N,)."""
    check_maps("mask", mask)
    check_companion("candidate", candidate, mask.shape, mask)
    check_companion("pixel_gate", pixel_gate, mask.shape, mask)
    check_companion("sample_gate", sample_gate, mask.shape[:1], mask)
    return (definition if runs_definition(mask) else _forward)(mask, candidate, pixel_gate, sample_gate)


_INPUTS = "Tensor mask, Tensor candidate, Tensor pixel_gate, Tensor sample_gate"
_forward = Kernel(f"gated_update({_INPUTS}) -> Tensor", lambda mask, *rest: mask.new_empty(mask.shape))
_backward = Kernel(
    f"gated_update_backward(Tensor grad, {_INPUTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    lambda grad, *inputs: tuple(tensor.new_empty(tensor.shape) for tensor in inputs),
)
differentiate(
    _forward,
    lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    lambda ctx, grad: _backward(grad, *ctx.saved_tensors),
)

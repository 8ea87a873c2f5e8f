"""The gated move of a mask towards a candidate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fapr_kernels.common import ceil_div, load, locate, on_input_device

BLOCK = 1024
_INPUTS = ["mask", "candidate", "pixel_gate", "sample_gate", "size"]


@triton.jit
def blend(mask: tl.tensor, candidate: tl.tensor, gate: tl.tensor) -> tl.tensor:
    return (1 - gate) * mask + gate * candidate


@triton.jit(do_not_specialize=_INPUTS)
def update_kernel(
    mask: tl.tensor,
    candidate: tl.tensor,
    pixel_gate: tl.tensor,
    sample_gate: tl.tensor,
    updated: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    sample, first = locate(tl.program_id(0), size, BLOCK)
    index, inside = sample * size + first + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < size - first
    gate = tl.load(sample_gate + sample).to(tl.float32) * load(pixel_gate + index, inside)
    tl.store(updated + index, blend(load(mask + index, inside), load(candidate + index, inside), gate), inside)


@triton.jit(do_not_specialize=["grad", *_INPUTS])
def update_gradient_kernel(
    grad: tl.tensor,
    mask: tl.tensor,
    candidate: tl.tensor,
    pixel_gate: tl.tensor,
    sample_gate: tl.tensor,
    grads: tl.tuple,
    partials: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    sample, first = locate(tl.program_id(0), size, BLOCK)
    index, inside = sample * size + first + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < size - first
    incoming, opening = load(grad + index, inside), load(pixel_gate + index, inside)
    route = tl.load(sample_gate + sample).to(tl.float32)
    of_gate = incoming * (load(candidate + index, inside) - load(mask + index, inside))
    tl.store(grads[0] + index, incoming * (1 - route * opening), inside)
    tl.store(grads[1] + index, incoming * route * opening, inside)
    tl.store(grads[2] + index, of_gate * route, inside)
    tl.store(partials + tl.program_id(0), tl.sum(of_gate * opening))


@on_input_device
def forward(mask: Tensor, *rest: Tensor) -> Tensor:
    updated, size = mask.new_empty(mask.shape), mask.shape[1:].numel()
    inputs = (tensor.contiguous() for tensor in (mask, *rest))
    update_kernel[(len(mask) * ceil_div(size, BLOCK),)](*inputs, updated, size, BLOCK)
    return updated


@on_input_device
def backward(grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    grads, size = tuple(tensor.new_empty(tensor.shape) for tensor in inputs[:3]), grad.shape[1:].numel()
    partials = grad.new_empty(len(grad), ceil_div(size, BLOCK), dtype=torch.float32)
    dense = (tensor.contiguous() for tensor in (grad, *inputs))
    update_gradient_kernel[(partials.numel(),)](*dense, grads, partials, size, BLOCK)
    return *grads, partials.sum(1).to(inputs[3].dtype)

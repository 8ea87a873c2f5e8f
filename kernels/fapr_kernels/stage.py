"""One repair stage after its decoder, in three launches: context, candidate, and gate with update."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fapr_kernels.common import ceil_div, dot_precision, load, locate, on_input_device
from fapr_kernels.context import fill_context, mask_gradient, store_four
from fapr_kernels.gated_update import blend
from fapr_kernels.head import BLOCK, head_backward, head_logit, hidden_block


@triton.jit
def _own_pixels(pixels: tl.tensor, BP: tl.constexpr) -> tl.tuple:
    sample, first = locate(tl.program_id(0), pixels, BP)
    return sample, first, sample * pixels + first + tl.arange(0, BP), tl.arange(0, BP) < pixels - first


@triton.jit
def _store_gate_inputs(
    maps: tl.tensor, index: tl.tensor, mask: tl.tensor, candidate: tl.tensor, inside: tl.tensor, REMOVES: tl.constexpr
) -> None:
    region = mask * (1 - candidate) if REMOVES else (1 - mask) * candidate
    store_four(maps, index, mask, candidate, candidate - mask, region, inside)


@triton.jit(do_not_specialize=["mask", "decoded", "pixels", "width"])
def candidate_kernel(
    context: tl.tensor,
    head: tl.tuple,
    mask: tl.tensor,
    decoded: tl.tensor,
    candidate_logit: tl.tensor,
    gate_inputs: tl.tensor,
    REMOVES: tl.constexpr,
    pixels: tl.tensor,
    width: tl.tensor,
    UNITS: tl.constexpr,
    PRECISION: tl.constexpr,
    BP: tl.constexpr,
    BU: tl.constexpr,
) -> None:
    sample, first, index, inside = _own_pixels(pixels, BP)
    before, logit = load(mask + index, inside), load(decoded + index, inside)
    logit += head_logit(context + sample * pixels * 4, head, first, pixels, width, UNITS, PRECISION, BP, BU)
    tl.store(candidate_logit + index, logit, inside)
    _store_gate_inputs(gate_inputs, index, before, tl.sigmoid(logit), inside, REMOVES)


@triton.jit(do_not_specialize=["sample_gate", "pixels", "width"])
def gate_kernel(
    gate_inputs: tl.tensor,
    head: tl.tuple,
    sample_gate: tl.tensor,
    updated: tl.tensor,
    gate: tl.tensor,
    gate_logit: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    UNITS: tl.constexpr,
    PRECISION: tl.constexpr,
    BP: tl.constexpr,
    BU: tl.constexpr,
) -> None:
    sample, first, index, inside = _own_pixels(pixels, BP)
    mask, candidate = load(gate_inputs + 4 * index, inside), load(gate_inputs + 4 * index + 1, inside)
    logit = head_logit(gate_inputs + sample * pixels * 4, head, first, pixels, width, UNITS, PRECISION, BP, BU)
    opening = tl.load(sample_gate + sample).to(tl.float32) * tl.sigmoid(logit)
    tl.store(updated + index, blend(mask, candidate, opening), inside)
    tl.store(gate + index, opening, inside)
    tl.store(gate_logit + index, logit, inside)


@on_input_device
def forward(
    mask: Tensor, area: Tensor, decoded: Tensor, sample_gate: Tensor, heads: list[Tensor], removes: bool, radius: int
) -> tuple[Tensor, ...]:
    (batch, _, height, width), units = mask.shape, len(heads[1])
    mask, dense = mask.contiguous(), tuple(tensor.contiguous() for tensor in heads)
    updated, gate, candidate_logit, gate_logit = (mask.new_empty(mask.shape) for _ in range(4))
    context, gate_inputs = (mask.new_empty(batch, height, width, 4, dtype=torch.float32) for _ in range(2))
    fill_context(context, mask, area, radius, False)
    grid = (batch * ceil_div(height * width, BLOCK),)
    sizes = height * width, width, units, dot_precision(mask.dtype), BLOCK, hidden_block(units)
    candidate_kernel[grid](
        context, dense[:4], mask, decoded.contiguous(), candidate_logit, gate_inputs, removes, *sizes
    )
    gate_kernel[grid](gate_inputs, dense[4:], sample_gate.contiguous(), updated, gate, gate_logit, *sizes)
    return updated, gate, candidate_logit, gate_logit


@triton.jit
def _recall(saved: tl.tuple, sample: tl.tensor, index: tl.tensor, inside: tl.tensor) -> tl.tuple:
    """The mask, the sample gate, the candidate and the pixel gate."""
    candidate, pixel_gate = tl.sigmoid(load(saved[2] + index, inside)), tl.sigmoid(load(saved[3] + index, inside))
    return load(saved[0] + index, inside), tl.load(saved[1] + sample).to(tl.float32), candidate, pixel_gate


@triton.jit(do_not_specialize=["pixels"])
def gate_gradient_kernel(
    grads: tl.tuple,
    saved: tl.tuple,
    gate_inputs: tl.tensor,
    of_logit: tl.tensor,
    partials: tl.tensor,
    pixels: tl.tensor,
    REMOVES: tl.constexpr,
    BP: tl.constexpr,
) -> None:
    sample, _, index, inside = _own_pixels(pixels, BP)
    mask, route, candidate, pixel_gate = _recall(saved, sample, index, inside)
    of_gate = load(grads[0] + index, inside) * (candidate - mask) + load(grads[1] + index, inside)
    tl.store(of_logit + index, load(grads[3] + index, inside) + of_gate * route * pixel_gate * (1 - pixel_gate), inside)
    tl.store(partials + tl.program_id(0), tl.sum(of_gate * pixel_gate))
    _store_gate_inputs(gate_inputs, index, mask, candidate, inside, REMOVES)


@triton.jit(do_not_specialize=["pixels"])
def candidate_gradient_kernel(
    grads: tl.tuple,
    saved: tl.tuple,
    of_inputs: tl.tensor,
    of_logit: tl.tensor,
    of_mask: tl.tensor,
    pixels: tl.tensor,
    REMOVES: tl.constexpr,
    BP: tl.constexpr,
) -> None:
    sample, _, index, inside = _own_pixels(pixels, BP)
    mask, route, candidate, pixel_gate = _recall(saved, sample, index, inside)
    planes, plane = of_inputs + 3 * sample * pixels + index, pixels.to(tl.int64)
    incoming, of_region = load(grads[0] + index, inside), load(planes + 3 * plane, inside)
    of_change = incoming * route * pixel_gate + load(planes + 2 * plane, inside)
    of_candidate = of_change + load(planes + plane, inside) + of_region * (-mask if REMOVES else 1 - mask)
    direct = incoming - of_change + load(planes, inside) + of_region * (1 - candidate if REMOVES else -candidate)
    tl.store(of_logit + index, load(grads[2] + index, inside) + of_candidate * candidate * (1 - candidate), inside)
    tl.store(of_mask + index, direct, inside)


@on_input_device
def backward(
    grads: list[Tensor],
    mask: Tensor,
    area: Tensor,
    decoded: Tensor,
    sample_gate: Tensor,
    candidate_logit: Tensor,
    gate_logit: Tensor,
    heads: list[Tensor],
    removes: bool,
    radius: int,
) -> list[Tensor]:
    (batch, _, height, width), precision = mask.shape, dot_precision(mask.dtype)
    incoming, saved, dense = (
        tuple(tensor.contiguous() for tensor in group)
        for group in (grads, (mask, sample_gate, candidate_logit, gate_logit), heads)
    )
    maps = mask.new_empty(batch, height, width, 4, dtype=torch.float32)
    of_logit, direct = maps.new_empty(mask.shape), maps.new_empty(mask.shape)
    of_route = maps.new_empty(batch, ceil_div(height * width, 512))
    grid, sizes = (of_route.numel(),), (height * width, removes, 512)

    gate_gradient_kernel[grid](incoming, saved, maps, of_logit, of_route, *sizes)
    of_maps, of_gate_head = head_backward(of_logit, maps, dense[4:], precision)
    candidate_gradient_kernel[grid](incoming, saved, of_maps, of_logit, direct, *sizes)
    fill_context(maps, saved[0], area, radius, False)
    of_maps, of_context_head = head_backward(of_logit, maps, dense[:4], precision)

    counts = [tensor.numel() for tensor in heads[:4]]
    of_heads = [tensor.new_empty(tensor.shape) for tensor in heads]
    torch._foreach_copy_(
        [total.view(-1) for total in of_heads], of_context_head.split(counts) + of_gate_head.split(counts)
    )
    of_area, of_sample_gate = of_maps[:, 3].sum((1, 2)).to(area.dtype), of_route.sum(1).to(sample_gate.dtype)
    return [
        mask_gradient(of_maps, saved[0], radius, direct),
        of_area,
        of_logit.to(decoded.dtype),
        of_sample_gate,
        *of_heads,
    ]

import torch
from torch import Tensor

from fapr_fast.ops.cpu import context
from fapr_fast.ops.cpu.native import elements, kernels, view

# The backward pass works on this many pixels at a time, so that its temporary maps stay small.
_PASS_PIXELS = 1 << 18


def forward(
    mask: Tensor, area: Tensor, decoded: Tensor, sample_gate: Tensor, heads: list[Tensor], removes: bool, radius: int
) -> tuple[Tensor, ...]:
    results = tuple(torch.empty_like(mask, memory_format=torch.contiguous_format) for _ in range(4))
    area, sample_gate, *heads = (tensor.contiguous() for tensor in (area, sample_gate, *heads))
    inputs = view(mask), elements(area), view(decoded), elements(sample_gate), [*map(elements, heads)]
    kernels.stage(*inputs, heads[0].shape[0], removes, radius, [*map(view, results)], torch.get_num_threads())
    return results


def _head_backward(grad: Tensor, maps: Tensor, head: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    width = head[0].shape[0]
    grad_maps, packed = maps.new_empty(maps.shape), maps.new_empty(width, 38)
    kernels.head_backward(
        view(grad),
        view(maps),
        [*map(elements, head)],
        width,
        view(grad_maps),
        elements(packed),
        torch.get_num_threads(),
    )
    return grad_maps, [*packed.split([36, 1, 1], 1), grad.sum()]


def _backward_pass(tensors: list[Tensor], heads: list[Tensor], removes: bool, radius: int) -> list[Tensor]:
    grad_updated, grad_gate, grad_candidate_logit, grad_gate_logit, mask, area, opening, candidate_logit, gate_logit = (
        tensors
    )
    candidate, pixel_gate, opening = candidate_logit.sigmoid(), gate_logit.sigmoid(), opening.view(-1, 1, 1, 1)
    change, overlap, gate = candidate - mask, mask * candidate, opening * pixel_gate

    grad_gate = grad_gate.addcmul(grad_updated, change)
    grad_opening = (grad_gate * pixel_gate).sum((1, 2, 3))
    grad_gate_logit = grad_gate_logit.addcmul(grad_gate.mul_(gate), 1 - pixel_gate)
    maps = torch.cat([mask, candidate, change, (mask if removes else candidate) - overlap], 1)
    grad_maps, gate_head_grads = _head_backward(grad_gate_logit, maps, heads[4:])

    grad_mask, grad_candidate, grad_change, grad_region = grad_maps.split(1, 1)
    grad_change.addcmul_(grad_updated, gate)
    grad_mask.add_(grad_updated).sub_(grad_change).addcmul_(grad_region, candidate, value=-1)
    grad_candidate.add_(grad_change).addcmul_(grad_region, mask, value=-1)
    (grad_mask if removes else grad_candidate).add_(grad_region)
    grad_decoded = grad_candidate_logit.addcmul(grad_candidate.mul_(candidate), 1 - candidate)

    maps = context.forward(mask, radius)
    maps[:, 3] = area.view(-1, 1, 1)
    grad_maps, context_head_grads = _head_backward(grad_decoded, maps, heads[:4])
    grad_mask = context.spread(grad_maps, mask, radius, area.new_zeros(area.shape)).add_(grad_mask)
    return [grad_mask, grad_maps[:, 3].sum((1, 2)), grad_decoded, grad_opening, *context_head_grads, *gate_head_grads]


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
    sample_grads = [tensor.new_empty(tensor.shape) for tensor in (mask, area, decoded, sample_gate)]
    head_grads = [tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in heads]
    heads = [tensor.contiguous() for tensor in heads]
    step = max(1, _PASS_PIXELS // (mask.shape[2] * mask.shape[3]))
    for start in range(0, len(mask), step):
        rows = slice(start, start + step)
        tensors = [tensor[rows].float() for tensor in (*grads, mask, area, sample_gate, candidate_logit, gate_logit)]
        results = _backward_pass(tensors, heads, removes, radius)
        for whole, part in zip(sample_grads, results[:4], strict=True):
            whole[rows] = part
        for total, part in zip(head_grads, results[4:], strict=True):
            total += part.reshape(total.shape)
    return sample_grads + [result.to(tensor.dtype) for result, tensor in zip(head_grads, heads, strict=True)]

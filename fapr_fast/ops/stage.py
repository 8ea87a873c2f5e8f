"""One repair stage after its decoder: context, candidate, pixel gate and update."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fapr_fast.ops.backends import runs_definition
from fapr_fast.ops.checks import check_parameters
from fapr_fast.ops.context import check as check_context
from fapr_fast.ops.context import definition as context
from fapr_fast.ops.gated_update import definition as gated_update
from fapr_fast.ops.registry import Kernel, differentiate


class StageMaps(NamedTuple):
    mask: Tensor
    gate: Tensor  # sample gate times pixel gate
    candidate_logit: Tensor
    gate_logit: Tensor


def _head(x: Tensor, conv_weight: Tensor, conv_bias: Tensor, out_weight: Tensor, out_bias: Tensor) -> Tensor:
    return F.conv2d(F.gelu(F.conv2d(x, conv_weight, conv_bias, padding=1)), out_weight, out_bias).to(x.dtype)


def definition(
    mask: Tensor,
    area: Tensor,
    decoded: Tensor,
    sample_gate: Tensor,
    heads: Sequence[Tensor],
    removes: bool,
    radius: int,
) -> StageMaps:
    candidate_logit = decoded.to(mask.dtype) + _head(context(mask, radius, area), *heads[:4])
    candidate = candidate_logit.sigmoid()
    region = mask * (1 - candidate) if removes else (1 - mask) * candidate
    gate_logit = _head(torch.cat([mask, candidate, candidate - mask, region], 1), *heads[4:])
    pixel_gate, sample_gate = gate_logit.sigmoid(), sample_gate.to(mask.dtype)
    updated = gated_update(mask, candidate, pixel_gate, sample_gate)
    return StageMaps(updated, sample_gate.view(-1, 1, 1, 1) * pixel_gate, candidate_logit, gate_logit)


def head_shapes(width: int) -> list[tuple[int, ...]]:
    return [(width, 4, 3, 3), (width,), (1, width, 1, 1), (1,)] * 2


def _check(
    mask: Tensor, area: Tensor, decoded: Tensor, gate: Tensor, heads: Sequence[Tensor], removes: bool, radius: int
) -> None:
    check_context(mask, radius)
    shape, width = mask.shape, max(1, heads[1].numel()) if len(heads) > 1 else 1
    check_parameters("a stage", (area, decoded, gate), (shape[:1], shape, shape[:1]), mask, "input")
    check_parameters("a stage's heads", heads, head_shapes(width), mask)


def _check_backward(grads: list[Tensor], mask: Tensor, *rest: Any) -> None:
    _check(mask, *rest[:3], *rest[5:])
    check_parameters("a stage's backward pass", [*grads, *rest[3:5]], [mask.shape] * 6, mask, "map")


def stage(
    mask: Tensor,
    area: Tensor,
    decoded: Tensor,
    sample_gate: Tensor,
    heads: Sequence[Tensor],
    removes: bool,
    radius: int,
) -> StageMaps:
    """Move `mask` (N, 1, H, W) towards the candidate that the decoder's logits `decoded` propose.

    `area` (the mask's mean) and `sample_gate` are (N,). `heads` is the 3x3 weight and bias and the 1x1
    weight and bias of the context head, then of the gate head. The four results have the mask's dtype.
    """
    if runs_definition(mask, "stage"):
        return definition(mask, area, decoded, sample_gate, heads, removes, radius)
    _check(mask, area, decoded, sample_gate, heads, removes, radius)
    return StageMaps(*_forward(mask, area, decoded, sample_gate, list(heads), removes, radius))


_forward = Kernel(
    "stage(Tensor mask, Tensor area, Tensor decoded, Tensor sample_gate, Tensor[] heads, bool removes,"
    " int radius) -> (Tensor, Tensor, Tensor, Tensor)",
    lambda mask, *rest: tuple(mask.new_empty(mask.shape) for _ in StageMaps._fields),
    _check,
)
# `grads` has one map per result. Returns the gradients of mask, area, decoded, sample_gate and each head.
_backward = Kernel(
    "stage_backward(Tensor[] grads, Tensor mask, Tensor area, Tensor decoded, Tensor sample_gate,"
    " Tensor candidate_logit, Tensor gate_logit, Tensor[] heads, bool removes, int radius) -> Tensor[]",
    lambda grads, mask, area, decoded, sample_gate, candidate_logit, gate_logit, heads, *rest: [
        tensor.new_empty(tensor.shape) for tensor in (mask, area, decoded, sample_gate, *heads)
    ],
    _check_backward,
).overload


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *maps, heads, ctx.removes, ctx.radius = inputs
    ctx.save_for_backward(*maps, *output[2:], *heads)


def _gradients(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    results = _backward(list(grads), *saved[:6], list(saved[6:]), ctx.removes, ctx.radius)
    return *results[:4], results[4:], None, None


differentiate(_forward, _save, _gradients)

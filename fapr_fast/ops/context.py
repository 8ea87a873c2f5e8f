"""The four context maps of a probability mask."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fapr_fast.ops.backends import runs_definition
from fapr_fast.ops.checks import check_companion, check_count, check_maps
from fapr_fast.ops.registry import Kernel, differentiate

MAX_RADIUS = 32


def uncertainty(mask: Tensor) -> Tensor:
    return 1 - 2 * (mask - 0.5).abs()


def definition(mask: Tensor, radius: int = 2, area: Tensor | None = None) -> Tensor:
    window = 2 * radius + 1
    band = F.max_pool2d(mask, window, 1, radius) + F.max_pool2d(-mask, window, 1, radius)
    area = mask.mean((1, 2, 3)) if area is None else area.to(mask.dtype)
    return torch.cat([mask, band, uncertainty(mask), area.view(-1, 1, 1, 1).expand_as(mask)], 1)


def check_radius(radius: int) -> None:
    check_count("radius", radius, 0)
    if radius > MAX_RADIUS:
        raise ValueError(f"radius must be at most {MAX_RADIUS}, got {radius}")


def check(mask: Tensor, radius: int) -> None:
    check_maps("mask", mask, 1)
    check_radius(radius)


def _check_backward(grad: Tensor, mask: Tensor, radius: int) -> None:
    check(mask, radius)
    check_companion("grad", grad, (len(mask), 4, *mask.shape[2:]), mask, mixed=True)


def context(mask: Tensor, radius: int = 2) -> Tensor:
    """(N, 1, H, W) -> (N, 4, H, W): the mask, its boundary band, its uncertainty and its mean.

    The band is dilation minus erosion over a square window; pixels outside the image are ignored.
    On a tie, the gradient goes to the first extreme in reading order, as in `max_pool2d`. Radius 1:

        0 0 0 1 1 1        0 0 1 1 0 0
        0 0 0 1 1 1   ->   0 0 1 1 0 0
    """
    check(mask, radius)
    return definition(mask, radius) if runs_definition(mask, "context") else _forward(mask, radius)


_forward = Kernel(
    "context(Tensor mask, int radius) -> Tensor",
    lambda mask, radius: mask.new_empty(mask.shape[0], 4, *mask.shape[2:]),
    check,
)
_backward = Kernel(
    "context_backward(Tensor grad, Tensor mask, int radius) -> Tensor",
    lambda grad, mask, radius: mask.new_empty(mask.shape),
    _check_backward,
).overload


def _save(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.radius = inputs[1]


differentiate(_forward, _save, lambda ctx, grad: (_backward(grad, *ctx.saved_tensors, ctx.radius), None))

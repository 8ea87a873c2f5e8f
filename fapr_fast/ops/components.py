"""Connected components of a mask. Pixels that touch at a corner are connected."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fapr_fast.ops.mask_extension import (
    MaskKernel,
    check_mask,
    check_masks,
    foreground,
    launch,
    readable,
    runs_definition,
)


def first_pixels(mask: Tensor) -> Tensor:
    """Bool (N, 1, H, W) -> (N, H * W): for each pixel, the index of the first pixel of its component.

    A background pixel holds its own index.
    """
    pixels = mask.shape[2] * mask.shape[3]
    own = torch.arange(pixels, device=mask.device).expand(mask.shape[0], pixels)
    exact = torch.float32 if pixels <= 2**24 else torch.float64

    def unsettled(first: Tensor, previous: Tensor) -> Tensor:
        return (first != previous).any()

    def propagate(first: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        height = (pixels - first).view_as(mask).to(exact) * mask
        lowest = pixels - F.max_pool2d(height, 3, 1, 1).long().view_as(first)
        lowest = torch.where(mask.flatten(1), lowest, first)
        # Taking the label of one's label doubles the distance covered at each turn.
        return lowest.gather(1, lowest), first.clone()

    state = (own.clone(memory_format=torch.contiguous_format), own.new_full(own.shape, -1))
    if torch.compiler.is_compiling():
        return torch.while_loop(unsettled, propagate, state)[0]
    # Run eagerly, torch.while_loop would compile itself for every new size.
    while unsettled(*state):
        state = propagate(*state)
    return state[0]


def component_sizes(mask: Tensor, first: Tensor) -> Tensor:
    """(N, H * W): each component's size at its first pixel, and 0 elsewhere."""
    return torch.zeros_like(first).scatter_add(1, first, mask.flatten(1).long())


def definition(mask: Tensor) -> Tensor:
    mask = foreground(mask).contiguous()
    first = first_pixels(mask)
    return mask & (first == component_sizes(mask, first).argmax(1, keepdim=True)).view_as(mask)


def largest_component(mask: Tensor) -> Tensor:
    """(N, 1, H, W) -> bool: the largest component of `mask >= 0.5`; on a tie, the first in reading order.

    1 1 0 0 1        1 1 0 0 0
    0 0 1 0 1   ->   0 0 1 0 0
    """
    check_mask("mask", mask)
    return definition(mask) if runs_definition(mask) else _native(readable(mask))


def _empty(mask: Tensor) -> Tensor:
    return mask.new_empty(mask.shape, dtype=torch.bool)


_native = MaskKernel(
    "largest_component(Tensor mask) -> Tensor",
    lambda mask: launch("largest_component", _empty(mask), (mask,), mask.itemsize == 1),
    _empty,
    check_masks,
)

"""The ten numbers from which rollback judges a repair. The paper names them; the formulas are ours."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fapr_fast.ops.components import component_sizes, first_pixels
from fapr_fast.ops.mask_extension import MaskKernel, check_mask, check_masks, foreground, launch, runs_definition

NAMES = (
    "area",  # foreground pixels over all pixels
    "vertical_centroid",  # 0 at the top, 1 at the bottom; 0.5 if empty
    "largest_component",  # its share of the foreground; 0 if empty
    "entropy",  # mean binary entropy of the probabilities, in bits
    "add_remove_balance",  # (added - removed) / (added + removed)
    "area_change",
    "component_change",
    "boundary_change",  # of the share of foreground pixels that have background beside, above or below
    "centroid_shift",  # over the square root of the first mask's area; 0 if either mask is empty
    "low_overlap",  # 1 - IoU; 0 if both are empty
)


class _Geometry(NamedTuple):
    area: Tensor
    y: Tensor
    x: Tensor
    components: Tensor
    largest: Tensor
    boundary: Tensor


def _measure(mask: Tensor, dtype: torch.dtype) -> _Geometry:
    area = mask.sum((1, 2, 3)).to(dtype)
    divisor = area.clamp(min=1)

    def centre(counts: Tensor) -> Tensor:
        return (counts * torch.arange(counts.shape[1], device=mask.device)).sum(1).to(dtype) / divisor + 0.5

    outside = F.pad(~mask, (1, 1, 1, 1))
    exposed = outside[..., :-2, 1:-1] | outside[..., 2:, 1:-1] | outside[..., 1:-1, :-2] | outside[..., 1:-1, 2:]
    sizes = component_sizes(mask, first_pixels(mask))
    return _Geometry(
        area,
        centre(mask.sum((1, 3))),
        centre(mask.sum((1, 2))),
        (sizes > 0).sum(1).to(dtype),
        sizes.amax(1).to(dtype) / divisor,
        (mask & exposed).sum((1, 2, 3)).to(dtype) / divisor,
    )


def entropy(probability: Tensor) -> Tensor:
    low = torch.minimum(probability, 1 - probability).clamp(min=0)
    return -(low * low.clamp(min=1e-30).log2() + (1 - low) * (1 - low).log2())


def definition(before: Tensor, after: Tensor) -> Tensor:
    dtype = torch.promote_types(before.dtype, torch.float32)
    height, pixels = before.shape[2], before.shape[2] * before.shape[3]
    was, now = foreground(before).contiguous(), foreground(after).contiguous()
    old, new = _measure(was, dtype), _measure(now, dtype)
    changed, either = ((was ^ now).sum((1, 2, 3)).to(dtype), (was | now).sum((1, 2, 3)).to(dtype))
    shift = (((new.y - old.y) ** 2 + (new.x - old.x) ** 2) / old.area.clamp(min=1)).sqrt()
    columns = [
        old.area / pixels,
        torch.where(old.area > 0, old.y / height, 0.5),
        old.largest,
        entropy(before.to(dtype)).mean((1, 2, 3)),
        (new.area - old.area) / changed.clamp(min=1),
        (new.area - old.area) / pixels,
        new.components - old.components,
        new.boundary - old.boundary,
        torch.where((old.area > 0) & (new.area > 0), shift, 0.0),
        changed / either.clamp(min=1),
    ]
    return torch.stack(columns, 1)


def descriptors(before: Tensor, after: Tensor) -> Tensor:
    """Two (N, 1, H, W) probability maps -> (N, 10) float32, in the order of `NAMES`. There is no gradient.

    The first four describe `before`, the rest the change. A mask is probability >= 0.5.
    """
    check_mask("before", before)
    check_mask("after", after)
    if after.shape != before.shape:
        raise ValueError(f"after must have the shape of before, {tuple(before.shape)}, got {tuple(after.shape)}")
    if after.device != before.device:
        raise ValueError(f"after is on device {after.device}, but before is on {before.device}")
    if before.requires_grad or after.requires_grad:
        before, after = before.detach(), after.detach()
    return (definition if runs_definition(before) else _native)(before.float(), after.float())


def _empty(before: Tensor, after: Tensor) -> Tensor:
    return before.new_empty(before.shape[0], len(NAMES))


_native = MaskKernel(
    "descriptors(Tensor before, Tensor after) -> Tensor",
    lambda before, after: launch("descriptors", _empty(before, after), (before, after)),
    _empty,
    lambda *masks: check_masks(*masks, dtypes=(torch.float32,)),
)

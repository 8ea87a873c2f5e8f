"""How a tensor's axes map onto the image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from fapr_fast.bases.base import Size

AXES = ("NCHW", "NHWC", "NLC", "NCL", "LNC")
PATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 14, 7, 12, 6, 3)
MAX_EXTRA_TOKENS = 8


@dataclass(frozen=True)
class Layout:
    axes: str
    patch: int = 0  # pixels a token, along a side; 0 for a square grid that does not follow the image's size
    extra_tokens: int = 0  # class and register tokens, which come first

    def grid(self, shape: Sequence[int], image: Size) -> Size | None:
        """The height and width that a tensor of this shape covers the image with, if it does."""
        if "H" in self.axes:
            return shape[self.axes.index("H")], shape[self.axes.index("W")]
        count = shape[self.axes.index("L")] - self.extra_tokens
        if self.patch == 0:
            grids = [(math.isqrt(max(count, 0)),) * 2]
        else:
            grids = [((image[0] + up) // self.patch, (image[1] + up) // self.patch) for up in (self.patch - 1, 0)]
        return next(((height, width) for height, width in grids if height * width == count > 0), None)

    def to_maps(self, tensor: Tensor, image: Size) -> Tensor:
        """An (N, C, h, w) view."""
        if "H" in self.axes:
            return tensor.permute([self.axes.index(axis) for axis in "NCHW"])
        grid = self.grid(tensor.shape, image)
        if grid is None:
            raise ValueError(f"tokens of shape {tuple(tensor.shape)} do not tile a {image} image: attach with a size")
        return tensor.permute([self.axes.index(axis) for axis in "NCL"])[..., self.extra_tokens :].unflatten(2, grid)


def find_layout(shape: Sequence[int], channel_axis: int | None, batch: int, image: Size) -> Layout | None:
    """The layout in which a tensor is a grid over the image. Without `channel_axis`, the first that fits."""
    for axes in AXES:
        if len(axes) != len(shape) or shape[axes.index("N")] != batch or channel_axis not in (None, axes.index("C")):
            continue
        patches = (*PATCH_SIZES, 0) if image[0] == image[1] else PATCH_SIZES
        tokens = (Layout(axes, patch, extra) for extra in range(MAX_EXTRA_TOKENS + 1) for patch in patches)
        for layout in (Layout(axes),) if "H" in axes else tokens:
            grid = layout.grid(shape, image)
            if grid is not None and 0 not in shape and _covers(grid, image):
                return layout
    return None


def _covers(grid: Size, image: Size) -> bool:
    # Each side may be off by a pixel of rounding and a pixel of padding.
    return abs(grid[0] * image[1] - grid[1] * image[0]) <= 2 * max(image)


def resample(maps: Tensor, size: Size) -> Tensor:
    """Average where maps shrink by whole factors, and interpolate the rest."""
    factor = max(1, min((maps.shape[2] + 1) // size[0], (maps.shape[3] + 1) // size[1], *maps.shape[2:]))
    if factor > 1 and maps.shape[2:] != size:
        maps = F.avg_pool2d(maps, factor, ceil_mode=True)
    return maps if maps.shape[2:] == size else F.interpolate(maps, size, mode="bilinear")

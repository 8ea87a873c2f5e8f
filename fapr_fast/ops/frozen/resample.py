"""The layers that change a map's size or layout."""

import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fapr_fast.ops.checks import check_maps
from fapr_fast.ops.frozen import native
from fapr_fast.ops.frozen.convolution import Sweep
from fapr_fast.ops.frozen.native import dense, dense_maps, described, new_maps, takes
from fapr_fast.ops.frozen.step import Shape, Step


def pooling(shape: Shape, window: Sweep, ceil_mode: bool = False) -> Step:
    """`F.max_pool2d` with a square window."""
    size, stride, padding, dilation = window
    counts = [(side + 2 * padding - size + ceil_mode * (stride - 1)) // stride + 1 for side in shape[2:]]
    # As in PyTorch, the last window starts inside the map.
    sides = [min(count, (side + padding - 1) // stride + 1) for count, side in zip(counts, shape[2:], strict=True)]
    if dilation != 1 or 2 * padding > size or min(sides) < 1:
        raise ValueError(f"{window} cannot pool maps of shape {tuple(shape)}")
    result = *shape[:2], *sides
    return Step(partial(native.kernels.max_pool, shape, window, result), [shape], result)


def halve(x: Tensor) -> Tensor:
    """The maximum of each 2x2 window, whole or not."""
    return pooling(x.shape, Sweep(2, 2), ceil_mode=True)(x) if takes(x) else F.max_pool2d(x, 2, ceil_mode=True)


def double(x: Tensor, size: tuple[int, ...] | None = None, skip: Tensor | None = None) -> Tensor:
    """Bilinear x2, cropped to `size`, plus `skip`."""
    height, width = size or (2 * x.shape[2], 2 * x.shape[3])
    if not takes(x, skip) or x.shape[1] == 1 or not (0 < height <= 2 * x.shape[2] and 0 < width <= 2 * x.shape[3]):
        y = F.interpolate(x, scale_factor=2.0, mode="bilinear")[..., :height, :width]
        return y if skip is None else y + skip
    x, y = dense_maps("x", x), new_maps(*x.shape[:2], height, width)
    skip = None if skip is None else dense_maps("skip", skip, y.shape)
    added = 0 if skip is None else skip.data_ptr()
    native.kernels.double_and_add(described(x), added, described(y), torch.get_num_threads())
    return y


def resample(x: Tensor, size: Sequence[int], bounds: tuple[float, float] = (-math.inf, math.inf)) -> Tensor:
    """Bilinear, with antialiasing where the maps shrink, and clamped to `bounds`."""
    if not takes(x) or min(size) < 1:
        shrinks = bool(x.shape[2] > size[0] or x.shape[3] > size[1])
        y = F.interpolate(x, size, mode="bilinear", antialias=shrinks)
        return y if bounds[1] == math.inf else y.clamp(*bounds)
    check_maps("x", x)
    x, planes = dense("x", x, x.shape), x.shape[0] * x.shape[1]
    y = x.new_empty(*x.shape[:2], *size)
    before, after = ((maps.data_ptr(), planes, 1, *maps.shape[2:]) for maps in (x, y))
    native.kernels.resample(before, *bounds, after, torch.get_num_threads())
    return y


def interleave(x: Tensor, affines: Sequence[tuple[float, float]]) -> Tensor:
    """A channels-last `x * scale + shift`, with a pair for each channel. A single channel is repeated."""
    if not takes(x):
        planes = x.expand(-1, len(affines), -1, -1).unbind(1)
        return torch.stack([plane * a + b for plane, (a, b) in zip(planes, affines, strict=True)], 3).permute(
            0, 3, 1, 2
        )
    check_maps("x", x)
    grey = x.shape[1] == 1
    x, y = (
        dense("x", x, (len(x), 1 if grey else len(affines), *x.shape[2:])),
        new_maps(len(x), len(affines), *x.shape[2:]),
    )
    native.kernels.interleave(x.data_ptr(), grey, affines, described(y), torch.get_num_threads())
    return y


def channels_last(x: Tensor) -> Tensor:
    few = x.shape[1] in (2, 3, 4) and x.is_contiguous()
    return interleave(x, [(1, 0)] * x.shape[1]) if few else x.contiguous(memory_format=torch.channels_last)

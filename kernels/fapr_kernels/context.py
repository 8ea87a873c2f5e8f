"""The four context maps of a mask."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fapr_kernels.common import ceil_div, load, locate, on_input_device
from fapr_kernels.moments import partial_moments, uncertainty


@triton.jit
def store_four(
    maps: tl.tensor, index: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, inside: tl.tensor
) -> None:
    """Store four values side by side for each pixel."""
    four = tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), (index.shape[0], 4))
    tl.store(maps + index[:, None] * 4 + tl.arange(0, 4)[None, :], four, inside[:, None])


@triton.jit
def has_neighbour(
    pixel: tl.tensor, down: tl.tensor, right: tl.tensor, pixels: tl.tensor, width: tl.tensor
) -> tl.tensor:
    row_start, column = pixel + down * width, pixel % width + right
    return (row_start >= 0) & (row_start < pixels) & (column >= 0) & (column < width) & (pixel < pixels)


@triton.jit(do_not_specialize=["mask", "areas", "area_stride", "height", "width"])
def context_kernel(
    mask: tl.tensor,
    areas: tl.tensor,
    maps: tl.tensor,
    area_stride: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    PARTS: tl.constexpr,
    RADIUS: tl.constexpr,
    PLANAR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each thread takes a few rows of one column, which share the extremes of the rows around them."""
    across, down = tl.cdiv(width, COLUMNS), tl.cdiv(height, ROWS)
    sample = (tl.program_id(0) // (across * down)).to(tl.int64)
    top, column = tl.program_id(0) // across % down * ROWS, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    area = tl.sum(tl.load(areas + sample * area_stride + 3 * tl.arange(0, PARTS)).to(tl.float32))
    area += tl.zeros((COLUMNS,), tl.float32)
    highs: tl.tuple = ()
    lows: tl.tuple = ()
    for offset in tl.static_range(-RADIUS, ROWS + RADIUS):
        # Repeating the border leaves the extremes as ignoring the outside would.
        row = mask + (sample * height + tl.minimum(tl.maximum(top + offset, 0), height - 1)) * width
        high, low = tl.full((COLUMNS,), -float("inf"), tl.float32), tl.full((COLUMNS,), float("inf"), tl.float32)
        for right in tl.range(-RADIUS, RADIUS + 1, loop_unroll_factor=5):
            values = tl.load(row + tl.minimum(tl.maximum(column + right, 0), width - 1)).to(tl.float32)
            high, low = tl.maximum(high, values, tl.PropagateNan.ALL), tl.minimum(low, values)
        highs += (high,)
        lows += (low,)
    for offset in tl.static_range(ROWS):
        high, low = highs[offset], lows[offset]
        for index in tl.static_range(offset + 1, offset + 2 * RADIUS + 1):
            high, low = tl.maximum(high, highs[index], tl.PropagateNan.ALL), tl.minimum(low, lows[index])
        place, inside = (sample * height + top + offset) * width + column, (column < width) & (top + offset < height)
        centre = load(mask + place, inside)
        if PLANAR:
            plane = height.to(tl.int64) * width
            target = maps + 3 * sample * plane + place
            tl.store(target, centre, inside)
            tl.store(target + plane, high - low, inside)
            tl.store(target + 2 * plane, uncertainty(centre), inside)
            tl.store(target + 3 * plane, area, inside)
        else:
            store_four(maps, place, centre, high - low, uncertainty(centre), area, inside)


def fill_context(maps: Tensor, mask: Tensor, areas: Tensor, radius: int, planar: bool) -> Tensor:
    """`maps` is (N, 4, H, W) if `planar`, else (N, H, W, 4). `areas` is (N,), or the mask's partial moments."""
    (batch, _, height, width), parts = mask.shape, 1 if areas.dim() == 1 else areas.shape[1]
    context_kernel[(batch * ceil_div(height, 4) * ceil_div(width, 128),)](
        mask, areas, maps, areas.stride(0), height, width, parts, radius, planar, 4, 128
    )
    return maps


@triton.jit(do_not_specialize=["mask", "pixels", "width"])
def extremes_kernel(
    mask: tl.tensor, places: tl.tensor, pixels: tl.tensor, width: tl.tensor, RADIUS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Where in its window each pixel's first maximum and first minimum lie, in 16 bits each."""
    sample, first = locate(tl.program_id(0), pixels, BLOCK)
    pixel = first + tl.arange(0, BLOCK)
    mask += sample * pixels + pixel
    high, low = tl.full((BLOCK,), -float("inf"), tl.float32), tl.full((BLOCK,), float("inf"), tl.float32)
    highest, lowest = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for down in range(-RADIUS, RADIUS + 1):
        for right in tl.range(-RADIUS, RADIUS + 1, loop_unroll_factor=5):
            there = has_neighbour(pixel, down, right, pixels, width)
            values, place = load(mask + down * width + right, there), (down + RADIUS) * 256 + right + RADIUS
            higher, lower = there & (values > high), there & (values < low)
            high, highest = tl.where(higher, values, high), tl.where(higher, place, highest)
            low, lowest = tl.where(lower, values, low), tl.where(lower, place, lowest)
    tl.store(places + sample * pixels + pixel, highest * 65536 + lowest, pixel < pixels)


@triton.jit(do_not_specialize=["grad", "mask", "pixels", "width"])
def context_gradient_kernel(
    grad: tl.tensor,
    mask: tl.tensor,
    places: tl.tensor,
    rest: tl.tensor,
    grad_mask: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    REST_PER_PIXEL: tl.constexpr,
    RADIUS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sample, first = locate(tl.program_id(0), pixels, BLOCK)
    pixel = first + tl.arange(0, BLOCK)
    index, inside = sample * pixels + pixel, pixel < pixels
    centre = load(mask + index, inside)
    slope = tl.where(centre > 0.5, -2.0, tl.where(centre < 0.5, 2.0, 0.0))
    total = load(grad + 4 * sample * pixels + pixel, inside) + slope * load(
        grad + (4 * sample + 2) * pixels + pixel, inside
    )
    total += load(rest + index, inside) if REST_PER_PIXEL else tl.load(rest + sample)
    band = grad + (4 * sample + 1) * pixels + pixel
    for down in range(-RADIUS, RADIUS + 1):
        for right in tl.range(-RADIUS, RADIUS + 1, loop_unroll_factor=5):
            there, step = has_neighbour(pixel, down, right, pixels, width), down * width + right
            found, place = tl.load(places + index + step, there, 0), (RADIUS - down) * 256 + RADIUS - right
            values = load(band + step, there)
            total += tl.where(found >> 16 == place, values, 0.0) - tl.where(found & 65535 == place, values, 0.0)
    tl.store(grad_mask + index, total, inside)


def mask_gradient(grad: Tensor, mask: Tensor, radius: int, rest: Tensor) -> Tensor:
    """The gradient through the first three maps, plus `rest`: FP32, per pixel or (N,). All are contiguous."""
    places, grad_mask = mask.new_empty(mask.shape, dtype=torch.int32), mask.new_empty(mask.shape)
    size = mask.shape[2] * mask.shape[3], mask.shape[3]
    grid = (len(mask) * ceil_div(size[0], 256),)
    extremes_kernel[grid](mask, places, *size, radius, 256)
    context_gradient_kernel[grid](grad, mask, places, rest, grad_mask, *size, rest.dim() > 1, radius, 256)
    return grad_mask


@on_input_device
def forward(mask: Tensor, radius: int) -> Tensor:
    mask = mask.contiguous()
    return fill_context(mask.new_empty(len(mask), 4, *mask.shape[2:]), mask, partial_moments(mask), radius, True)


@on_input_device
def backward(grad: Tensor, mask: Tensor, radius: int) -> Tensor:
    return mask_gradient(grad.contiguous(), mask.contiguous(), radius, grad[:, 3].mean((1, 2), dtype=torch.float32))

"""3x3 and 1x1 convolutions as implicit matrix products, with GroupNorm's statistics taken on the way out.

`shift` says how the 9 taps read their input: 1 as a convolution, -1 mirrored, as its gradient does, and 0 each
from its own run of channels at the same pixel.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fapr_kernels.common import ceil_div, dot, dot_precision, locate
from fapr_kernels.tiles import FULL_GRID, conv_tiles, weight_gradient_tiles
from fapr_kernels.weights import total_into


class Convolved(NamedTuple):
    maps: Tensor
    partials: Tensor | None  # (N * D, tiles, 3, C): count, mean and centred sum of squares


@triton.jit
def load_patches(
    image: tl.tensor,
    first: tl.tensor,
    k: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    C: tl.constexpr,
    TAPS: tl.constexpr,
    SHIFT: tl.constexpr,
    BP: tl.constexpr,
) -> tl.tensor:
    """Columns `k` (tap, channel) of the unfolded `image`, for BP pixels from `first`."""
    offset = tl.arange(0, BP)
    pixel = first + offset
    if SHIFT == 0:
        inside = (pixel < pixels)[:, None]
        pointer = image + first.to(tl.int64) * (TAPS * C) + (offset[:, None] * (TAPS * C) + k[None, :])
    else:
        tap = k // C
        right = (tap % 3 - 1) * SHIFT
        step = (tap // 3 - 1) * SHIFT * width + right
        column, source = (pixel % width)[:, None] + right[None, :], pixel[:, None] + step[None, :]
        inside = (column.to(tl.uint32) < width.to(tl.uint32)) & (source.to(tl.uint32) < pixels.to(tl.uint32))
        pointer = image + first.to(tl.int64) * C + (offset[:, None] * C + (step * C + k % C)[None, :])
    return tl.load(pointer, inside & (k < TAPS * C)[None, :], 0.0)


@triton.jit
def store_partial(
    partial: tl.tensor, channel: tl.tensor, count: tl.tensor, mean: tl.tensor, squares: tl.tensor, C: tl.constexpr
) -> None:
    tl.store(partial + channel, count, channel < C)
    tl.store(partial + C + channel, mean, channel < C)
    tl.store(partial + 2 * C + channel, squares, channel < C)


@triton.jit(do_not_specialize=["pixels", "width"])
def conv_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    WEIGHT_SHAPE: tl.constexpr,
    WEIGHT_STRIDES: tl.constexpr,
    SHARERS: tl.constexpr,
    SHIFT: tl.constexpr,
    PRECISION: tl.constexpr,
    BP: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    DECODERS: tl.constexpr = WEIGHT_SHAPE[0]
    TAPS: tl.constexpr = WEIGHT_SHAPE[1]
    OUT: tl.constexpr = WEIGHT_SHAPE[2]
    C: tl.constexpr = WEIGHT_SHAPE[3]
    blocks: tl.constexpr = (OUT + BN - 1) // BN
    tile = tl.program_id(0) // blocks
    image, first = locate(tile, pixels, BP)
    channel = tl.program_id(0) % blocks * BN + tl.arange(0, BN)
    x += image // SHARERS * pixels * (TAPS * C if SHIFT == 0 else C)
    weight += image % DECODERS * WEIGHT_STRIDES[0] + channel[None, :] * WEIGHT_STRIDES[2]
    total = tl.zeros((BP, BN), tl.float32)
    for start in range(0, TAPS * C, BK):
        k = start + tl.arange(0, BK)
        patches = load_patches(x, first, k, pixels, width, C, TAPS, SHIFT, BP)
        filters = weight + (k // C * WEIGHT_STRIDES[1] + k % C)[:, None]
        filters = tl.load(filters, (k < TAPS * C)[:, None] & (channel < OUT)[None, :], 0.0)
        total = dot(patches, filters, total, PRECISION)
    offset = tl.arange(0, BP)[:, None]
    inside = offset < pixels - first
    y += (image * pixels + first) * OUT
    tl.store(y + (offset * OUT + channel[None, :]), total, inside & (channel < OUT)[None, :])
    if partials is not None:
        count = tl.minimum(pixels - first, BP).to(tl.float32)
        mean = tl.sum(tl.where(inside, total, 0.0), 0) / count
        centred = tl.where(inside, total - mean[None, :], 0.0)
        store_partial(partials + tile.to(tl.int64) * 3 * OUT, channel, count, mean, tl.sum(centred * centred, 0), OUT)


def convolve(x: Tensor, weight: Tensor, shift: int, summarise: bool = False) -> Convolved:
    """`weight` is packed: (D, taps, out, in)."""
    batch, sources, height, width, _ = x.shape
    decoders, taps, outputs, inputs = weight.shape
    precision = dot_precision(x.dtype)
    tiles = conv_tiles(taps * inputs, outputs, x.element_size(), precision, batch * decoders)
    count = ceil_div(height * width, tiles.pixels)
    y = x.new_empty(batch, decoders, height, width, outputs)
    partials = x.new_empty(batch * decoders, count, 3, outputs, dtype=torch.float32) if summarise else None
    conv_kernel[(batch * decoders * count * ceil_div(outputs, tiles.outputs),)](
        *(x, weight, y, partials, height * width, width),
        *(tuple(weight.shape), weight.stride(), decoders // sources, shift, precision, *tiles[:3]),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return Convolved(y, partials)


@triton.jit(do_not_specialize=["pixels", "width", "steps", "steps_each"])
def weight_gradient_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    partials: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    steps: tl.tensor,
    steps_each: tl.tensor,
    DECODERS: tl.constexpr,
    OUT: tl.constexpr,
    C: tl.constexpr,
    SHARERS: tl.constexpr,
    SHIFT: tl.constexpr,
    PRECISION: tl.constexpr,
    BP: tl.constexpr,
    BK: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (C + BC - 1) // BC
    k = tl.program_id(0) // blocks * BK + tl.arange(0, BK)
    channel = tl.program_id(0) % blocks * BC + tl.arange(0, BC)
    decoder, share = tl.program_id(1), tl.program_id(2)
    offset = tl.arange(0, BP)[:, None]
    total = tl.zeros((BK, BC), tl.float32)
    for step in range(share * steps_each, tl.minimum((share + 1) * steps_each, steps)):
        sample, first = locate(tl.cast(step, tl.int32), pixels, BP)
        image = sample * DECODERS + decoder
        source = grad + image * pixels * (9 * OUT if SHIFT == 0 else OUT)
        patches = load_patches(source, first, k, pixels, width, OUT, 9, SHIFT, BP)
        inputs = x + (image // SHARERS * pixels + first) * C + (offset * C + channel[None, :])
        inputs = tl.load(inputs, (offset < pixels - first) & (channel < C)[None, :], 0.0)
        total = dot(tl.trans(patches), inputs, total, PRECISION)
    partials += (share * DECODERS + decoder).to(tl.int64) * (9 * OUT * C)
    tl.store(partials + k[:, None] * C + channel[None, :], total, (k < 9 * OUT)[:, None] & (channel < C)[None, :])


def weight_gradient(totals: Sequence[Tensor], grad: Tensor, x: Tensor, shift: int) -> None:
    """Fill each decoder's gradient in `totals`. Programs take shares of the pixels, which are then summed."""
    batch, decoders, height, width, outputs = grad.shape
    outputs, inputs, precision = outputs if shift else outputs // 9, x.shape[4], dot_precision(x.dtype)
    tiles = weight_gradient_tiles(9 * outputs, inputs, x.element_size(), precision)
    blocks = ceil_div(9 * outputs, tiles.outputs) * ceil_div(inputs, tiles.inputs)
    steps = batch * ceil_div(height * width, tiles.pixels)
    steps_each = max(8, ceil_div(steps, max(1, FULL_GRID // (blocks * decoders))))
    partials = x.new_empty(ceil_div(steps, steps_each), decoders, 9, outputs, inputs, dtype=torch.float32)
    weight_gradient_kernel[(blocks, decoders, len(partials))](
        *(grad, x, partials, height * width, width, steps, steps_each),
        *(decoders, outputs, inputs, decoders // x.shape[1], shift, precision, *tiles[:3]),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    total_into(totals, partials)

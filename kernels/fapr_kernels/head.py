"""Conv3x3, GELU and Conv1x1 from four FP32 maps, (N, H, W, 4), to one logit, and its gradient.

A `head` is the 3x3 weight and bias and the 1x1 weight and bias.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from fapr_kernels.common import ceil_div, dot, gelu, gelu_and_slope, load, locate, power_of_two
from fapr_kernels.context import has_neighbour
from fapr_kernels.conv import load_patches
from fapr_kernels.tiles import FULL_GRID

BLOCK = 128


def hidden_block(units: int) -> int:
    return max(16, power_of_two(units))


@triton.jit
def _filter_places(k: tl.tensor, unit: tl.tensor, UNITS: tl.constexpr) -> tl.tuple:
    """Where the weight holds column `k` (tap, channel) of each unit."""
    return unit[None, :] * 36 + (k % 4 * 9 + k // 4)[:, None], (k < 36)[:, None] & (unit < UNITS)[None, :]


@triton.jit
def head_logit(
    image: tl.tensor,
    head: tl.tuple,
    first: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    UNITS: tl.constexpr,
    PRECISION: tl.constexpr,
    BP: tl.constexpr,
    BU: tl.constexpr,
) -> tl.tensor:
    unit = tl.arange(0, BU)
    hidden = tl.zeros((BP, BU), tl.float32) + load(head[1] + unit, unit < UNITS)[None, :]
    for start in tl.static_range(0, 36, 16):
        k = start + tl.arange(0, 16)
        place, there = _filter_places(k, unit, UNITS)
        patches = load_patches(image, first, k, pixels, width, 4, 9, 1, BP)
        hidden = dot(patches, load(head[0] + place, there), hidden, PRECISION)
    return tl.sum(gelu(hidden) * load(head[2] + unit, unit < UNITS)[None, :], 1) + tl.load(head[3]).to(tl.float32)


@triton.jit(do_not_specialize=["tiles", "pixels", "width"])
def head_gradient_kernel(
    grad: tl.tensor,
    maps: tl.tensor,
    head: tl.tuple,
    of_taps: tl.tensor,
    partials: tl.tensor,
    tiles: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    UNITS: tl.constexpr,
    PRECISION: tl.constexpr,
    BP: tl.constexpr,
    BU: tl.constexpr,
) -> None:
    unit, k, offset = tl.arange(0, BU), tl.arange(0, 64), tl.arange(0, BP)
    place, there = _filter_places(k, unit, UNITS)
    filters = load(head[0] + place, there)
    bias, projection = load(head[1] + unit, unit < UNITS)[None, :], load(head[2] + unit, unit < UNITS)[None, :]
    of_filters, zero = tl.zeros((64, BU), tl.float32), tl.zeros((BP, BU), tl.float32)
    of_bias, of_projection, of_offset = zero, zero, tl.zeros((BP,), tl.float32)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        sample, first = locate(tl.cast(tile, tl.int32), pixels, BP)
        start, inside = sample * pixels + first, offset < pixels - first
        patches = load_patches(maps + sample * pixels * 4, first, k, pixels, width, 4, 9, 1, BP)
        incoming = load(grad + start + offset, inside)
        value, slope = gelu_and_slope(dot(patches, filters, zero, PRECISION) + bias)
        of_hidden = incoming[:, None] * projection * slope
        of_bias += of_hidden
        of_projection += incoming[:, None] * value
        of_offset += incoming
        of_filters = dot(tl.trans(patches), of_hidden, of_filters, PRECISION)
        spread = dot(of_hidden, tl.trans(filters), tl.zeros((BP, 64), tl.float32), PRECISION)
        tl.store(
            of_taps + start * 36 + (offset[:, None] * 36 + k[None, :]), spread, inside[:, None] & (k < 36)[None, :]
        )
    partials += tl.program_id(0) * (38 * UNITS + 1)
    tl.store(partials + place, of_filters, there)
    tl.store(partials + 36 * UNITS + unit, tl.sum(of_bias, 0), unit < UNITS)
    tl.store(partials + 37 * UNITS + unit, tl.sum(of_projection, 0), unit < UNITS)
    tl.store(partials + 38 * UNITS, tl.sum(of_offset))


@triton.jit(do_not_specialize=["pixels", "width"])
def fold_kernel(of_taps: tl.tensor, of_maps: tl.tensor, pixels: tl.tensor, width: tl.tensor, BP: tl.constexpr) -> None:
    sample, first = locate(tl.program_id(0), pixels, BP)
    pixel, channel = first + tl.arange(0, BP)[:, None], tl.arange(0, 4)[None, :]
    of_taps += (sample * pixels + pixel) * 36 + channel
    total = tl.zeros((BP, 4), tl.float32)
    for tap in tl.static_range(9):
        down, right = 1 - tap // 3, 1 - tap % 3
        total += load(of_taps + (down * width + right) * 36 + 4 * tap, has_neighbour(pixel, down, right, pixels, width))
    tl.store(of_maps + (4 * sample + channel) * pixels + pixel, total, pixel < pixels)


def head_backward(grad: Tensor, maps: Tensor, head: Sequence[Tensor], precision: str) -> tuple[Tensor, Tensor]:
    """The gradient of the maps, as planes (N, 4, H, W), and those of the head, end to end in one vector."""
    (batch, height, width, _), units = maps.shape, len(head[1])
    pixels, tiles = height * width, batch * ceil_div(height * width, 64)
    of_taps, of_maps = maps.new_empty(batch, pixels, 36), maps.new_empty(batch, 4, height, width)
    partials = maps.new_empty(min(tiles, FULL_GRID), 38 * units + 1)
    head_gradient_kernel[(len(partials),)](
        grad,
        maps,
        tuple(head),
        of_taps,
        partials,
        tiles,
        pixels,
        width,
        units,
        precision,
        64,
        hidden_block(units),
        num_stages=1,
    )
    fold_kernel[(batch * ceil_div(pixels, BLOCK),)](of_taps, of_maps, pixels, width, BLOCK)
    return of_maps, partials.sum(0)

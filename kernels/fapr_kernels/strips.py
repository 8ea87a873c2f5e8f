"""3x3 convolutions that walk down a strip of the image, keeping the unfinished rows in registers.

Each source row gives one partial result per row of taps. It comes from products with weights that stay on the
chip, or is gathered from a 1x1 "mix" of the source to 9 taps. With bilinear doubling, the columns are
interpolated before that and the rows after, so the doubled map never exists.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fapr_kernels.common import ceil_div, dot, dot_precision, load
from fapr_kernels.conv import Convolved, convolve, store_partial
from fapr_kernels.tiles import Tiles, strip_rows, strip_tiles


@triton.jit
def doubling_weights(index: tl.tensor, size: tl.tensor) -> tl.tuple:
    """What source row `index` gives to the rows 2 * index - 1 to 2 * index + 2 of a doubled axis of `size`."""
    count = (size + 1) // 2
    there = ((index >= 0) & (index < count)).to(tl.float32)
    before = tl.where(index > 0, 0.25, 0.0) * there
    after = tl.where(index < count - 1, 0.25, 0.0) * there
    return before, there - before, tl.where(2 * index + 1 < size, there - after, 0.0), after


@triton.jit
def load_columns(
    row: tl.tensor, column: tl.tensor, wanted: tl.tensor, width: tl.tensor, STRIDE: tl.constexpr, DOUBLED: tl.constexpr
) -> tl.tensor:
    """`row` points at channels of a source row's first pixel. Columns outside the image are 0."""
    inside = ((column >= 0) & (column < width))[:, None] & wanted
    if DOUBLED:
        near = column >> 1
        far = tl.minimum(tl.maximum(near + 2 * (column & 1) - 1, 0), (width - 1) >> 1)
        values = 0.75 * load(row + near[:, None] * STRIDE, inside) + 0.25 * load(row + far[:, None] * STRIDE, inside)
    else:
        values = tl.load(row + column[:, None] * STRIDE, inside, 0.0)
    return values


@triton.jit
def finish_row(
    target: tl.tensor, values: tl.tensor, inside: tl.tensor, due: tl.tensor, running: tl.tuple, ADDS: tl.constexpr
) -> tl.tuple:
    """Store a row if it is `due`, and take it into Welford's running count, mean and sum of squares."""
    if ADDS:
        values += load(target, inside & due)
    tl.store(target, values, inside & due)
    count, mean, squares = running
    count += due.to(tl.float32)
    change = tl.where(due, values - mean, 0.0)
    mean += change * (1 / tl.maximum(count, 1.0))
    return count, mean, squares + change * (values - mean)


@triton.jit(do_not_specialize=["height", "width", "rows"])
def strip_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    DECODERS: tl.constexpr,
    OUT: tl.constexpr,
    C: tl.constexpr,
    WEIGHT_STRIDES: tl.constexpr,
    SHARERS: tl.constexpr,
    SHIFT: tl.constexpr,
    DOUBLED: tl.constexpr,
    ADDS: tl.constexpr,
    PRECISION: tl.constexpr,
    BP: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    source_height = (height + 1) // 2 if DOUBLED else height
    source_width = (width + 1) // 2 if DOUBLED else width
    blocks: tl.constexpr = (OUT + BN - 1) // BN
    chunks: tl.constexpr = (C + BK - 1) // BK
    across, down = tl.cdiv(width, BP), tl.cdiv(source_height, rows)
    tile = tl.program_id(0) // blocks
    image = (tile // (across * down)).to(tl.int64)
    top, left = tile // across % down * rows, tile % across * BP
    column = left + tl.arange(0, BP)
    channel = tl.program_id(0) % blocks * BN + tl.arange(0, BN)
    inside = (column < width)[:, None] & (channel < OUT)[None, :]
    place = column[:, None] * OUT + channel[None, :]

    if weight is not None:
        weight += image % DECODERS * WEIGHT_STRIDES[0] + channel[None, :] * WEIGHT_STRIDES[2]
        filters: tl.tuple = ()
        for index in tl.static_range(chunks * 9):
            k = index // 9 * BK + tl.arange(0, BK)[:, None]
            pointer = weight + (4 + (index % 9 - 4) * SHIFT) * WEIGHT_STRIDES[1] + k
            filters += (tl.load(pointer, (k < C) & (channel < OUT)[None, :], 0.0),)

    zero = tl.zeros((BP, BN), tl.float32)
    pending0, pending1, pending2, pending3 = zero, zero, zero, zero
    running = (tl.zeros((), tl.float32), zero, zero)
    for row in range(top - 1, tl.minimum(top + rows, source_height) + 1):
        row = tl.cast(row, tl.int32)
        source = x + (image // SHARERS * source_height + row) * source_width * C
        there = (row >= 0) & (row < source_height)
        # What this row gives to the row below, to itself and to the row above.
        below, level, above = zero, zero if DOUBLED else pending1, zero if DOUBLED else pending0
        for right in tl.static_range(3):
            if weight is None:
                wanted = there & (channel < OUT)[None, :]
                taps = source + right * OUT + channel[None, :]
                below += load_columns(taps, column + right - 1, wanted, width, C, True)
                level += load_columns(taps + 3 * OUT, column + right - 1, wanted, width, C, True)
                above += load_columns(taps + 6 * OUT, column + right - 1, wanted, width, C, True)
            else:
                for chunk in tl.static_range(chunks):
                    inputs = chunk * BK + tl.arange(0, BK)[None, :]
                    values = load_columns(source + inputs, column + right - 1, there & (inputs < C), width, C, DOUBLED)
                    values = values.to(x.dtype.element_ty)
                    below = dot(values, filters[9 * chunk + right], below, PRECISION)
                    level = dot(values, filters[9 * chunk + 3 + right], level, PRECISION)
                    above = dot(values, filters[9 * chunk + 6 + right], above, PRECISION)
        if DOUBLED:
            w0, w1, w2, w3 = doubling_weights(row, height)
            target = y + (image * height + 2 * row - 2) * width * OUT + place
            running = finish_row(target, pending0 + w0 * above, inside, row > top, running, ADDS)
            odd, due = pending1 + w0 * level + w1 * above, (row > top) & (2 * row - 1 < height)
            running = finish_row(target + width * OUT, odd, inside, due, running, ADDS)
            pending0 = pending2 + w0 * below + w1 * level + w2 * above
            pending1 = pending3 + w1 * below + w2 * level + w3 * above
            pending2, pending3 = w2 * below + w3 * level, w3 * below
        else:
            target = y + (image * height + row - 1) * width * OUT + place
            running = finish_row(target, above, inside, row > top, running, ADDS)
            pending0, pending1 = level, below

    if partials is not None:
        count, means, squares = running
        columns = tl.minimum(width - left, BP).to(tl.float32)
        mean = tl.sum(tl.where(inside, means, 0.0), 0) / columns
        spread = means - mean[None, :]
        squares = tl.sum(tl.where(inside, squares + count * spread * spread, 0.0), 0)
        store_partial(partials + tile.to(tl.int64) * 3 * OUT, channel, count * columns, mean, squares, OUT)


def walk(
    x: Tensor, weight: Tensor | None, y: Tensor, tiles: Tiles, shift: int, doubled: bool, adds: bool, summarise: bool
) -> Convolved:
    """Write, or with `adds` add, the convolution of `x` to `y`. Without a packed `weight`, `x` is a mix."""
    batch, decoders, height, width, outputs = y.shape
    across, blocks = ceil_div(width, tiles.pixels), ceil_div(outputs, tiles.outputs)
    rows = strip_rows(x.shape[2], batch * decoders * across * blocks)
    count = across * ceil_div(x.shape[2], rows)
    partials = x.new_empty(batch * decoders, count, 3, outputs, dtype=torch.float32) if summarise else None
    strip_kernel[(batch * decoders * count * blocks,)](
        *(x, weight, y, partials, height, width, rows, decoders, outputs, x.shape[4]),
        *(None if weight is None else weight.stride(), decoders // x.shape[1], shift, doubled, adds),
        *(dot_precision(x.dtype), *tiles[:3]),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return Convolved(y, partials)


def conv3x3(x: Tensor, weight: Tensor, shift: int = 1, summarise: bool = False) -> Convolved:
    """`convolve`, in strips where the weights are few enough to stay on the chip."""
    decoders, _, outputs, inputs = weight.shape
    tiles = strip_tiles(inputs, outputs, x.element_size(), dot_precision(x.dtype), False)
    if tiles is None:
        return convolve(x, weight, shift, summarise)
    y = x.new_empty(x.shape[0], decoders, x.shape[2], x.shape[3], outputs)
    return walk(x, weight, y, tiles, shift, False, False, summarise)

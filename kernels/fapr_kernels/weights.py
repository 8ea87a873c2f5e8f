"""Weights into the order that the convolutions read, and partial gradients back into the parameters' order."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fapr_kernels.common import ceil_div, load, pick, power_of_two


@triton.jit
def pack_kernel(
    weights: tl.tuple, packs: tl.tuple, SHAPES: tl.constexpr, TRANSPOSED: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    decoder = tl.program_id(1)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for layer in tl.static_range(len(packs)):
        outputs, inputs = SHAPES[2 * layer], SHAPES[2 * layer + 1]
        size = outputs * inputs
        if tl.program_id(2) == layer:
            source = index % outputs * inputs + index // outputs if TRANSPOSED else index
            weight = pick(weights[layer], decoder) + source * 9
            values: tl.tuple = ()
            for tap in tl.static_range(9):
                values += (load(weight + tap, index < size),)
            for tap in tl.static_range(9):
                tl.store(packs[layer] + (decoder * 9 + tap) * size + index, values[tap], index < size)


def pack(layers: Sequence[Sequence[Tensor]], dtype: torch.dtype, transposed: bool = False) -> tuple[Tensor, ...]:
    """Each layer's D weights (out, in, 3, 3) as one (D, 9, out, in), or transposed as (D, 9, in, out).

    Done on every call, so that nothing can go stale.
    """
    shapes = [layer[0].shape[:2] for layer in layers]
    first, decoders = layers[0][0], len(layers[0])
    packs = tuple(first.new_empty(decoders, 9, *shape[:: -1 if transposed else 1], dtype=dtype) for shape in shapes)
    grid = ceil_div(max(shape.numel() for shape in shapes), 256), decoders, len(layers)
    pack_kernel[grid](tuple(map(tuple, layers)), packs, sum(map(tuple, shapes), ()), transposed, 256)
    return packs


@triton.jit(do_not_specialize=["rows"])
def total_kernel(
    partials: tl.tensor,
    totals: tl.tuple,
    rows: tl.tensor,
    SIZE: tl.constexpr,
    RUN: tl.constexpr,
    STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
    BR: tl.constexpr,
    BT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    which = tl.program_id(1)
    index, tap = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, BT)
    inside = (tap < TAPS)[:, None] & (index < SIZE)[None, :]
    partials += ((which * TAPS + tap[:, None]) * SIZE + index[None, :])[None, :, :]
    total = tl.zeros((BR, BT, BLOCK), tl.float32)
    for first in range(0, rows, BR):
        row = (first + tl.arange(0, BR)).to(tl.int64)[:, None, None]
        total += load(partials + row * (len(totals) * TAPS * SIZE), (row < rows) & inside[None, :, :])
    target = (index // RUN * STRIDE + index % RUN * TAPS)[None, :] + tap[:, None]
    tl.store(pick(totals, which) + target, tl.sum(total, 0), inside)


def total_into(totals: Sequence[Tensor], partials: Tensor) -> None:
    """Sum dense `partials` over their first axis, in a fixed order, into each of D `totals`.

    Either (rows, D, 9, out, in) into (out, in, 3, 3), which may have more inputs, or (rows, D, C) into C values.
    """
    if partials.dim() == 5:
        taps, size, run, stride = 9, partials.shape[3:].numel(), partials.shape[4], totals[0].stride(0)
    else:
        taps, size, run, stride = 1, partials.shape[2], 1, 1
    # Small weights come in many rows, large ones in few.
    rows, block = (16, 16) if size <= 8192 else (2, 64)
    total_kernel[(ceil_div(size, block), len(totals))](
        partials, tuple(totals), len(partials), size, run, stride, taps, rows, power_of_two(taps), block
    )

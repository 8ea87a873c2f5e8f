"""Block shapes of the convolutions, chosen from the compiler's resource reports. None depends on the image's size.

All fit in 99 KB of shared memory, the least that a supported GPU gives a block.
"""

import functools
from typing import NamedTuple

from fapr_kernels.common import ceil_div, channel_block, power_of_two

# Programs that fill a large GPU: four on each of an H100's multiprocessors.
FULL_GRID = 528


class Tiles(NamedTuple):
    pixels: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def covering_block(channels: int, most: int) -> int:
    return min(most, max(16, power_of_two(channels)))


@functools.cache
def conv_tiles(depth: int, outputs: int, itemsize: int, precision: str, images: int) -> Tiles:
    inputs = covering_block(depth, 128 // itemsize)
    if precision == "tf32x3":
        return Tiles(64, covering_block(outputs, 64), inputs, 4, 2)
    if images < 8:
        return Tiles(64, covering_block(outputs, 64), inputs, 4, 4)
    return Tiles(128, 64 if outputs in (192, 320) else covering_block(outputs, 128), inputs, 4, 3)


@functools.cache
def weight_gradient_tiles(depth: int, inputs: int, itemsize: int, precision: str) -> Tiles:
    if precision == "tf32x3":
        return Tiles(32, 64, covering_block(inputs, 64), 4, 2)
    return Tiles(128 // itemsize, 128, covering_block(inputs, 64), 4, 3)


@functools.cache
def strip_tiles(inputs: int, outputs: int, itemsize: int, precision: str, doubled: bool) -> Tiles | None:
    """None where the weights are too many to stay on the chip."""
    if precision == "tf32x3" or inputs > 48 or outputs > 48:
        return None
    # Long rows of channels leave no shared memory for a second stage, and too few registers for four warps.
    long = inputs * itemsize > 128
    warps, stages = 8 if long and doubled else 4, 1 if long or doubled else 2
    return Tiles(64, covering_block(outputs, 32), channel_block(inputs, 32), warps, stages)


@functools.cache
def gather_tiles(outputs: int, itemsize: int) -> Tiles:
    block = channel_block(outputs, 64)
    return Tiles(2048 // itemsize // block, block, 16, 4, 1)


def strip_rows(height: int, strips_across: int) -> int:
    """Tall strips re-read fewer rows, and short ones fill the chip."""
    return min(32, max(2, ceil_div(height * strips_across, FULL_GRID)))

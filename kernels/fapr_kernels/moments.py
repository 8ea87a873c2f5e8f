"""The means of a mask, of its square and of its uncertainty."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fapr_kernels.common import load, on_input_device

# Each mask is summed in this many parts, which whoever reads the means adds up.
PARTS = tl.constexpr(32)


@triton.jit
def uncertainty(mask: tl.tensor) -> tl.tensor:
    return 1 - 2 * tl.abs(mask - 0.5)


@triton.jit(do_not_specialize=["mask", "pixels"])
def moments_kernel(mask: tl.tensor, parts: tl.tensor, pixels: tl.tensor, BLOCK: tl.constexpr) -> None:
    program = tl.program_id(0).to(tl.int64)
    mask += program // PARTS * pixels
    area, square, doubt = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(program % PARTS * BLOCK, pixels, PARTS * BLOCK):
        pixel = first + tl.arange(0, BLOCK)
        values = load(mask + pixel, pixel < pixels)
        area += values
        square += values * values
        doubt += uncertainty(values)
    tl.store(parts + 3 * program, tl.sum(area) / pixels)
    tl.store(parts + 3 * program + 1, tl.sum(square) / pixels)
    tl.store(parts + 3 * program + 2, tl.sum(doubt) / pixels)


def partial_moments(mask: Tensor) -> Tensor:
    """(N, PARTS, 3), of a contiguous mask."""
    parts = mask.new_empty(len(mask), PARTS.value, 3, dtype=torch.float32)
    moments_kernel[(len(mask) * PARTS.value,)](mask, parts, mask.shape[2] * mask.shape[3], 2048, num_warps=8)
    return parts


@on_input_device
def forward(mask: Tensor) -> Tensor:
    return partial_moments(mask.contiguous()).sum(1)

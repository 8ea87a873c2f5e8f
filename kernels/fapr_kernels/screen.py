"""The value check of `Repair`'s inputs, in one launch."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from fapr_kernels.common import ceil_div, load, on_input_device
from fapr_kernels.layout import format_of

BLOCK = 8192


@triton.jit(do_not_specialize=["batch", "height", "width"])
def screen_kernel(
    tensors: tl.tuple,
    alarm: tl.tensor,
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first, offset = tl.program_id(0).to(tl.int64) * BLOCK, tl.arange(0, BLOCK)
    for level in tl.static_range(len(tensors)):
        count = batch.to(tl.int64) * height * width * CHANNELS[level]
        if (first >= 0) & (first < count):
            values = load(tensors[level] + first + offset, offset < count - first)
            good = (values >= 0) & (values <= 1) if level == 0 else tl.abs(values) < float("inf")
            tl.store(alarm, 1, tl.min(good.to(tl.int32)) == 0)
        first -= tl.cdiv(count, BLOCK) * BLOCK
        height, width = (height + 1) // 2, (width + 1) // 2


@on_input_device
def forward(tensors: Sequence[Tensor], alarm: Tensor) -> None:
    """Set `alarm` unless the first tensor lies in [0, 1] and the rest, its feature pyramid, are finite."""
    batch, _, height, width = tensors[0].shape
    dense = tuple(tensor.contiguous(memory_format=format_of(tensor)) for tensor in tensors)
    programs = sum(ceil_div(tensor.numel(), BLOCK) for tensor in dense)
    channels = tuple(tensor.shape[1] for tensor in dense)
    screen_kernel[(programs,)](dense, alarm, batch, height, width, channels, BLOCK, num_warps=8)

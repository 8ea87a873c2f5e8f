"""Between (N, C, H, W) tensors and the launchers' (N, D, H, W, C) maps."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fapr_kernels.common import ceil_div, channel_block, locate
from fapr_kernels.layout import empty_as, format_of


@triton.jit(do_not_specialize=["planes", "pixels"])
def transpose_kernel(
    planes: tl.tensor,
    maps: tl.tensor,
    pixels: tl.tensor,
    C: tl.constexpr,
    TO_MAPS: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (C + BC - 1) // BC
    sample, first = locate(tl.program_id(0) // blocks, pixels, BP)
    pixel = first + tl.arange(0, BP)[:, None]
    channel = tl.program_id(0) % blocks * BC + tl.arange(0, BC)[None, :]
    inside = (pixel < pixels) & (channel < C)
    planes += (sample * C + channel) * pixels + pixel
    maps += (sample * pixels + pixel) * C + channel
    if TO_MAPS:
        tl.store(maps, tl.load(planes, inside).to(tl.float32), inside)
    else:
        tl.store(planes, tl.load(maps, inside).to(tl.float32), inside)


def _transpose(planes: Tensor, maps: Tensor, into_maps: bool) -> None:
    batch, channels, height, width = planes.shape
    block = channel_block(channels, 32)
    programs = batch * ceil_div(height * width, 2048 // block) * ceil_div(channels, block)
    transpose_kernel[(programs,)](planes, maps, height * width, channels, into_maps, 2048 // block, block)


def to_maps(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """(N, C, H, W) -> (N, 1, H, W, C), a view where that is possible."""
    if not tensor.is_contiguous():
        return tensor.permute(0, 2, 3, 1).to(dtype).contiguous().unsqueeze(1)
    batch, channels, height, width = tensor.shape
    maps = tensor.new_empty(batch, 1, height, width, channels, dtype=dtype)
    _transpose(tensor, maps, True)
    return maps


def from_maps(maps: Tensor, like: Tensor) -> Tensor:
    """(N, D, H, W, C) -> (N, C, H, W) in the dtype and format of `like`, summed over the decoders."""
    maps = maps[:, 0] if maps.shape[1] == 1 else maps.sum(1)
    view = maps.permute(0, 3, 1, 2)
    if format_of(like) == torch.channels_last:
        return view.to(like.dtype)
    planes = empty_as(like, view.shape)
    _transpose(planes, maps, False)
    return planes

"""conv3x3(cat(bilinear_x2(x), skip)), with the channels of `x` multiplied at low resolution."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from fapr_kernels.common import ceil_div, channel_block, dot_precision, load, locate, on_input_device
from fapr_kernels.conv import Convolved, convolve, weight_gradient
from fapr_kernels.strips import conv3x3, doubling_weights, walk
from fapr_kernels.tiles import gather_tiles, strip_tiles
from fapr_kernels.transpose import from_maps, to_maps
from fapr_kernels.weights import pack


def skip_conv(skip: Tensor, weight: Tensor) -> Tensor:
    """The part of the result that comes from the skip, (N, C, H, W). `weight` is packed."""
    return conv3x3(to_maps(skip, weight.dtype), weight[..., -skip.shape[1] :]).maps


def doubled_conv(x: Tensor, weight: Tensor, of_skip: Tensor | None, size: Sequence[int], summarise: bool) -> Convolved:
    """The part that comes from the maps `x`, added in place to `of_skip` if there is one."""
    batch, inputs, (decoders, _, outputs, _) = x.shape[0], x.shape[4], weight.shape
    y = x.new_empty(batch, decoders, *size, outputs) if of_skip is None else of_skip
    if tiles := strip_tiles(inputs, outputs, x.element_size(), dot_precision(x.dtype), True):
        return walk(x, weight, y, tiles, 1, True, y is of_skip, summarise)
    mix = convolve(x, weight.flatten(1, 2)[:, None, :, :inputs], 0).maps
    return walk(mix, None, y, gather_tiles(outputs, x.element_size()), 1, True, y is of_skip, summarise)


@triton.jit(do_not_specialize=["height", "width"])
def scatter_kernel(
    grad: tl.tensor,
    mix: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """The gradient of the mix: each source pixel collects 4x4 of the 6x6 pixels around it for each tap."""
    blocks: tl.constexpr = (C + BC - 1) // BC
    source_width = (width + 1) // 2
    pixels = (height + 1) // 2 * source_width
    image, first = locate(tl.program_id(0) // blocks, pixels, BP)
    pixel = first + tl.arange(0, BP)[:, None]
    channel = tl.program_id(0) % blocks * BC + tl.arange(0, BC)[None, :]
    row, column = pixel // source_width, pixel % source_width
    down, across = doubling_weights(row, height), doubling_weights(column, width)
    inside = (pixel < pixels) & (channel < C)
    grad += ((image * height + 2 * row) * width + 2 * column) * C + channel
    mix += (image * pixels + pixel) * (9 * C) + channel
    sums: tl.tuple = ()
    for y in tl.static_range(-2, 4):
        wanted = inside & (2 * row + y >= 0) & (2 * row + y < height)
        values: tl.tuple = ()
        for x in tl.static_range(-2, 4):
            values += (load(grad + (y * width + x) * C, wanted & (2 * column + x >= 0) & (2 * column + x < width)),)
        for right in tl.static_range(3):
            sums += (weigh(values, across, 2 - right, 1),)
    for tap in tl.static_range(9):
        tl.store(mix + tap * C, weigh(sums, down, (2 - tap // 3) * 3 + tap % 3, 3), inside)


@triton.jit
def weigh(values: tl.tuple, weights: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    total = weights[0] * values[FIRST]
    for index in tl.static_range(1, 4):
        total += weights[index] * values[FIRST + index * STEP]
    return total


def mix_gradient(grad: Tensor) -> Tensor:
    batch, decoders, height, width, channels = grad.shape
    mix = grad.new_empty(batch, decoders, ceil_div(height, 2), ceil_div(width, 2), 9 * channels)
    block = channel_block(channels, 64)
    pixels = 2048 // grad.element_size() // block
    programs = batch * decoders * ceil_div(mix.shape[2] * mix.shape[3], pixels) * ceil_div(channels, block)
    scatter_kernel[(programs,)](grad, mix, height, width, channels, pixels, block)
    return mix


def doubled_conv_backward(
    grad: Tensor, x: Tensor, skip: Tensor | None, weight: Tensor, weight_grads: Sequence[Tensor], for_skip: bool = True
) -> tuple[Tensor, Tensor | None]:
    """Fills `weight_grads` and returns the gradients of `x` and `skip`. `weight` is packed transposed."""
    inputs, grad_skip = x.shape[4], None
    if skip is not None:
        weight_gradient([total[:, inputs:] for total in weight_grads], grad, skip, -1)
        grad_skip = conv3x3(grad, weight[:, :, inputs:], -1).maps if for_skip else None
    mix = mix_gradient(grad)
    weight_gradient(weight_grads, mix, x, 0)
    return convolve(mix, weight[:, :, :inputs], 0).maps, grad_skip


@on_input_device
def forward(x: Tensor, skip: Tensor | None, weight: Tensor) -> Tensor:
    size = (2 * x.shape[2], 2 * x.shape[3]) if skip is None else (skip.shape[2], skip.shape[3])
    (packed,) = pack([[weight.contiguous()]], x.dtype)
    of_skip = None if skip is None else skip_conv(skip, packed)
    return from_maps(doubled_conv(to_maps(x, x.dtype), packed, of_skip, size, False).maps, x)


@on_input_device
def backward(grad: Tensor, x: Tensor, skip: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    (packed,) = pack([[weight.contiguous()]], x.dtype, transposed=True)
    maps = to_maps(grad, x.dtype), to_maps(x, x.dtype), None if skip is None else to_maps(skip, x.dtype)
    grad_weight = weight.new_empty(weight.shape)
    grad_x, grad_skip = doubled_conv_backward(*maps, packed, [grad_weight])
    grad_skip = x.new_empty(0) if skip is None or grad_skip is None else from_maps(grad_skip, skip)
    return from_maps(grad_x, x), grad_skip, grad_weight

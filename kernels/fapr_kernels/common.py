"""What the kernels and launchers share.

Inside the launchers, maps are dense (N, D, H, W, C): sample, decoder, row, column, channel. D is 1 for a
map that every decoder reads. Channel counts are compiled in; no kernel is specialised on a batch or image size.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

INTERPRETED = triton.knobs.runtime.interpret


def on_input_device(launcher: Callable[..., Any]) -> Callable[..., Any]:
    """Triton launches on the current device, which need not be the one that holds the tensors."""

    @functools.wraps(launcher)
    def guarded(first: Tensor | Sequence[Tensor], *rest: Any) -> Any:
        with torch.cuda.device_of(first if isinstance(first, Tensor) else first[0]):
            return launcher(first, *rest)

    return guarded


def dot_precision(dtype: torch.dtype) -> str:
    """TF32 where a convolution would use it; otherwise three TF32 products, which together keep FP32's bits."""
    if INTERPRETED:
        return "ieee"
    strict = torch.backends.cudnn.conv.fp32_precision != "tf32"  # type: ignore[attr-defined]
    return "tf32x3" if strict and dtype == torch.float32 else "tf32"


# Triton's own versions of these two cost microseconds a call.
def ceil_div(count: int, block: int) -> int:
    return -(-count // block)


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def channel_block(channels: int, most: int, least: int = 16) -> int:
    """A power of two that divides the channels if a large enough one does, else one that covers them."""
    divisor = channels & -channels
    return min(most, divisor if divisor >= least else max(least, power_of_two(channels)))


def alike(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Dense and of one dtype, as `pick` needs them."""
    if len({tensor.dtype for tensor in tensors}) > 1:
        tensors = [tensor.float() for tensor in tensors]
    return [tensor.contiguous() for tensor in tensors]


@triton.jit
def pick(options: tl.tuple, index: tl.tensor) -> tl.tensor:
    chosen = options[0]
    for option in tl.static_range(1, len(options)):
        chosen = tl.where(index == option, options[option], chosen)
    return chosen


@triton.jit
def locate(program: tl.tensor, pixels: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """A program's image, 64-bit so that offsets may pass 2^31, and its first pixel."""
    tiles = tl.cdiv(pixels, BLOCK)
    return (program // tiles).to(tl.int64), (program % tiles) * BLOCK


@triton.jit
def load(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask, 0.0).to(tl.float32)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if PRECISION == "ieee":  # the interpreter cannot multiply bf16
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def gelu_and_slope(x: tl.tensor) -> tl.tuple:
    """Exact GELU and its derivative, from one exponential: erf to 1.5e-7, by Abramowitz and Stegun 7.1.26."""
    bell = tl.exp2(x * x * -0.7213475204444817)
    t = tl.fdiv(1.0, 1 + 0.23164189 * tl.abs(x))
    tail = bell * t * (0.127414796 + t * (-0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145))))
    below = tl.where(x < 0, tail, 1 - tail)
    return x * below, below + 0.3989422804014327 * x * bell


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return gelu_and_slope(x)[0]

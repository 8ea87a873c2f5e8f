"""A convolution, with the upsampling and joining before it and the residual and ReLU after it."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fapr_fast.ops.checks import check_count, check_maps
from fapr_fast.ops.frozen import native
from fapr_fast.ops.frozen.folding import folded
from fapr_fast.ops.frozen.native import Format, dense
from fapr_fast.ops.frozen.step import Shape, Step
from fapr_fast.ops.precision import in_low_precision

# Channels that are joined inside the kernel come in pairs of the widest build's vectors.
JOINED_CHANNELS = 32


class Sweep(NamedTuple):
    """How a window moves along one axis."""

    size: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    def positions(self, side: int) -> int:
        return (side + 2 * self.padding - self.dilation * (self.size - 1) - 1) // self.stride + 1


def sweeps(*settings: int | Sequence[int]) -> tuple[Sweep, Sweep]:
    """Down and along, from the size, stride, padding and dilation as PyTorch takes them."""
    pairs = [(each, each) if isinstance(each, int) else (each[0], each[-1]) for each in settings]
    down, along = (Sweep(*axis) for axis in zip(*pairs, strict=True))
    for name, value in zip(2 * Sweep._fields, (*down, *along), strict=True):
        check_count(name, value, int(name != "padding"))
    return down, along


def definition(
    sources: Sequence[Tensor],
    size: Sequence[int],
    weight: Tensor,
    bias: Tensor | None,
    window: tuple[Sweep, Sweep],
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    _, stride, padding, dilation = zip(*window, strict=True)
    # Encoders without a level give a skip of no channels, which `interpolate` refuses.
    joined = torch.cat([F.interpolate(source, size) for source in sources if source.shape[1]], 1)
    y = F.conv2d(joined, weight, bias, stride, padding, dilation)
    y = y if residual is None else y + residual
    return y.relu() if relu else y


def tile_for(size: Sequence[int]) -> int:
    """The side of Winograd's tiles. On small maps, larger tiles cost more to read weights for than they save."""
    pixels = math.prod(size)
    return 4 if pixels > 12 * 12 else 2 if pixels > 4 * 4 else 1


def plan(outputs: int, inputs: int, window: tuple[Sweep, Sweep], size: Sequence[int]) -> tuple[int, Format]:
    """The side of the tiles, and the number format. Rounding a short row takes longer than its products save."""
    tile = tile_for(size) if window == (Sweep(3, 1, 1),) * 2 and inputs >= 8 and outputs > 1 else 1
    depth = inputs * window[0].size * window[1].size
    if not in_low_precision() or outputs == 1 or (depth if tile == 1 else inputs) < 32:
        return tile, Format.FP32
    # Deep layers on small maps wait for their weights, and their errors hardly reach the mask.
    return (1, Format.INT8) if tile < 4 and depth >= 2048 else (tile, Format.INT16)


class Convolution:
    """Packs its weights in the current precision. It takes maps of any size, and is fastest near `size`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, window: tuple[Sweep, Sweep], size: Sequence[int]) -> None:
        self.outputs, self.inputs = weight.shape[:2]
        self.window = window
        self.tile, self.format = plan(self.outputs, self.inputs, window, size)
        taps = window[0].size * window[1].size
        self.products = self.outputs * self.inputs * (taps if self.tile == 1 else (self.tile + 2) ** 2)
        weight = dense("weight", weight, (self.outputs, self.inputs, window[0].size, window[1].size))
        bias = dense("bias", weight.new_zeros(self.outputs) if bias is None else bias, (self.outputs,))
        self.packed = native.kernels.Convolution(
            self.format, self.tile, weight.data_ptr(), bias.data_ptr(), self.outputs, self.inputs, *window
        )
        self._last: tuple[object, Step | None] = None, None

    @classmethod
    def of(cls, conv: Any, size: Sequence[int], norm: Any = None) -> Self:
        """From an `nn.Conv2d` without groups, and the `nn.BatchNorm2d` after it."""
        return cls(*folded(conv, norm), sweeps(conv.kernel_size, conv.stride, conv.padding, conv.dilation), size)

    def step(self, sources: Sequence[Shape], size: Sequence[int], adds: bool = False, relu: bool = False) -> Step:
        """Each source has `size`, or half of it. With `adds`, a residual follows them."""
        batch, (height, width), channels = sources[0][0], size, 0
        for samples, count, *sides in sources:
            fits = samples == batch and sides in ([height, width], [height / 2, width / 2])
            if not fits or channels % JOINED_CHANNELS:
                raise ValueError(f"inputs of shapes {list(map(tuple, sources))} cannot be joined at {height}x{width}")
            channels += count
        shape = batch, self.outputs, self.window[0].positions(height), self.window[1].positions(width)
        if channels != self.inputs or min(*shape[2:], *size) < 1:
            raise ValueError(f"this convolution of {self.inputs} channels cannot take {channels}x{height}x{width}")
        launch = partial(self.packed.run, native.kernels.Geometry(sources, height, width, relu, shape))
        tiles = math.prod(math.ceil(side / self.tile) for side in shape[2:])
        return Step(launch, [*sources, *[shape] * adds], shape, batch * tiles * self.products)

    def __call__(self, x: Tensor, relu: bool = False) -> Tensor:
        key, step = self._last
        if step is None or key != (x.shape, relu):
            check_maps("x", x)
            self._last = _, step = (x.shape, relu), self.step([x.shape], x.shape[2:], relu=relu)
        return step(x)

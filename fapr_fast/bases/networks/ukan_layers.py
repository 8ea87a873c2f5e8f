"""U-KAN's layers. Attribute names are those of the published checkpoints."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fapr_fast.ops.frozen.convolution import Convolution, tile_for
from fapr_fast.ops.frozen.folding import folded
from fapr_fast.ops.frozen.kan_round import KanRound, kan_linear
from fapr_fast.ops.frozen.native import takes
from fapr_fast.ops.frozen.packing import Packing
from fapr_fast.ops.frozen.resample import channels_last
from fapr_fast.ops.learning.splines import KNOT_STEP, SPLINES


class ConvPair(Packing):
    """Twice Conv3x3-BatchNorm-ReLU."""

    def __init__(self, inputs: int, middle: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.Sequential()
        for before, after in ((inputs, middle), (middle, outputs)):
            self.conv.extend([nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()])

    def forward(self, x: Tensor) -> Tensor:
        def pack() -> list[Convolution]:
            return [Convolution.of(self.conv[at], x.shape[2:], self.conv[at + 1]) for at in (0, 3)]

        if (pair := self.packed(x, pack, takes(x) and tile_for(x.shape[2:]))) is None:
            return self.conv(x)
        return pair[1](pair[0](channels_last(x), relu=True), relu=True)


class PatchEmbedding(Packing):
    """(N, C, H, W) maps to (N, H/2, W/2, width) tokens."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(inputs, width, 3, stride=2, padding=1)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        projection = self.packed(x, lambda: Convolution.of(self.proj, x.shape[2:])) or self.proj
        return self.norm(to_tokens(projection(x)))


class KANLinear(nn.Module):
    """A learned function on every edge. `grid` is there for checkpoints: the splines assume uniform knots."""

    grid: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(width)
        self.base_weight = nn.Parameter(torch.empty(width, width).uniform_(-bound, bound))
        self.spline_weight = nn.Parameter(torch.empty(width, width, SPLINES).uniform_(-0.01, 0.01))
        self.spline_scaler = nn.Parameter(torch.empty(width, width).uniform_(-bound, bound))
        self.register_buffer("grid", _uniform_knots().repeat(width, 1))
        self.register_load_state_dict_pre_hook(_refuse_moved_knots)

    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.base_weight, self.spline_weight, self.spline_scaler

    def forward(self, tokens: Tensor) -> Tensor:
        return kan_linear(tokens, *self.tensors())


def _uniform_knots() -> Tensor:
    return KNOT_STEP * (torch.arange(SPLINES + 4) - (SPLINES + 3) / 2)


def _refuse_moved_knots(layer: KANLinear, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
    grid = state.get(f"{prefix}grid")
    if grid is None or grid.is_meta or grid.shape != layer.grid.shape:
        return
    # The tolerance admits checkpoints that were once rounded to bfloat16.
    if not torch.allclose(grid, _uniform_knots().to(grid), atol=0, rtol=2**-8):
        raise ValueError(f"{prefix}grid is not the uniform knots from -2.2 to 2.2, which this U-KAN's splines need")


class Depthwise(nn.Module):
    """Depthwise Conv3x3, BatchNorm and ReLU, on tokens."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dwconv = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.bn = nn.BatchNorm2d(width)

    def forward(self, tokens: Tensor) -> Tensor:
        return to_tokens(self.bn(self.dwconv(to_maps(tokens))).relu())


class KANBlock(Packing):
    """A residual around three rounds of a KAN layer and a depthwise convolution."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm2 = nn.LayerNorm(width)
        self.layer = nn.Sequential()
        for index in (1, 2, 3):
            self.layer.add_module(f"fc{index}", KANLinear(width))
            self.layer.add_module(f"dwconv_{index}", Depthwise(width))

    def forward(self, tokens: Tensor) -> Tensor:
        if (rounds := self.packed(tokens, self._rounds)) is None:
            return tokens + self.layer(self.norm2(tokens))
        x = to_maps(self.norm2(tokens))
        for one_round in rounds:
            x = one_round(x)
        return tokens + to_tokens(x)

    def _rounds(self) -> list[KanRound]:
        layers: list[Any] = list(self.layer)
        rounds: list[KanRound] = []
        for fc, conv in zip(layers[::2], layers[1::2], strict=True):
            base, spline, scaler = fc.tensors()
            rounds.append(KanRound(base, spline, scaler, *folded(conv.dwconv, conv.bn), rectified=bool(rounds)))
        return rounds


# Tokens are (N, H, W, C): the same memory as channels-last maps, so neither direction copies.
def to_tokens(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1)


def to_maps(tokens: Tensor) -> Tensor:
    return tokens.permute(0, 3, 1, 2)

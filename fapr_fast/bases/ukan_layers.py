"""U-KAN's layers. Attribute names are those of the published checkpoints."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SPLINES = 8
KNOT_STEP = 0.4


def uniform_knots() -> Tensor:
    return torch.linspace(-2.2, 2.2, SPLINES + 4)


def cubic_splines(x: Tensor, peaks: Tensor) -> Tensor:
    """(..., C) -> (..., C, 8). On uniform knots, every B-spline is one bump, moved to its peak."""
    reach = (2 - (x.unsqueeze(-1) - peaks).abs() / KNOT_STEP).relu()
    return (reach**3 - 4 * (reach - 1).relu() ** 3) / 6


def conv_norm_relu(x: Tensor, conv: nn.Module, norm: nn.Module) -> Tensor:
    return F.relu(norm(conv(x)))


class ConvPair(nn.Module):
    """Twice Conv3x3-BatchNorm-ReLU."""

    def __init__(self, inputs: int, middle: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.Sequential()
        for before, after in ((inputs, middle), (middle, outputs)):
            self.conv.extend([nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()])

    def forward(self, x: Tensor) -> Tensor:
        conv1, norm1, _, conv2, norm2, _ = self.conv
        return conv_norm_relu(conv_norm_relu(x, conv1, norm1), conv2, norm2)


class PatchEmbedding(nn.Module):
    """(N, C, H, W) maps to (N, H/2, W/2, width) tokens."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(inputs, width, 3, stride=2, padding=1)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(to_tokens(self.proj(x)))


class KANLinear(nn.Module):
    """A learned function on every edge: a multiple of SiLU plus a cubic spline."""

    grid: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(width)
        self.base_weight = nn.Parameter(torch.empty(width, width).uniform_(-bound, bound))
        self.spline_weight = nn.Parameter(torch.empty(width, width, SPLINES).uniform_(-0.01, 0.01))
        self.spline_scaler = nn.Parameter(torch.empty(width, width).uniform_(-bound, bound))
        self.register_buffer("grid", uniform_knots().repeat(width, 1))
        self.register_load_state_dict_pre_hook(_refuse_moved_knots)

    def forward(self, tokens: Tensor) -> Tensor:
        splines = cubic_splines(tokens, self.grid[:, 2:-2]).flatten(-2)
        spline_weight = (self.spline_weight * self.spline_scaler.unsqueeze(-1)).flatten(1)
        return F.linear(F.silu(tokens), self.base_weight) + F.linear(splines, spline_weight)


def _refuse_moved_knots(layer: KANLinear, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
    grid = state.get(f"{prefix}grid")
    if grid is None or grid.is_meta or grid.shape != layer.grid.shape:
        return
    # The tolerance admits checkpoints saved in half precision.
    if not torch.allclose(grid, uniform_knots().to(grid), atol=max(1e-5, 2 * torch.finfo(grid.dtype).eps)):
        raise ValueError(f"{prefix}grid is not the uniform knots from -2.2 to 2.2, which this U-KAN's splines need")


class Depthwise(nn.Module):
    """Depthwise Conv3x3, BatchNorm and ReLU, on tokens."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dwconv = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.bn = nn.BatchNorm2d(width)

    def forward(self, tokens: Tensor) -> Tensor:
        return to_tokens(conv_norm_relu(to_maps(tokens), self.dwconv, self.bn))


class KANBlock(nn.Module):
    """A residual around three rounds of a KAN layer and a depthwise convolution."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm2 = nn.LayerNorm(width)
        self.layer = nn.Sequential()
        for index in (1, 2, 3):
            self.layer.add_module(f"fc{index}", KANLinear(width))
            self.layer.add_module(f"dwconv_{index}", Depthwise(width))

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens + self.layer(self.norm2(tokens))


# Tokens are (N, H, W, C): the same memory as channels-last maps, so neither direction copies.
def to_tokens(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1)


def to_maps(tokens: Tensor) -> Tensor:
    return tokens.permute(0, 3, 1, 2)

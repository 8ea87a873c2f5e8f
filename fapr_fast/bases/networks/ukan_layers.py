"""U-KAN's layers. Attribute names are those of the published checkpoints.

In FP32 inference on a CPU they run fused kernels, which read the parameters afresh on every call.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fapr_fast.bases.fusion.folding import fold_batch_norm
from fapr_fast.ops.checks import autocast_dtype
from fapr_fast.ops.conv_relu import conv_relu, has_kernel
from fapr_fast.ops.kan_round import KNOT_STEP, SPLINES, kan_linear, kan_round


class ConvPair(nn.Module):
    """Twice Conv3x3-BatchNorm-ReLU."""

    def __init__(self, inputs: int, middle: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.Sequential()
        for before, after in ((inputs, middle), (middle, outputs)):
            self.conv.extend([nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()])

    def forward(self, x: Tensor) -> Tensor:
        if not _fuses(x, self.conv):
            return self.conv(x)
        conv1, norm1, _, conv2, norm2, _ = self.conv
        x = x.contiguous(memory_format=torch.channels_last)
        return _conv_relu(_conv_relu(x, *_folded(conv1, norm1)), *_folded(conv2, norm2))


class PatchEmbedding(nn.Module):
    """(N, C, H, W) maps to (N, H/2, W/2, width) tokens."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(inputs, width, 3, stride=2, padding=1)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(to_tokens(self.proj(x)))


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
        if not _fuses(tokens, self.layer):
            return tokens + self.layer(self.norm2(tokens))
        x = to_maps(self.norm2(tokens))
        layers: list[Any] = list(self.layer)
        for linear, depthwise in zip(layers[::2], layers[1::2], strict=True):
            base, spline, scaler = linear.tensors()
            x = kan_round(x, base, spline, scaler, *_folded(depthwise.dwconv, depthwise.bn))
        return tokens + to_tokens(x)


def _fuses(x: Tensor, layers: nn.Module) -> bool:
    """Whether a kernel may stand in for `layers`. Their hooks would not fire, and an export could not hold it."""
    if torch.is_grad_enabled() or x.dtype != torch.float32 or not has_kernel(x) or autocast_dtype(x) is not None:
        return False
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return False
    return not any(layer.training or layer._forward_hooks or layer._forward_pre_hooks for layer in layers.modules())


def _conv_relu(x: Tensor, weight: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    # Winograd pads the channels to whole vectors: with few, a direct convolution is faster and rounds less.
    if x.shape[1] < 16:
        return F.conv2d(x, weight * scale.view(-1, 1, 1, 1), shift, padding=1).relu_()
    return conv_relu(x, weight, scale, shift)


def _folded(conv: Any, norm: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The weight, and the scale and shift that its bias and a BatchNorm in eval mode amount to."""
    return conv.weight, *fold_batch_norm(
        conv.bias, norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.eps
    )


# Tokens are (N, H, W, C): the same memory as channels-last maps, so neither direction copies.
def to_tokens(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1)


def to_maps(tokens: Tensor) -> Tensor:
    return tokens.permute(0, 3, 1, 2)

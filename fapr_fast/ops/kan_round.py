"""One round of U-KAN's token block: a KAN layer, then depthwise Conv3x3-BatchNorm-ReLU in inference."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fapr_fast.ops.checks import check_companion, check_maps
from fapr_fast.ops.conv_relu import suits_fp32_kernel
from fapr_fast.ops.registry import Kernel

SPLINES = 8
KNOT_STEP = 0.4


def cubic_splines(x: Tensor) -> Tensor:
    """(...) -> (..., 8). On uniform knots, every B-spline is the same bump, moved to its own peak."""
    peaks = torch.arange(SPLINES, dtype=x.dtype, device=x.device) - (SPLINES - 1) / 2
    outer = (2 - ((x / KNOT_STEP).unsqueeze(-1) - peaks).abs()).relu()
    inner = (outer - 1).relu()
    return (outer * outer * outer - 4 * inner * inner * inner) / 6


def kan_linear(tokens: Tensor, base: Tensor, spline: Tensor, scaler: Tensor) -> Tensor:
    """On every edge, a multiple of SiLU plus a spline. The channels are the last axis."""
    spline = (spline * scaler.unsqueeze(-1)).flatten(1)
    return F.linear(F.silu(tokens), base) + F.linear(cubic_splines(tokens).flatten(-2), spline)


def definition(
    x: Tensor, base: Tensor, spline: Tensor, scaler: Tensor, filters: Tensor, scale: Tensor, shift: Tensor
) -> Tensor:
    mixed = kan_linear(x.permute(0, 2, 3, 1), base, spline, scaler).permute(0, 3, 1, 2)
    return F.relu(F.conv2d(mixed, filters * scale.view(-1, 1, 1, 1), shift, padding=1, groups=len(filters)))


def kan_round(
    x: Tensor, base: Tensor, spline: Tensor, scaler: Tensor, filters: Tensor, scale: Tensor, shift: Tensor
) -> Tensor:
    """`relu(depthwise3x3(kan_linear(x)) * scale + shift)` on (N, C, H, W). The kernel is for FP32 inference."""
    check_maps("x", x)
    count = x.shape[1]
    check_companion("base", base, (count, count), x)
    check_companion("spline", spline, (count, count, SPLINES), x)
    check_companion("scaler", scaler, (count, count), x)
    check_companion("filters", filters, (count, 1, 3, 3), x)
    check_companion("scale", scale, (count,), x)
    check_companion("shift", shift, (count,), x)
    inputs = x, base, spline, scaler, filters, scale, shift
    return (_forward if suits_fp32_kernel(*inputs) else definition)(*inputs)


_forward = Kernel(
    "kan_round(Tensor x, Tensor base, Tensor spline, Tensor scaler, Tensor filters, Tensor scale, Tensor shift)"
    " -> Tensor",
    lambda x, *weights: torch.empty_like(x, memory_format=torch.channels_last),
)

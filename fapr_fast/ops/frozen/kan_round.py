"""One round of U-KAN's token block: a KAN layer, then a depthwise 3x3 convolution and ReLU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fapr_fast.ops.frozen import native
from fapr_fast.ops.frozen.native import announced, current_format, dense, dense_maps, described, new_maps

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


def definition(x: Tensor, base: Tensor, spline: Tensor, scaler: Tensor, filters: Tensor, bias: Tensor) -> Tensor:
    mixed = kan_linear(x.permute(0, 2, 3, 1), base, spline, scaler).permute(0, 3, 1, 2)
    return F.relu(F.conv2d(mixed, filters, bias, padding=1, groups=len(filters)))


class KanRound:
    """Packs its weights in the current precision. `rectified` promises inputs that are not negative."""

    def __init__(
        self, base: Tensor, spline: Tensor, scaler: Tensor, filters: Tensor, bias: Tensor, rectified: bool = False
    ) -> None:
        self.channels = count = len(base)
        # The first two splines end at zero.
        splines = dense("spline", spline, (count, count, SPLINES))[..., 2 * rectified :]
        edges = [
            dense("base", base, (count, count))[..., None],
            splines * dense("scaler", scaler, base.shape)[..., None],
        ]
        weights = torch.cat(edges, 2), dense("filters", filters, (count, 1, 3, 3)), dense("bias", bias, (count,))
        self.functions = weights[0].shape[2]
        self.packed = native.kernels.KanRound(current_format(), count, self.functions, *map(Tensor.data_ptr, weights))

    def __call__(self, x: Tensor) -> Tensor:
        x = dense_maps("x", x, (len(x), self.channels, *x.shape[2:]))
        y = new_maps(*x.shape)
        self.packed.run(described(x), described(y), torch.get_num_threads())
        return announced(y, y.numel() * (self.functions * self.channels + 9))

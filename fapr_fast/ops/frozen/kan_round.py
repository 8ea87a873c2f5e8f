"""One round of U-KAN's token block: a KAN layer, then a depthwise 3x3 convolution and ReLU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fapr_fast.ops.frozen import native
from fapr_fast.ops.frozen.native import announced, current_format, dense, dense_maps, described, new_maps
from fapr_fast.ops.learning.native import takes
from fapr_fast.ops.learning.splines import SPLINES, Splines, cubic_splines


def kan_linear(tokens: Tensor, base: Tensor, spline: Tensor, scaler: Tensor) -> Tensor:
    """On every edge, a multiple of SiLU plus a spline. The channels are the last axis."""
    spline = spline * scaler.unsqueeze(-1)
    basis, spline = (Splines.apply(tokens), spline.mT) if takes(tokens) else (cubic_splines(tokens), spline)
    return F.linear(F.silu(tokens), base) + F.linear(basis.flatten(-2), spline.flatten(1))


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

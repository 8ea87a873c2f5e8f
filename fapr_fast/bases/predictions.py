"""Masks-only use: saved predictions stand in for the model, and a small encoder supplies the pyramid."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from fapr_fast.bases.base import Base, BaseOutput, SizeOption, size_text
from fapr_fast.bases.discovery.head import logit
from fapr_fast.bases.preprocessing import with_channels
from fapr_fast.ops.checks import check_count
from fapr_fast.ops.cpu import group_norm_gelu as cpu_group_norm_gelu
from fapr_fast.ops.frozen.convolution import Convolution
from fapr_fast.ops.frozen.native import dense
from fapr_fast.ops.group_norm_gelu import group_norm_gelu

GROUPS = 8


class ConvUnit(nn.Module):
    """Convolution, GroupNorm, GELU."""

    def __init__(self, inputs: int, width: int, stride: int = 1, kernel: int = 3) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, width, kernel, stride, padding=kernel // 2, bias=False)
        self.norm = nn.GroupNorm(GROUPS, width)

    def forward(self, x: Tensor) -> Tensor:
        return group_norm_gelu(self.conv(x), GROUPS, self.norm.weight, self.norm.bias)

    def pack(self, side: int) -> Callable[[Tensor], Tensor]:
        """`forward` in inference on a CPU, fastest for maps of this side."""
        conv = Convolution.of(self.conv, (side, side))
        weight, bias = (dense("GroupNorm", tensor, (conv.outputs,)) for tensor in (self.norm.weight, self.norm.bias))
        return lambda x: cpu_group_norm_gelu.forward(conv(x), GROUPS, weight, bias, self.norm.eps)[0]


class PredictionsBase(Base):
    """The encoder trains with the repair. It sees only the image, so it cannot give a corrupted prior away."""

    needs_prediction = True

    def __init__(self, size: SizeOption = 256, widths: Sequence[int] = (16, 24, 32, 48, 64)) -> None:
        super().__init__(size, widths)
        for width in widths:
            check_count("an encoder width", width, GROUPS)
        self.encoder = nn.ModuleList(
            nn.Sequential(ConvUnit(inputs, width, stride=2), ConvUnit(width, width, stride=1))
            for inputs, width in pairwise((3, *widths))
        )

    def forward(self, images: Tensor, prediction: Tensor | None = None) -> BaseOutput:
        output, maps = self.mask_only(images, prediction), [4 * with_channels(images, 3) - 2]
        for level in self.encoder:
            maps.append(level(maps[-1]))
        return output._replace(features=tuple(maps[1:]))

    def mask_only(self, images: Tensor, prediction: Tensor | None = None) -> BaseOutput:
        if prediction is None:
            raise ValueError("a masks-only base needs `prediction`, with shape (N, 1, H, W)")
        probability = prediction.to(images.dtype)
        return BaseOutput(probability, logit(probability), ())

    def trainable_parameters(self) -> list[nn.Parameter]:
        return list(self.parameters())

    def settings(self) -> dict[str, Any]:
        return {"size": self.size, "widths": self._channels}

    def describe(self) -> str:
        return f"saved predictions, size {size_text(self.size)}"

"""The weights of a specialist's decoder; `ops.decode` runs them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fapr_fast.repair.specialists.architecture import Architecture


class Level(nn.Module):
    """Bilinear x2, join the skip, then twice Conv-GroupNorm-GELU."""

    def __init__(self, inputs: int, width: int, groups: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, width, 3, padding=1, bias=False)
        self.norm1 = nn.GroupNorm(groups, width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm2 = nn.GroupNorm(groups, width)

    def tensors(self) -> list[Tensor]:
        layers: Any = self._modules  # a module's own attribute lookup shows in a small repair's time
        norm1, norm2 = layers["norm1"], layers["norm2"]
        return [layers["conv1"].weight, norm1.weight, norm1.bias, layers["conv2"].weight, norm2.weight, norm2.bias]


class Decoder(nn.Module):
    def __init__(self, channels: Sequence[int], architecture: Architecture) -> None:
        super().__init__()
        widths = architecture.widths_for(len(channels))
        below, skips = (channels[-1], *widths[:-1]), (*channels[-2::-1], 0)
        self.levels = nn.ModuleList(
            Level(inputs + skip, width, architecture.groups)
            for inputs, skip, width in zip(below, skips, widths, strict=True)
        )
        self.logit = nn.Conv2d(widths[-1], 1, 1)

    def tensors(self) -> list[Tensor]:
        """The parameters in the order that `ops.decode` takes them."""
        levels = [tensor for level in self.levels for tensor in level.tensors()]  # type: ignore[operator]
        return [*levels, self.logit.weight, self.logit.bias]  # type: ignore[list-item]

"""One stage's networks: a decoder, a context head and a pixel gate."""

from collections.abc import Sequence

from torch import Tensor, nn

from fapr_fast.ops.stage import StageMaps, stage
from fapr_fast.repair.specialists.architecture import Architecture
from fapr_fast.repair.specialists.decoder import Decoder

# An untrained pixel gate opens by under 2%, so an untrained repair leaves the mask almost as it is.
CLOSED_GATE_LOGIT = -4.0


class Head(nn.Module):
    """Conv3x3, GELU, Conv1x1, from four maps to one logit."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(4, width, 3, padding=1)
        self.logit = nn.Conv2d(width, 1, 1)

    def tensors(self) -> list[Tensor]:
        conv, logit = self.conv, self.logit
        return [conv.weight, conv.bias, logit.weight, logit.bias]  # type: ignore[list-item]


class Specialist(nn.Module):
    def __init__(self, channels: Sequence[int], architecture: Architecture, removes: bool) -> None:
        super().__init__()
        self.removes = removes
        self.band_radius = architecture.band_radius
        self.decoder = Decoder(channels, architecture)
        self.context_head = Head(architecture.head_width)
        self.gate_head = Head(architecture.head_width)
        nn.init.constant_(self.gate_head.tensors()[-1], CLOSED_GATE_LOGIT)

    def forward(self, mask: Tensor, area: Tensor, decoded: Tensor, sample_gate: Tensor) -> StageMaps:
        heads = self.context_head.tensors() + self.gate_head.tensors()
        return stage(mask, area, decoded, sample_gate, heads, self.removes, self.band_radius)

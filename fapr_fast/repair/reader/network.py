"""A second reader: it finds lesions from the scan alone, so it does not share the base's mistakes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fapr_fast.bases.predictions import ConvUnit
from fapr_fast.ops.checks import check_count
from fapr_fast.ops.frozen.convolution import Convolution
from fapr_fast.ops.frozen.packing import Packing
from fapr_fast.ops.frozen.parts import in_parts
from fapr_fast.ops.frozen.resample import double, interleave
from fapr_fast.ops.frozen.transformer_block import HEAD_WIDTH, join_normalised
from fapr_fast.repair.reader.dinov2 import PATCH, REGISTERS, DINOv2
from fapr_fast.repair.scans import resize

TAPS = 4
SIDE_STEP = 2 * PATCH
# Before training, most pixels are background and every scan has a lesion.
FIRST_PIXEL_LOGIT, FIRST_PRESENCE_LOGIT = -2.0, 2.0


@dataclass(frozen=True)
class ReaderSize:
    side: int = 224  # scans are resampled to this square
    depth: int = 8  # of DINOv2's 12 blocks
    width: int = 384  # DINOv2-small's; 768 for DINOv2-base

    def __post_init__(self) -> None:
        # The largest DINOv2 has 40 blocks of width 1536.
        for name, step, most in (("side", SIDE_STEP, 2016), ("depth", 1, 40), ("width", HEAD_WIDTH, 1536)):
            check_count(f"the reader's {name}", value := getattr(self, name), step)
            if value % step or value > most:
                raise ValueError(f"the reader's {name} must be a multiple of {step}, at most {most}, got {value}")

    @property
    def look_width(self) -> int:
        """A scan's look is the class tokens of all taps but the last, which training has tuned to lesions."""
        return (TAPS - 1) * self.width


class Reader(Packing):
    def __init__(self, size: ReaderSize) -> None:
        super().__init__()
        self.size = size
        self.encoder = DINOv2(size.side, size.depth, size.width)
        self.taps = [max(size.depth * tap // TAPS, 1) - 1 for tap in range(1, TAPS + 1)]
        self.coarse = nn.Sequential(ConvUnit(TAPS * size.width, 96, kernel=1), ConvUnit(96, 64))
        self.middle = ConvUnit(64, 32)
        # Patches are too coarse for an outline, so the last level also sees the pixels.
        self.detail = nn.Sequential(ConvUnit(3, 16, stride=2, kernel=5), ConvUnit(16, 16, stride=2))
        self.fine = ConvUnit(32 + 16, 32)
        self.logit = nn.Conv2d(32, 1, 1)
        self.summary_width = TAPS * size.width + 2 * 64
        self.presence = nn.Linear(size.width + 2 * 64, 1)
        nn.init.constant_(self.logit.bias, FIRST_PIXEL_LOGIT)  # type: ignore[arg-type]
        nn.init.constant_(self.presence.bias, FIRST_PRESENCE_LOGIT)
        nn.init.zeros_(self.presence.weight)

    def forward(self, images: Tensor, side: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The lesion's logits, at a quarter of the side, the (N,) logit that there is one, and each scan's look."""
        logits, summary = self.read(images, side)
        return logits, self.presence_in(summary), summary[:, : self.size.look_width]

    def presence_in(self, summary: Tensor) -> Tensor:
        """Of the class tokens it reads only the last block's."""
        return self.presence(summary[:, -self.presence.in_features :])[:, 0]

    def read(self, images: Tensor, side: int | None = None) -> tuple[Tensor, Tensor]:
        """The lesion's logits, and a vector that sums up each scan. Training saves time with a smaller `side`."""
        side = side or self.size.side
        packed = self.packed(images := resize(images, (side, side)), self._pack)
        logits, summary = in_parts(partial(self._through, packed), images) if packed else self._through(self, images)
        return logits, summary

    def _through(self, layers: Any, images: Tensor) -> tuple[Tensor, Tensor]:
        grid, blocks = images.shape[2] // PATCH, layers.encoder(images)
        tapped = join_normalised([blocks[tap] for tap in self.taps])
        coarse = layers.coarse(tapped[:, 1 + REGISTERS :].unflatten(1, (grid, grid)).permute(0, 3, 1, 2))
        detail = layers.detail(interleave(images, [(4, -2)] * 3))
        middle = layers.middle(double(coarse))
        fine = layers.fine(torch.cat([F.interpolate(middle, detail.shape[2:], mode="bilinear"), detail], 1))
        summary = torch.cat([tapped[:, 0] / 4, coarse.mean((2, 3)), coarse.amax((2, 3))], 1)
        return layers.logit(fine), summary

    def _pack(self) -> SimpleNamespace:
        """Stand-ins for the layers, in inference on a CPU."""
        grid, side = self.encoder.grid, self.size.side
        return SimpleNamespace(
            encoder=self.encoder.pack(),
            coarse=_packed_pair(self.coarse, grid),
            middle=self.middle.pack(2 * grid),
            detail=_packed_pair(self.detail, side),
            fine=self.fine.pack(side // 4),
            logit=Convolution.of(self.logit, ()),
        )


def _packed_pair(units: Any, side: int) -> Callable[[Tensor], Tensor]:
    first, second = (unit.pack(side) for unit in units)
    return lambda x: second(first(x))

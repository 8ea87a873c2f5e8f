"""The hard router of the miss stage."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fapr_fast.repair.calibration import Calibrated
from fapr_fast.repair.scans import average_to

# The router runs on every call, so it reads thumbnails: its cost hardly depends on the scan's size.
THUMBNAIL = (32, 32)
STATISTICS = 7
NEVER = 2.0  # a threshold that no probability reaches


class MissRouter(Calibrated):
    """Says, from a scan and its mask, whether the base missed the lesion. Untrained, it routes nothing.

    `widths` are those of the strided convolutions and, last, of the hidden layer.
    """

    threshold: Tensor

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        *convs, hidden = widths
        self.convs = nn.ModuleList(
            nn.Conv2d(inputs, width, 3, stride=2, padding=1) for inputs, width in zip((2, *convs), convs, strict=False)
        )
        self.hidden = nn.Linear(2 * convs[-1] + STATISTICS, hidden)
        self.output = nn.Linear(hidden, 1)
        self.register_buffer("threshold", torch.tensor(NEVER))

    def forward(self, images: Tensor, mask: Tensor) -> Tensor:
        """(N,) bool."""
        return self.logit(images, mask).float().sigmoid() >= self.threshold

    def logit(self, images: Tensor, mask: Tensor) -> Tensor:
        grey = average_to(images, THUMBNAIL).mean(1, keepdim=True).to(mask.dtype)
        x = torch.cat([grey, average_to(mask, THUMBNAIL)], 1)
        summary = statistics(x)
        for conv in self.convs:
            x = F.gelu(conv(x))
        return self.output(F.gelu(self.hidden(torch.cat([x.mean((2, 3)), x.amax((2, 3)), summary], 1))))[:, 0]


def statistics(thumbnails: Tensor) -> Tensor:
    """Of grey and mask, (N, 2, H, W): the log means, log mean squares and maxima, and the grey under the mask."""
    pixels = thumbnails.flatten(2)
    means = pixels.mean(2)
    # Logarithms, because a small lesion and an empty mask differ little in area.
    moments = (torch.cat([means, pixels.square().mean(2)], 1) + 1e-4).log() / 4
    inside = (pixels[:, :1] * pixels[:, 1:]).mean(2) / (means[:, 1:] + 1e-4)
    return torch.cat([moments, pixels.amax(2), inside], 1)

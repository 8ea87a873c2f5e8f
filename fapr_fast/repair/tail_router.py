"""The soft router of the completion and suppression stages."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class TailRouter(nn.Module):
    """One network with an output per stage, run again on the mask that each stage receives."""

    def __init__(self, bottleneck_channels: int, width: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(2 * bottleneck_channels + 3, width)
        self.logits = nn.Linear(width, 2)

    @staticmethod
    def pool(bottleneck: Tensor) -> Tensor:
        return torch.cat([bottleneck.mean((2, 3)), bottleneck.amax((2, 3))], 1)

    def forward(self, pooled: Tensor, moments: Tensor) -> Tensor:
        area, square, uncertainty = moments.unbind(1)
        # Ours: the mean probability, weighted by itself. It is smooth, and 0 on an empty mask.
        confidence = square / (area + 1e-6)
        summary = torch.stack([confidence, area, uncertainty], 1).to(pooled.dtype)
        return self.logits(F.gelu(self.hidden(torch.cat([pooled, summary], 1))))

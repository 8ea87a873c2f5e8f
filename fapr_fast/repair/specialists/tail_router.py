"""The soft router of the completion and suppression stages."""

import torch
from torch import Tensor, nn

from fapr_fast.ops.route import route


class TailRouter(nn.Module):
    """One network with an output per stage, run again on the mask that each stage receives."""

    def __init__(self, bottleneck_channels: int, width: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(2 * bottleneck_channels + 3, width)
        self.logits = nn.Linear(width, 2)

    @staticmethod
    def pool(bottleneck: Tensor) -> Tensor:
        return torch.cat([bottleneck.mean((2, 3)), bottleneck.amax((2, 3))], 1)

    def forward(self, pooled: Tensor, mask: Tensor, stage: int) -> tuple[Tensor, Tensor, Tensor]:
        """The mask's area, and the logit and sample gate of a stage (0 or 1); each is (N,)."""
        hidden, logits = self.hidden, self.logits
        return route(mask, pooled, [hidden.weight, hidden.bias, logits.weight, logits.bias], stage)

"""The soft router of the completion and suppression stages."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fapr_fast.ops.backends import runs_triton
from fapr_fast.ops.checks import autocast_dtype
from fapr_fast.ops.moments import moments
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

    def forward(self, pooled: Tensor, means: Tensor) -> Tensor:
        area, square, uncertainty = means.unbind(1)
        # Ours: the mean probability, weighted by itself. It is smooth, and 0 on an empty mask.
        confidence = square / (area + 1e-6)
        summary = torch.stack([confidence, area, uncertainty], 1).to(pooled.dtype)
        return self.logits(F.gelu(self.hidden(torch.cat([pooled, summary], 1))))

    def route(self, pooled: Tensor, mask: Tensor, stage: int) -> tuple[Tensor, Tensor, Tensor]:
        """The mask's area, and the logit and sample gate of a stage (0 or 1); each is (N,)."""
        if runs_triton(mask) and not torch.is_grad_enabled():
            layers = [self.hidden.weight, self.hidden.bias, self.logits.weight, self.logits.bias]
            return route(mask, pooled, layers, stage, autocast_dtype(pooled) or pooled.dtype)
        summary = moments(mask)
        logit = self(pooled, summary)[:, stage]
        return summary[:, 0], logit, logit.sigmoid()

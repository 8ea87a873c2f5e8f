"""SegRefiner (Wang et al., arXiv 2312.12425): discrete diffusion from the coarse mask to the fine one."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fapr_fast.baselines.widths import resolve_width
from fapr_fast.extras import require
from fapr_fast.ops.checks import check_count
from fapr_fast.repair.method import Example, Method
from fapr_fast.repair.result import Refined

if TYPE_CHECKING:
    from fapr_fast.bases import Base, BaseOutput

WIDTHS = {"paper": 128, "compact": 16}
MULTIPLIERS = (1, 1, 2, 2, 4, 4)
STRIDE = 2 ** (len(MULTIPLIERS) - 1)
FIRST_FINE_SHARE = 0.8
TEXTURE_WEIGHT = 5.0
DRAWS_SIDE = 64
MAX_STEPS = 1000


class SegRefiner(Method):
    """A diffusion U-Net sees the image, the current mask and the step, and predicts the fine mask."""

    name = "segrefiner"
    reads_features = False
    draws: Tensor

    def __init__(self, base: "Base", preset: str = "paper", width: int | None = None, steps: int = 6) -> None:
        super().__init__(base)
        check_count("steps", steps, 2)
        if steps > MAX_STEPS:
            raise ValueError(f"steps must be at most {MAX_STEPS}, got {steps}")
        self.width, self.steps = resolve_width(width, preset, WIDTHS), steps
        self.unet = require("diffusers").UNet2DModel(
            in_channels=4,
            out_channels=1,
            block_out_channels=tuple(self.width * multiplier for multiplier in MULTIPLIERS),
            down_block_types=("DownBlock2D",) * 4 + ("AttnDownBlock2D",) * 2,
            up_block_types=("AttnUpBlock2D",) * 2 + ("UpBlock2D",) * 4,
            attention_head_dim=self.width,
            norm_num_groups=math.gcd(32, self.width // 4),
        )
        # Stored with the weights, so that a scan gets the same mask on every call and in every batch.
        self.register_buffer("draws", torch.rand(DRAWS_SIDE, DRAWS_SIDE))

    def settings(self) -> dict[str, Any]:
        return {"width": self.width, "steps": self.steps}

    def recipe(self) -> Mapping[str, Any]:
        return {"learning_rate": 4e-4, "weight_decay": 0.0}

    def fine_share(self, step: Any) -> Any:
        """The share of pixels that hold the true mask's value at a step. It is 0 at the last."""
        return FIRST_FINE_SHARE * (1 - step / (self.steps - 1))

    def denoise(self, images: Tensor, mask: Tensor, step: Tensor | int) -> Tensor:
        """The logits of the fine mask."""
        height, width = mask.shape[2:]
        x = torch.cat([2 * images.expand(-1, 3, -1, -1) - 1, mask.to(images.dtype)], 1)
        padded = F.pad(x, (0, -width % STRIDE, 0, -height % STRIDE), mode="replicate")
        return self.unet(padded, step, return_dict=False)[0][..., :height, :width]

    def refine(self, images: Tensor, output: "BaseOutput") -> Refined:
        mask = coarse = (output.probability >= 0.5).to(images.dtype)
        rows, columns = (torch.arange(side, device=mask.device) % DRAWS_SIDE for side in mask.shape[2:])
        # One draw a pixel, against a chance that only grows: a pixel that has moved stays fine.
        draws, moved = self.draws[rows][:, columns], torch.zeros_like(coarse)
        for step in range(self.steps - 1, 0, -1):
            fine = self.denoise(images, mask, step).sigmoid()
            confidence, share = 2 * (fine - 0.5).abs(), self.fine_share(step)
            moved = moved + (1 - moved) * confidence * (self.fine_share(step - 1) - share) / (1 - confidence * share)
            mask = torch.where(draws < moved, (fine >= 0.5).to(coarse.dtype), coarse)
        return Refined((output.probability, self.denoise(images, mask, 0).sigmoid().to(output.probability.dtype)))

    def loss(self, example: Example) -> Mapping[str, Tensor]:
        truth, coarse = example.truth, example.output.probability >= 0.5
        step = torch.randint(self.steps, truth.shape[:1], device=truth.device)
        mask = torch.where(torch.rand_like(truth) < self.fine_share(step).view(-1, 1, 1, 1), truth, coarse)
        logits = self.denoise(example.images, mask, step).float()
        return {
            "mask": F.binary_cross_entropy_with_logits(logits, truth),
            "texture": TEXTURE_WEIGHT * F.l1_loss(_slope(logits.sigmoid()), _slope(truth)),
        }


def _slope(mask: Tensor) -> Tensor:
    down, across = torch.gradient(mask, dim=(2, 3))
    return (down**2 + across**2 + 1e-6).sqrt()

"""CausalBridgeNet (Yang et al., AAAI 2026). No code or dimensions are published, so every size here is ours."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fapr_fast.baselines.widths import resolve_width
from fapr_fast.ops.checks import check_count
from fapr_fast.repair.losses import bce_dice
from fapr_fast.repair.method import Example, Method
from fapr_fast.repair.result import Refined

if TYPE_CHECKING:
    from fapr_fast.bases import Base, BaseOutput

WIDTHS = {"paper": 408, "compact": 32}
EXPERTS = 4
FEATURE_CHANNELS = 16
PROMPT_SHAPE = (8, 16, 16)
# Both error maps start near 0. One above 0.5 overturns a logit of half the strength, which is the default limit.
ERROR_LOGIT, STRENGTH = -4.0, 8.0


class CausalBridgeNet(Method):
    """Four parallel experts predict an FP and an FN map, which correct the base's logits in one step.

    The experts work at 1/`stride` of the working size: for 256x256, stride 2 is 128x128. The base's logits are
    clamped to `logit_limit`, or the correction could never outweigh a saved mask or a confident base.
    """

    name = "causalbridgenet"

    def __init__(
        self,
        base: "Base",
        preset: str = "paper",
        width: int | None = None,
        depth: int = 3,
        stride: int = 2,
        logit_limit: float | None = STRENGTH / 2,
    ) -> None:
        super().__init__(base)
        check_count("depth", depth, 1)
        check_count("stride", stride, 1)
        if logit_limit is not None and not logit_limit > 0:
            raise ValueError(f"logit_limit must be above 0, or None, got {logit_limit}")
        self.logit_limit = logit_limit
        self.width, self.depth, self.stride = resolve_width(width, preset, WIDTHS), depth, stride
        channels = FEATURE_CHANNELS + 1 + PROMPT_SHAPE[0]
        self.laterals = nn.ModuleList(nn.Conv2d(count, FEATURE_CHANNELS, 1) for count in base.channels)
        self.prompt = nn.Parameter(0.02 * torch.randn(1, *PROMPT_SHAPE))
        self.router = nn.Sequential(nn.Linear(channels, 64), nn.GELU(), nn.Linear(64, EXPERTS), nn.Softmax(1))
        self.experts = nn.ModuleList(_expert(channels, self.width, depth) for _ in range(EXPERTS))
        self.alpha = nn.Parameter(torch.tensor(STRENGTH))
        self.beta = nn.Parameter(torch.tensor(STRENGTH))

    def settings(self) -> dict[str, Any]:
        return {"width": self.width, "depth": self.depth, "stride": self.stride, "logit_limit": self.logit_limit}

    def refine(self, images: Tensor, output: "BaseOutput") -> Refined:
        return Refined((output.probability, self.correct(output.logits, self.error_logits(output)).sigmoid()))

    def loss(self, example: Example) -> Mapping[str, Tensor]:
        output, truth = example.output, example.truth
        errors = self.error_logits(output).float()
        predicted = (output.probability >= 0.5).float()
        true_errors = torch.cat([predicted * (1 - truth), (1 - predicted) * truth], 1)
        return {
            "mask": bce_dice(self.correct(output.logits, errors), truth),
            "errors": F.binary_cross_entropy_with_logits(errors, true_errors),
        }

    def error_logits(self, output: "BaseOutput") -> Tensor:
        """(N, 2, H, W): the FP map, then the FN map."""
        full = output.logits.shape[2:]
        size = [(side + self.stride - 1) // self.stride for side in full]
        # A base exposes its pyramid and its mask, so those stand in for the decoder's feature.
        levels = zip(self.laterals, output.features, strict=True)
        feature = torch.stack([_resample(lateral(level), size) for lateral, level in levels]).sum(0)
        prompt = _resample(self.prompt, size).expand(feature.shape[0], -1, -1, -1)
        x = torch.cat([feature, _resample(output.probability, size), prompt], 1)
        weights = self.router(x.mean((2, 3)))
        maps = torch.stack([expert(x) for expert in self.experts], 1)
        return _resample((weights[..., None, None, None] * maps).sum(1), full)

    def correct(self, logits: Tensor, errors: Tensor) -> Tensor:
        false_positive, false_negative = errors.sigmoid().chunk(2, 1)
        if self.logit_limit is not None:
            logits = logits.clamp(-self.logit_limit, self.logit_limit)
        return logits + self.beta * false_negative - self.alpha * false_positive


def _expert(channels: int, width: int, depth: int) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs in [channels] + [width] * (depth - 1):
        layers.extend([nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.GroupNorm(8, width), nn.GELU()])
    errors = nn.Conv2d(width, 2, 1)
    nn.init.constant_(errors.bias, ERROR_LOGIT)  # type: ignore[arg-type]
    return layers.append(errors)


def _resample(maps: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(maps, tuple(size), mode="bilinear", align_corners=False)

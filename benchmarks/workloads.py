"""The inputs of the benchmarks, and `Repair` as someone would write it in plain PyTorch."""

import copy
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fapr_fast import Repair

PYRAMIDS = {"ukan": (16, 32, 128, 160, 256), "resnet": (64, 64, 128, 256, 512)}


def lesion_maps(batch: int, size: tuple[int, int], seed: int = 0) -> Tensor:
    """(batch, 1, *size) probabilities: one soft-edged, noisy ellipse each."""
    generator = torch.Generator().manual_seed(seed)
    centre_y, centre_x, radius_y, radius_x = torch.rand(4, batch, 1, 1, 1, generator=generator)
    y, x = torch.linspace(0, 1, size[0])[:, None], torch.linspace(0, 1, size[1])
    distance = torch.hypot(
        (y - 0.3 - 0.4 * centre_y) / (0.1 + 0.2 * radius_y), (x - 0.3 - 0.4 * centre_x) / (0.1 + 0.2 * radius_x)
    )
    return (4 * (1 - distance) + 0.3 * torch.randn(distance.shape, generator=generator)).sigmoid()


def repair_inputs(
    channels: Sequence[int], batch: int, size: tuple[int, int], device: str = "cpu", seed: int = 0
) -> tuple[Tensor, list[Tensor]]:
    """A probability map and its feature pyramid, finest first."""
    generator = torch.Generator().manual_seed(seed)
    features, (height, width) = [], size
    for count in channels:
        height, width = (height + 1) // 2, (width + 1) // 2
        features.append(torch.randn(batch, count, height, width, generator=generator).to(device))
    return lesion_maps(batch, size, seed).to(device), features


def open_repair(channels: Sequence[int], preset: object = "paper", seed: int = 0) -> Repair:
    """A `Repair` with half-open gates and uneven norms, so that every weight shows in its result."""
    torch.manual_seed(seed)
    repair = Repair(channels, preset)
    with torch.no_grad():
        for name, parameter in repair.named_parameters():
            if name.endswith("gate_head.logit.bias"):
                parameter.zero_()
            elif ".norm" in name:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return repair


class PlainRepair(nn.Module):
    """The equations on stock layers, with a copy of `repair`'s weights and no input checks.

    Stage 1 runs for every sample with `missed`, and is skipped without. Returns the masks after the stages
    that ran, last first, then their gates in the same order.
    """

    def __init__(self, repair: Repair, missed: bool = False) -> None:
        super().__init__()
        self.recover = copy.deepcopy(repair.recover) if missed else None
        self.complete, self.suppress, self.router = copy.deepcopy((repair.complete, repair.suppress, repair.router))

    def forward(self, mask: Tensor, *features: Tensor) -> tuple[Tensor, ...]:
        stages = []
        if self.recover is not None:
            stages.append(self.stage(self.recover, mask, features, 1.0))
            mask = stages[-1][0]
        pooled = torch.cat([features[-1].mean((2, 3)), features[-1].amax((2, 3))], 1)
        for index, specialist in enumerate((self.complete, self.suppress)):
            area = mask.mean((2, 3))
            confidence = (mask * mask).mean((2, 3)) / (area + 1e-6)
            summary = torch.cat([pooled, confidence, area, (1 - 2 * (mask - 0.5).abs()).mean((2, 3))], 1)
            route = self.router.logits(F.gelu(self.router.hidden(summary)))[:, index].sigmoid()
            stages.append(self.stage(specialist, mask, features, route.view(-1, 1, 1, 1)))
            mask = stages[-1][0]
        return (*(mask for mask, _ in stages[::-1]), *(gate for _, gate in stages[::-1]))

    def stage(
        self, specialist: nn.Module, mask: Tensor, features: Sequence[Tensor], route: Tensor | float
    ) -> tuple[Tensor, Tensor]:
        radius = specialist.band_radius
        band = F.max_pool2d(mask, 2 * radius + 1, 1, radius) + F.max_pool2d(-mask, 2 * radius + 1, 1, radius)
        area = mask.mean((2, 3), keepdim=True).expand_as(mask)
        decoded = plain_decode(specialist.decoder, features, mask.shape[2:])
        candidate = (decoded + head(specialist.context_head, mask, band, 1 - 2 * (mask - 0.5).abs(), area)).sigmoid()
        region = mask * (1 - candidate) if specialist.removes else (1 - mask) * candidate
        gate = route * head(specialist.gate_head, mask, candidate, candidate - mask, region).sigmoid()
        return (1 - gate) * mask + gate * candidate, gate


def plain_decode(decoder: nn.Module, features: Sequence[Tensor], size: Sequence[int]) -> Tensor:
    x = features[-1]
    for level, skip in zip(decoder.levels, [*features[-2::-1], None], strict=True):
        height, width = size if skip is None else skip.shape[2:]
        x = F.interpolate(x, scale_factor=2.0, mode="bilinear", align_corners=False)
        if x.shape[2:] != (height, width):
            x = x[..., :height, :width]
        x = F.gelu(level.norm1(level.conv1(x if skip is None else torch.cat([x, skip], 1))))
        x = F.gelu(level.norm2(level.conv2(x)))
    return decoder.logit(x)


def head(layers: nn.Module, *maps: Tensor) -> Tensor:
    return layers.logit(F.gelu(layers.conv(torch.cat(maps, 1))))

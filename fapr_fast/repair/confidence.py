"""An estimate of a mask's Dice, from the map alone."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fapr_fast.metrics import MASK_THRESHOLD

PIXELS = (1, 2, 3)
GRID = 64  # the evidence is measured on this many points a side
# The logit of the Dice is a weighted sum of the evidence. Each weight has its value before calibration, from breast
# scans (docs/accuracy.md), and the standard deviation by which other data is expected to move it.
WEIGHTS = {
    "drawn": (-0.4, 1.0),
    "empty": (-2.0, 3.0),
    "stability": (1.48, 0.3),
    "bulk": (0.24, 0.1),
    "displacement": (-1.2, 0.7),
}
DEPTH_SHARE = 0.4  # what a step down counts for, beside a step to one side
SIZE_SHARE = 0.67  # what a mask's size counts for, beside its roundness
FRINGE = 0.12  # stability compares the masks at this probability and at 1 minus it
BINARY_STABILITY = 0.7  # a map of 0 and 1 is the same at every threshold, which says nothing


def soft_dice(probability: Tensor) -> Tensor:
    """(N,): the Dice that the mask would have if the probabilities were true. It is 0 for an empty mask."""
    probability = probability.detach().float()
    mask = mask_of(probability)
    total = probability.sum(PIXELS) + mask.sum(PIXELS)
    return 2 * mask.mul_(probability).sum(PIXELS) / total.clamp(min=1)


def mask_of(probability: Tensor) -> Tensor:
    """`probability >= 0.5` as 0 and 1 in FP32, several times faster than through bool. The nudge settles the tie."""
    return (probability.float() + 2**-24).round_()


def is_drawn(probability: Tensor) -> Tensor:
    """(N,) bool: the mask is not empty."""
    return probability.amax(PIXELS) >= MASK_THRESHOLD


def monomials() -> Tensor:
    """(6, GRID^2): 1, x, y, xx, yy and xy at each point of the grid, with the origin in its middle."""
    y, x = torch.cartesian_prod(*[(torch.arange(GRID) + 0.5) / GRID - 0.5] * 2).unbind(1)
    spread = 1 / (12 * GRID**2)  # of a point's own cell
    return torch.stack([torch.ones_like(x), x, y, x * x + spread, y * y + spread, x * y])


def evidence(probability: Tensor, basis: Tensor, witness: Tensor | None = None) -> Tensor:
    """(N, 5), in the order of `WEIGHTS`. `basis` is `monomials()`, and `witness` is as in `Refined`.

    A wrong mask tends to change much with the threshold. It tends to be small, or to take in a second structure and so
    fill less of the ellipse that has its moments. And it tends to lie to one side or deep among shadows, since whoever
    scans keeps the lesion in the middle.
    """
    probability = probability.detach()
    drawn = is_drawn(probability).float()
    grid = F.interpolate(probability, (GRID, GRID), mode="nearest").flatten(2)
    sums = (mask_of(grid) * basis).sum(2)  # not a matrix product, which autocast would round
    points = sums[:, 0].clamp(min=1)
    _, x, y, xx, yy, xy = (sums / points[:, None]).unbind(1)
    spread = (xx - x * x) * (yy - y * y) - (xy - x * y).square()
    filled = points * spread.clamp(min=1e-12).rsqrt() / (4 * math.pi * GRID**2)
    stability = _stability(grid) if witness is None else (_stability(grid) + _stability(witness.flatten(2))) / 2
    bulk = SIZE_SHARE * (points / GRID**2).log() - (1.05 - filled.clamp(max=1)).log()
    return torch.stack([drawn, 1 - drawn, stability, bulk * drawn, x.abs().add(y, alpha=DEPTH_SHARE)], 1)


def _stability(points: Tensor) -> Tensor:
    share = (points > 1 - FRINGE).sum((1, 2)) / (points > FRINGE).sum((1, 2)).clamp(min=1)
    # Shares crowd towards 1, where the logarithm spreads them out.
    return -(1.01 - share.masked_fill(share >= 1, BINARY_STABILITY)).log()

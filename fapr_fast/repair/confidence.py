"""An estimate of a mask's Dice, from the map alone."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

PIXELS = (1, 2, 3)
GRID = 64  # a mask's shape is measured on this many points a side
# The logit of the Dice is a weighted sum of the evidence. Each weight has its value before calibration, from breast
# scans (docs/accuracy.md), and the standard deviation by which other data is expected to move it.
WEIGHTS = {
    "drawn": (-1.65, 1.0),
    "empty": (-2.0, 3.0),
    "sureness": (0.98, 0.2),
    "roundness": (0.29, 0.1),
    "displacement": (-3.6, 0.7),
}
DEPTH_SHARE = 0.4  # what a step down counts for, beside a step to one side
BINARY_SURENESS = 0.9  # a map of 0 and 1 has a soft Dice of 1, which says nothing


def soft_dice(probability: Tensor) -> Tensor:
    """(N,): the Dice that the mask would have if the probabilities were true. It is 0 for an empty mask."""
    probability = probability.detach().float()
    mask = mask_of(probability)
    total = probability.sum(PIXELS) + mask.sum(PIXELS)
    return 2 * mask.mul_(probability).sum(PIXELS) / total.clamp(min=1)


def mask_of(probability: Tensor) -> Tensor:
    """`probability >= 0.5` as 0 and 1 in FP32, several times faster than through bool. The nudge settles the tie."""
    return (probability.float() + 2**-24).round_()


def monomials() -> Tensor:
    """(6, GRID^2): 1, x, y, xx, yy and xy at each point of the grid, with the origin in its middle."""
    y, x = torch.cartesian_prod(*[(torch.arange(GRID) + 0.5) / GRID - 0.5] * 2).unbind(1)
    spread = 1 / (12 * GRID**2)  # of a point's own cell
    return torch.stack([torch.ones_like(x), x, y, x * x + spread, y * y + spread, x * y])


def evidence(probability: Tensor, sureness: Tensor, basis: Tensor) -> Tensor:
    """(N, 5), in the order of `WEIGHTS`. `basis` is `monomials()`.

    A wrong mask tends to take in a second structure, so it fills less of the ellipse that has its moments. And it
    tends to lie to one side or deep among shadows, since whoever scans keeps the lesion in the middle.
    """
    grid = mask_of(F.interpolate(probability.detach(), (GRID, GRID), mode="nearest"))
    sums = (grid.flatten(2) * basis).sum(2)  # not a matrix product, which autocast would round
    points = sums[:, :1].clamp(min=1)
    _, x, y, xx, yy, xy = (sums / points).unbind(1)
    spread = (xx - x * x) * (yy - y * y) - (xy - x * y).square()
    filled = points[:, 0] * spread.clamp(min=1e-12).rsqrt() / (4 * math.pi * GRID**2)
    drawn, sureness = sureness.sign(), sureness.masked_fill(sureness >= 1, BINARY_SURENESS)
    # Both shares crowd towards 1, where the logarithm spreads them out.
    sure, round_ = -(1.01 - sureness).log(), -(1.05 - filled.clamp(max=1)).log()
    return torch.stack([drawn, 1 - drawn, sure, round_ * drawn, x.abs().add(y, alpha=DEPTH_SHARE)], 1)

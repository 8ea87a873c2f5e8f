"""Random flips, affine moves and gamma changes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fapr_fast.training.dataset import Batch, as_saved

MAX_TURN = math.radians(15)
MAX_LOG_ZOOM = 0.25
MAX_SHIFT = 0.2  # of half the side
MAX_LOG_GAMMA = 0.35


def augmented(batch: Batch) -> Batch:
    """Scans are mirrored left to right only, because depth runs down an ultrasound image."""
    count, _, height, width = batch.images.shape
    side, turn, zoom, right, down, gamma = (2 * torch.rand(6, count) - 1).to(batch.images.device)
    scale, mirror = (MAX_LOG_ZOOM * zoom).exp(), torch.where(side < 0, -1, 1)
    cos, sin = scale * (MAX_TURN * turn).cos(), scale * (MAX_TURN * turn).sin()
    rows = [
        mirror * cos,
        -sin * height / width,
        MAX_SHIFT * right,
        mirror * sin * width / height,
        cos,
        MAX_SHIFT * down,
    ]
    grid = F.affine_grid(torch.stack(rows, 1).view(count, 2, 3), [count, 1, height, width], align_corners=False)

    def moved(maps: Tensor) -> Tensor:
        return F.grid_sample(maps, grid, align_corners=False).clamp(0, 1)

    images = moved(batch.images) ** (MAX_LOG_GAMMA * gamma).exp().view(-1, 1, 1, 1)
    prediction = None if batch.prediction is None else as_saved(moved(batch.prediction), batch.binary_sizes)
    return Batch(batch.indices, images, moved(batch.truth).round(), prediction, binary_sizes=batch.binary_sizes)

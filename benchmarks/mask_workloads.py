"""Ground truth for the benchmarks of the mask ops."""

import torch
import torch.nn.functional as F

from fapr_fast.data.phantoms import phantom


def lesion_truth(count, size):
    """(count, 1, *size) float masks of phantom lesions."""
    lesions = torch.stack([phantom(seed, 128)[1] for seed in range(count)]).float()
    return F.interpolate(lesions, size, mode="bilinear").round()

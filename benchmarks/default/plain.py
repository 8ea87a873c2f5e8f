"""The default repair as a user of another runtime would write it: two plain networks, and the routing between them.

They compute the mask and its probability alone, with no checks, confidence or flags.
"""

import copy

import numpy as np
from torch import nn

from fapr_fast.bases import BaseOutput
from fapr_fast.repair.confidence import soft_dice


class First(nn.Module):
    """Images to the base's probability and logits, and whether to read each scan."""

    def __init__(self, model):
        super().__init__()
        self.base, self.read_below = copy.deepcopy(model.base), model.consensus.read_below.item()

    def forward(self, images):
        probability, logits, _ = self.base.mask_only(images)
        return probability, logits, soft_dice(probability) < self.read_below


class Second(nn.Module):
    """Images, and the base's logits or saved probabilities, to the vote's probability."""

    def __init__(self, model):
        super().__init__()
        self.consensus = copy.deepcopy(model.consensus)
        self.saved = model.base if model.base.needs_prediction else None

    def forward(self, images, given):
        output = BaseOutput(given, given, ()) if self.saved is None else self.saved.mask_only(images, given)
        return (self.consensus.candidate(self.consensus.opinions(images, output), self.consensus.share)[0],)


def image_to_mask(first, second, images, prediction, read_all):
    """`first` and `second` take and give NumPy arrays. Saved predictions have no `first`."""
    if first is None:
        return second(images, prediction)[0] >= 0.5
    probability, logits, routed = first(images)
    if read_all or routed.all():
        return second(images, logits)[0] >= 0.5
    masks, rows = probability >= 0.5, np.flatnonzero(routed)
    if len(rows):
        masks[rows] = second(images[rows], logits[rows])[0] >= 0.5
    return masks

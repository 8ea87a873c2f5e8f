"""The default repair as a user of another runtime would write it: two plain networks, and the routing between them.

They compute the mask and its probability alone, with no checks, confidence or flags.
"""

import copy

import numpy as np
from torch import nn

from fapr_fast.bases import BaseOutput


class First(nn.Module):
    """Images to the base's probability and logits."""

    def __init__(self, model):
        super().__init__()
        self.base = copy.deepcopy(model.base)

    def forward(self, images):
        return self.base.mask_only(images)[:2]


class Second(nn.Module):
    """Images, and the base's logits or saved probabilities, to the vote's probability."""

    def __init__(self, model):
        super().__init__()
        self.consensus = copy.deepcopy(model.consensus)
        self.saved = model.base if model.base.needs_prediction else None

    def forward(self, images, given):
        output = BaseOutput(given, given, ()) if self.saved is None else self.saved.mask_only(images, given)
        return (self.consensus.candidate(self.consensus.opinions(images, output), self.consensus.share)[0],)


def image_to_mask(first, second, read_below, images, prediction, read_all):
    """`first` and `second` take and give NumPy arrays. Saved predictions have no `first`."""
    if first is None:
        return second(images, prediction)[0] >= 0.5
    probability, logits = first(images)
    if read_all:
        return second(images, logits)[0] >= 0.5
    masks = probability >= 0.5
    # Outside the networks, since in int8 a soft Dice is too coarse to route by.
    sureness = [
        2 * own[mask].sum() / max(own.sum() + np.count_nonzero(mask), 1)
        for own, mask in zip(probability, masks, strict=True)
    ]
    if len(rows := np.flatnonzero(np.less(sureness, read_below))):
        masks[rows] = second(images[rows], logits[rows])[0] >= 0.5
    return masks

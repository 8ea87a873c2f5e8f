"""Loss terms that several methods share. Maps are (N, 1, H, W), and `truth` is 0 or 1."""

import torch.nn.functional as F
from torch import Tensor


def tversky(probability: Tensor, truth: Tensor, recall: float = 0.5) -> Tensor:
    """One minus the mean Tversky index. Missed pixels weigh `recall` and false ones the rest; 0.5 gives Dice."""
    pixels = (1, 2, 3)
    overlap = (probability * truth).sum(pixels)
    total = (1 - recall) * probability.sum(pixels) + recall * truth.sum(pixels)
    return 1 - ((overlap + 1) / (total + 1)).mean()


def bce_dice(logit: Tensor, truth: Tensor, bce_weight: float = 1.0) -> Tensor:
    logit = logit.float()
    return bce_weight * F.binary_cross_entropy_with_logits(logit, truth) + tversky(logit.sigmoid(), truth)


def balanced_bce(logit: Tensor, label: Tensor) -> Tensor:
    """BCE on (N,) logits in which each class that is present weighs the same."""
    positives = label.sum()
    members = positives.where(label, len(label) - positives)
    weight = members.reciprocal()
    return F.binary_cross_entropy_with_logits(logit.float(), label.float(), weight / weight.sum(), reduction="sum")

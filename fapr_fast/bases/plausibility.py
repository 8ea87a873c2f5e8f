"""Whether a base is read as its makers meant. A repair of a misread one would claim a gain that is not there."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import scipy
import torch
from torch import Tensor

from fapr_fast import metrics
from fapr_fast.bases.attached import AttachedBase
from fapr_fast.bases.base import Base
from fapr_fast.bases.preprocessing import PREPROCESSING, Preprocess, preprocess_name

# Every preprocessing meets the first scans, and only one that leads there meets the rest.
FIRST_SCANS, MOST_SCANS = 8, 64
# To be clearly better, a preprocessing must gain this much Dice, beyond chance, and make the model work.
LEAST_GAIN, CONFIDENCE, LEAST_DICE = 0.03, 0.99, 0.5

Scan = tuple[Tensor, Tensor]  # an image and its truth, each a batch of one at the working size


@torch.no_grad()
def require_plausible(base: Base, lesions: Sequence[int], read: Callable[[int], Scan]) -> None:
    """Try a model on some of the scans with a lesion, which `read` gives by their numbers."""
    if not isinstance(base, AttachedBase) or not lesions:
        return
    order = torch.randperm(len(lesions), generator=torch.Generator().manual_seed(0))[:MOST_SCANS]
    scans = [read(lesions[place]) for place in order.tolist()]
    first, rest = scans[:FIRST_SCANS], scans[FIRST_SCANS:]
    if base.wiring.head.kind == "logits" and _gives_probabilities(base, first):
        raise ValueError(
            "the model gives probabilities, but they are read as logits, so every pixel would be lesion: "
            'say output="probability" (--base-output probability)'
        )
    own, leaders = _dice(base, base.preprocess, first), {}
    for name, other in PREPROCESSING.items():
        with suppress(RuntimeError, ValueError):  # it gives a number of channels that the model does not take
            if other is not base.preprocess and (dice := _dice(base, other, first)).mean() > own.mean():
                leaders[name] = torch.cat([dice, _dice(base, other, rest)])
    if not leaders:
        return
    own = torch.cat([own, _dice(base, base.preprocess, rest)])
    if better := {name: dice.mean().item() for name, dice in leaders.items() if _clearly_better(dice, own)}:
        best = max(better, key=better.__getitem__)
        raise ValueError(
            f"on {len(scans)} scans the base scores Dice {100 * own.mean():.1f} with the preprocessing "
            f"{preprocess_name(base.preprocess)}, but {100 * better[best]:.1f} with {best}, and a repair would claim "
            f'that difference as its own: use preprocess="{best}" (--preprocess {best})'
        )


def _gives_probabilities(base: AttachedBase, scans: Sequence[Scan]) -> bool:
    """Logits may happen to lie within 0 to 1. They do not end in a sigmoid, or stop at exactly 0 as a clamp does.

    Nor do they make good masks when cut at a half, as a shifted tanh does.
    """
    scores = [(base.mask_only(images).logits, truth.bool()) for images, truth in scans]
    low, high = torch.cat([maps.flatten() for maps, _ in scores]).aminmax()
    if not 0 <= low < high:
        return False
    as_logits, as_probability = (
        torch.cat([metrics.dice(maps >= cut, truth) for maps, truth in scores]) for cut in (0, metrics.MASK_THRESHOLD)
    )
    return _clearly_better(as_probability, as_logits) or bool(high <= 1 and (low == 0 or base.ends_in_probability()))


def _dice(base: AttachedBase, preprocess: Preprocess, scans: Sequence[Scan]) -> Tensor:
    masks = ((base.outputs(images, False, preprocess).probability, truth) for images, truth in scans)
    return torch.tensor([metrics.dice(mask >= metrics.MASK_THRESHOLD, truth.bool()).item() for mask, truth in masks])


def _clearly_better(dice: Tensor, own: Tensor) -> bool:
    gains = (dice - own).numpy()
    doubt = scipy.stats.t.ppf(CONFIDENCE, len(gains) - 1) * scipy.stats.sem(gains) if len(gains) > 1 else 0
    return bool(dice.mean() >= LEAST_DICE and gains.mean() >= max(LEAST_GAIN, doubt))

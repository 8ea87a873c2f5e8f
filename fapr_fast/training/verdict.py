"""What `fit` found on the validation cases, and its verdict."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fapr_fast import metrics
from fapr_fast.training.dataset import Dataset
from fapr_fast.training.history import History, kept_epoch
from fapr_fast.training.trial import Trial

# The most Dice that lesions may lose, however many normal scans the repair clears.
LESION_ALLOWANCE = 0.01
# The harm that the verdict allows for although validation shows none: enough to keep useless repairs to one in ten.
UNSEEN_HARM = 0.4
MEMORISED_GAP = 0.05


@dataclass(frozen=True)
class Report:
    """Dice runs from 0 to 1. `accepted` says that the gain is above zero with the recipe's `confidence`."""

    accepted: bool
    base_dice: float
    dice: float
    gain_low: float | None  # None where validation is one group, which has no interval
    gain_high: float | None
    cases: int
    miss_rate: float
    rollback_rate: float
    best_epoch: int | None  # the one that was kept
    history: History
    # Where validation has both lesions and normal scans:
    lesion_gain: float | None = None
    normal_scans: int = 0
    normal_drawn_before: int = 0
    normal_drawn_after: int = 0
    undecided: str = ""  # why these cases can give no verdict
    routed_rate: float = 1.0
    cleared_lesions: int = 0
    faithful: bool = False  # low precision gave the masks of FP32, so the run uses it
    agreement: float | None = None  # the mean Dice between the two

    @property
    def shortcuts(self) -> str:
        """Whole lines on how an accepted run saves time."""
        lines = []
        if self.agreement is not None:
            outcome = "is faithful, so a CPU uses it" if self.faithful else "is not faithful, so the run stays in FP32"
            lines.append(f"Low precision {outcome}: its masks agree with FP32's at Dice {100 * self.agreement:.2f}.\n")
        if self.routed_rate < 1:
            lines.append(f"The repair runs on the least sure scans: {self.routed_rate:.0%} of validation.\n")
        return "".join(lines) if self.accepted else ""

    @property
    def verdict(self) -> str:
        interval = "one group gives no interval"
        if self.gain_low is not None and self.gain_high is not None:
            interval = f"95% interval {100 * self.gain_low:+.2f} to {100 * self.gain_high:+.2f}"
        figures = (
            f"Dice {100 * self.base_dice:.2f} -> {100 * self.dice:.2f} on {self.cases} validation cases "
            f"({100 * (self.dice - self.base_dice):+.2f}, {interval})"
        )
        if self.lesion_gain is not None:
            figures += (
                f"; lesions alone {100 * self.lesion_gain:+.2f}; drawn on {self.normal_drawn_before} -> "
                f"{self.normal_drawn_after} of {self.normal_scans} normal scans"
            )
        if self.cleared_lesions:
            figures += f"; lesions erased: {self.cleared_lesions}"
        if self.undecided:
            return (
                f"Verdict: the repair does not beat the base on this evidence, because {self.undecided}. {figures}. "
                "The run returns the base's masks."
            )
        if self.accepted and self.gain_low is not None and self.gain_low > 0:
            return f"Verdict: the repair beats the base. {figures}."
        if self.accepted:
            return (
                f"Verdict: the repair probably beats the base, but these cases are too few to be sure. {figures}. "
                "The run returns the repaired masks."
            )
        return f"Verdict: the repair does not beat the base. {figures}. The run returns the base's masks."


def judge(trial: Trial, dataset: Dataset, base_dice: Tensor, history: History) -> Report:
    before, after, count = base_dice[dataset.val].double(), trial.dice.double(), len(dataset.val)
    groups = [dataset.cases[index].group for index in dataset.val]
    recipe = dataset.session.recipe
    changes, undecided = (after - before).numpy(), why_undecided(dataset)
    gain = metrics.paired_interval(changes, groups)
    gains = not undecided and shows_gain(changes, groups, recipe.confidence)
    lesion = torch.tensor(dataset.has_lesion)[dataset.val]
    lesion_gain = (after - before)[lesion].mean().item() if lesion.any() and not lesion.all() else None
    return Report(
        accepted=gains and (lesion_gain or 0) >= -LESION_ALLOWANCE,
        base_dice=before.mean().item(),
        dice=after.mean().item(),
        gain_low=max(gain.low, -1) if math.isfinite(gain.low) else None,
        gain_high=min(gain.high, 1) if math.isfinite(gain.high) else None,
        cases=count,
        miss_rate=int(trial.missed.sum()) / count,
        rollback_rate=int(trial.rolled_back.sum()) / count,
        routed_rate=int(trial.routed.sum()) / count,
        cleared_lesions=int(trial.cleared[lesion].sum()),
        best_epoch=int(kept_epoch(history, recipe.keep_best)["epoch"]) if history else None,
        history=history,
        lesion_gain=lesion_gain,
        normal_scans=int((~lesion).sum()),
        normal_drawn_before=int((before[~lesion] < 1).sum()),
        normal_drawn_after=int((after[~lesion] < 1).sum()),
        undecided=undecided,
    )


def shows_gain(changes: ArrayLike, groups: Iterable[Hashable] | None, confidence: float) -> bool:
    """Whether the mean change in Dice is above zero, with this one-sided confidence."""
    return metrics.paired_interval(changes, groups, level=2 * confidence - 1, unseen=UNSEEN_HARM).low > 0


def why_undecided(dataset: Dataset) -> str:
    """Empty if the validation cases are enough for a verdict."""
    groups = len({dataset.cases[index].group for index in dataset.val})
    if groups < metrics.MIN_GROUPS:
        return f"a verdict needs {metrics.MIN_GROUPS} groups of validation cases, and these cases form {groups}"
    return "" if any(dataset.has_lesion[index] for index in dataset.val) else "no validation case has a lesion"


def describe_base(dataset: Dataset, dice: Tensor, if_memorised: str = "") -> str:
    """The base's Dice on each split. Normal scans score 0 or 1, so they are counted apart."""
    parts, scores = [], []
    for name, indices in (("train", dataset.train), ("validation", dataset.val)):
        lesions = [index for index in indices if dataset.has_lesion[index]]
        normal = [index for index in indices if not dataset.has_lesion[index]]
        parts.append(f"{name} {100 * dice[lesions].mean():.1f} ({len(lesions)} lesions)" if lesions else name)
        scores.append(dice[lesions])
        if normal:
            parts[-1] += f", draws on {int((dice[normal] < 1).sum())} of {len(normal)} normal scans"
    reason = why_undecided(dataset)
    outlook = f"\nThis run will return the base's masks, because {reason}." if reason else ""
    if if_memorised and has_memorised(*scores):
        outlook += f"\nThe base does much better on the training cases, as if it had learned from them. {if_memorised}"
    return f"Base Dice: {'; '.join(parts)}{outlook}"


def has_memorised(train: Tensor, val: Tensor) -> bool:
    """Whether the base's Dice on training lesions is well above that on validation lesions, and by more than chance."""
    if min(len(train), len(val)) < 2:
        return False
    error = (train.var() / len(train) + val.var() / len(val)).sqrt()
    return bool(train.mean() - val.mean() > (2 * error).clamp(min=MEMORISED_GAP))

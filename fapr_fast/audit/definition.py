"""What counts as an error, and of which kind."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fapr_fast.metrics import GROSS_MISS_DICE, HARD_DICE

METRIC_NAMES = {"dice": "Dice", "iou": "IoU", "precision": "precision", "recall": "recall", "hd95": "HD95"}
# A mask is under- or over-segmented when one kind of wrong pixel outnumbers the other by this factor.
ONE_SIDED = 2


@dataclass(frozen=True)
class ErrorRule:
    """A lesion scan is an error when `metric` is below `threshold` (above it, for HD95).

    A normal scan is an error when anything is drawn on it, and any scan is one when its prediction is missing.
    With `unit="group"`, a group's scores are the means of its images'.
    """

    metric: str = "dice"
    threshold: float = HARD_DICE
    unit: str = "image"
    reference: str = "the masks of the case list"

    def __post_init__(self) -> None:
        if self.metric not in METRIC_NAMES:
            raise ValueError(f"metric must be one of {', '.join(METRIC_NAMES)}, not {self.metric!r}")
        if self.unit not in ("image", "group"):
            raise ValueError(f"unit must be image or group, not {self.unit!r}")
        if self.metric == "hd95" and not 1 <= self.threshold < np.inf:
            raise ValueError(f"an HD95 threshold is in pixels, 1 or more, not {self.threshold}")
        if self.metric != "hd95" and not 0 < self.threshold <= 1:
            raise ValueError(f"a {self.metric} threshold is above 0 and at most 1, not {self.threshold}")

    def __str__(self) -> str:
        limit = f"> {self.threshold:g} pixels" if self.metric == "hd95" else f"< {self.threshold:g}"
        return f"{METRIC_NAMES[self.metric]} {limit}"

    def errors(self, scores: pd.DataFrame) -> pd.Series:
        value = scores[self.metric]
        beyond = value > self.threshold if self.metric == "hd95" else value < self.threshold
        only_one_is_empty = (scores.true_area > 0) != (scores.predicted_area > 0)
        return (beyond & (scores.true_area > 0)) | only_one_is_empty | scores.missing


def failure_modes(scores: pd.DataFrame, rule: ErrorRule) -> pd.Series:
    """The kind of each error, or "correct". The first that applies wins."""
    # Proportional to the counts of false-negative and false-positive pixels.
    left_out, added = scores.precision * (1 - scores.recall), scores.recall * (1 - scores.precision)
    modes = {
        "correct": ~rule.errors(scores),
        "no prediction": scores.missing,
        "invented lesion": scores.true_area == 0,
        "gross miss": scores.dice < GROSS_MISS_DICE,
        "under-segmentation": left_out > ONE_SIDED * added,
        "over-segmentation": added > ONE_SIDED * left_out,
    }
    return pd.Series(np.select(list(modes.values()), list(modes), "boundary"), scores.index)

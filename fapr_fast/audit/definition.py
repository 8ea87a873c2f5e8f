"""What counts as an error, and of which kind."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fapr_fast.metrics import GROSS_MISS_DICE, HARD_DICE

DISTANCE_UNITS = {"hd95": "pixels", "hd95_mm": "mm"}
METRIC_NAMES = {"dice": "Dice", "iou": "IoU", "precision": "precision", "recall": "recall"}
METRIC_NAMES |= dict.fromkeys(DISTANCE_UNITS, "HD95")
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
        if self.metric == "hd95_mm" and not 0 < self.threshold < np.inf:
            raise ValueError(f"an HD95 threshold in mm is above 0, not {self.threshold}")
        if self.metric not in DISTANCE_UNITS and not 0 < self.threshold <= 1:
            raise ValueError(f"a {self.metric} threshold is above 0 and at most 1, not {self.threshold}")

    def __str__(self) -> str:
        unit = DISTANCE_UNITS.get(self.metric)
        limit = f"> {self.threshold:g} {unit}" if unit else f"< {self.threshold:g}"
        return f"{METRIC_NAMES[self.metric]} {limit}"

    def errors(self, scores: pd.DataFrame) -> pd.Series:
        value = scores[self.metric]
        if unknown := (value.isna() & (scores.true_area > 0)).sum():
            raise ValueError(f"the rule {self} needs the spacing of every lesion scan, and {unknown} have none")
        beyond = value > self.threshold if self.metric in DISTANCE_UNITS else value < self.threshold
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

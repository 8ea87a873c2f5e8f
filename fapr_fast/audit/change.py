"""What changed between two sets of masks for the same cases."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fapr_fast.audit.columns import Groups, case_count, flags, numbers
from fapr_fast.metrics import HARD_DICE, Interval, paired_interval

OUTCOMES = ("fixed", "broken", "still wrong", "still right")


class PairedChange(NamedTuple):
    cases: int
    before: float
    after: float
    change: Interval
    fixed: int
    broken: int
    still_wrong: int
    still_right: int


def outcomes(error_before: ArrayLike, error_after: ArrayLike) -> NDArray[np.str_]:
    """Each case's entry of `OUTCOMES`."""
    before, after = flags(error_before, "error_before"), flags(error_after, "error_after")
    case_count(before, after)
    return np.select([before & ~after, ~before & after, before & after], OUTCOMES[:-1], OUTCOMES[-1])


def paired_change(
    before: ArrayLike,
    after: ArrayLike,
    groups: Groups = None,
    seed: int = 0,
    errors: tuple[ArrayLike, ArrayLike] | None = None,
) -> PairedChange:
    """The mean change of a per-case score. `errors`, before and after, default to a score below 0.7."""
    before, after = numbers(before, "before"), numbers(after, "after")
    outcome = outcomes(*(errors or (before < HARD_DICE, after < HARD_DICE)))
    cases = case_count(before, after, outcome)
    counts = (int((outcome == name).sum()) for name in OUTCOMES)
    change = paired_interval(after - before, groups, seed)
    return PairedChange(cases, float(before.mean()), float(after.mean()), change, *counts)

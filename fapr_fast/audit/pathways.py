"""Success as a chain of stages, with each failure counted where it first happens."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from fapr_fast.audit.columns import case_count, flags, share
from fapr_fast.audit.definition import ErrorRule
from fapr_fast.metrics import GROSS_MISS_DICE

MASK_STAGES = ("found", "localised", "outlined")


class Stage(NamedTuple):
    name: str
    reached: int
    passed: int
    rate: float
    first_failures: int


class Pathway(NamedTuple):
    stages: list[Stage]
    success: float


class Recovery(NamedTuple):
    recovered: dict[str, int]  # by the stage that first failed before
    lost: dict[str, int]  # by the stage that first fails after


def pathway(stages: Mapping[str, ArrayLike]) -> Pathway:
    """`stages` maps each stage, in order, to whether each case passes it."""
    failed_at = _first_failure(stages)
    rows = []
    for index, name in enumerate(stages):
        reached, passed = int((failed_at >= index).sum()), int((failed_at > index).sum())
        rows.append(Stage(name, reached, passed, share(passed, reached), reached - passed))
    return Pathway(rows, rows[-1].passed / len(failed_at))


def recovery(before: Mapping[str, ArrayLike], after: Mapping[str, ArrayLike]) -> Recovery:
    """The branch that a repair or a rollback adds: failures it turns into successes, and the reverse."""
    if list(before) != list(after):
        raise ValueError(f"both pathways need the same stages: got {list(before)} and {list(after)}")
    old, new = _first_failure(before), _first_failure(after)
    case_count(old, new)

    def by_stage(failed_at: NDArray[np.intp]) -> dict[str, int]:
        return {name: int((failed_at == index).sum()) for index, name in enumerate(before)}

    return Recovery(by_stage(old[new == len(after)]), by_stage(new[old == len(before)]))


def mask_stages(scores: pd.DataFrame, rule: ErrorRule) -> dict[str, pd.Series]:
    """Found: something is drawn. Localised: it is no gross miss. Outlined: it meets the rule."""
    outlined = ~rule.errors(scores)
    passed = scores.predicted_area > 0, (scores.dice >= GROSS_MISS_DICE) | outlined, outlined
    return dict(zip(MASK_STAGES, passed, strict=True))


def _first_failure(stages: Mapping[str, ArrayLike]) -> NDArray[np.intp]:
    """The index of each case's first failed stage, or the number of stages for a success."""
    passed = [flags(values, f"stage {name!r}") for name, values in stages.items()]
    case_count(*passed)
    return np.logical_and.accumulate(passed).sum(axis=0)

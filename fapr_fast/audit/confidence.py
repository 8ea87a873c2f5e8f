"""Whether a method's confidence finds its bad masks."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy
from numpy.typing import ArrayLike

from fapr_fast.audit.columns import case_count, flags, numbers, share
from fapr_fast.data import Case, spreadsheet_text
from fapr_fast.data.case import frame_name, name_key, printable
from fapr_fast.data.names import stem_of
from fapr_fast.predict.summary import TABLE

CURVE_POINTS = 100


class Kept(NamedTuple):
    """The cases that have at least this confidence."""

    least_confidence: float
    cases: int
    coverage: float  # their share of all cases
    errors: int
    risk: float  # the share of errors among them


class RiskCoverage(NamedTuple):
    auroc: float  # the chance that an error is less confident than a correct case; NaN without both
    curve: list[Kept]  # from the most confident cases to all of them

    def keeping(self, coverage: float) -> Kept:
        """The first point that keeps at least this share of the cases."""
        return next(point for point in self.curve if point.coverage >= coverage)


def risk_coverage(confidence: ArrayLike, error: ArrayLike) -> RiskCoverage:
    """The errors left when only the most confident cases are kept. Cases of equal confidence stay or go together."""
    confidence, error = numbers(confidence, "confidence"), flags(error, "error")
    total, errors = case_count(confidence, error), int(error.sum())
    levels, level_of = np.unique(-confidence, return_inverse=True)
    kept, wrong = np.bincount(level_of).cumsum(), np.bincount(level_of[error], minlength=len(levels)).cumsum()
    shown = np.unique(np.searchsorted(CURVE_POINTS * kept, total * np.arange(1, CURVE_POINTS + 1)))
    points = zip((-levels[shown]).tolist(), kept[shown].tolist(), wrong[shown].tolist(), strict=True)
    ordered_pairs = scipy.stats.rankdata(-confidence)[error].sum() - errors * (errors + 1) / 2
    return RiskCoverage(
        share(ordered_pairs, errors * (total - errors)),
        [Kept(least, cases, cases / total, bad, bad / cases) for least, cases, bad in points],
    )


def saved_confidence(cases: Sequence[Case]) -> list[float]:
    """The confidence of each case's prediction, from the table that `predict` left beside it; NaN where it has none."""
    tables = {folder: _read(folder / TABLE) for folder in {case.prediction.parent for case in cases if case.prediction}}

    def saved(mask: Path, frame: int | None) -> float:
        # By the mask's file name, because `predict` may have named the case otherwise than this list does.
        table, name = tables[mask.parent], name_key(spreadsheet_text(printable(stem_of(mask))))
        return table.get(name, table.get(frame_name(name, frame or 0), np.nan))

    return [saved(case.prediction, case.frame) if case.prediction else np.nan for case in cases]


def _read(path: Path) -> dict[str, float]:
    if not path.is_file() or not path.stat().st_size:
        return {}
    try:
        table = pd.read_csv(
            path, dtype=str, na_filter=False, encoding_errors="replace", usecols=("case", "confidence").__contains__
        )
        if len(table.columns) < 2:  # another tool's file of that name
            return {}
        table = table[table.confidence != ""]
        names, values = table.case.map(name_key), table.confidence.astype(float)
        if not values.between(0, 1).all() or names.duplicated().any():
            raise ValueError("each case needs one row, with a confidence from 0 to 1")
    except ValueError as error:
        raise ValueError(f"cannot read the confidence in {path}: {error}") from None
    return dict(zip(names, values, strict=True))

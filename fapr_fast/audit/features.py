"""Metadata, which is text, as subgroups and as pathway stages."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fapr_fast.audit.scores import MIXED, Scores
from fapr_fast.data.case import listing
from fapr_fast.metrics import HARD_DICE, VERY_HARD_DICE, strata

BLANK, OTHER = "(blank)", "(other)"
LESION_SIZE = "lesion size"
FEW_VALUES = 12
MAX_VALUES = 50
MAX_COLUMNS = 30
_ANSWERS = dict.fromkeys(("1", "1.0", "true", "yes", "y"), True) | dict.fromkeys(
    ("0", "0.0", "false", "no", "n"), False
)


def column(scores: Scores, name: str) -> pd.Series:
    table = scores.metadata.assign(split=scores.cases.split, group=scores.cases.group)
    return table[column_name(name, list(table))]


def column_name(name: str, known: Sequence[str]) -> str:
    """Headers are read in lower case."""
    for spelling in (name, " ".join(name.lower().split())):
        if spelling in known:
            return spelling
    raise ValueError(f"the cases have no column {name!r}: they have {listing(known, limit=MAX_COLUMNS)}")


def subgroup_labels(scores: Scores, by: Sequence[str]) -> dict[str, pd.Series]:
    """Lesion size, then the columns named; without any, each column that has a few values or holds numbers."""
    chosen: dict[str, pd.Series] = {}
    for name in by or scores.metadata:
        values = column(scores, name)
        labels = _labels(values)
        if by or (1 < labels.nunique() <= min(FEW_VALUES + 1, len(labels) / 2) and len(chosen) < MAX_COLUMNS):
            own = f"{LESION_SIZE} (column)" if values.name == LESION_SIZE else values.name
            chosen[own] = labels.where(labels.isin(labels.value_counts().index[:MAX_VALUES]), OTHER)
    return {LESION_SIZE: lesion_sizes(scores)} | chosen


def lesion_sizes(scores: Scores) -> pd.Series:
    return _quartiles(100 * scores.systems["before"].true_area, 2, "%")


def difficulty(dice: pd.Series) -> dict[str, pd.Series]:
    limits = {"very hard": f"< {VERY_HARD_DICE}", "hard": f"< {HARD_DICE}", "easy": f"≥ {HARD_DICE}"}
    return {f"{name} (Dice {limits[name]})": members for name, members in strata(dice).items()}


def stage_passes(values: pd.Series) -> pd.Series:
    """A group passes a stage only if all its images do."""
    passes = values.str.lower().map(_ANSWERS | {MIXED: False})
    if passes.isna().any():
        found = listing(map(repr, values[passes.isna()].unique()))
        raise ValueError(f"the stage {values.name!r} must hold 1 or 0, yes or no, for every lesion: found {found}")
    return passes.astype(bool)


def _labels(values: pd.Series) -> pd.Series:
    numbers = pd.to_numeric(values.str.replace(",", "."), errors="coerce").replace([-np.inf, np.inf], np.nan)
    labels = values.replace("", BLANK)
    # A leading zero marks an identifier. A few words among numbers, such as "unknown", stay as they are.
    if numbers.nunique() > FEW_VALUES >= values[numbers.isna()].nunique() and not values.str.match(r"0\d").any():
        return _quartiles(numbers.dropna(), 6).reindex(values.index).fillna(labels)
    return labels


def _quartiles(numbers: pd.Series, digits: int, unit: str = "") -> pd.Series:
    quartile = pd.Series(np.searchsorted(numbers.quantile([0.25, 0.5, 0.75]), numbers), numbers.index)

    def text(number: float) -> str:
        return np.format_float_positional(number, digits, fractional=False, trim="-")

    ranges = numbers.groupby(quartile).agg(["min", "max"]).itertuples()
    return quartile.map({index: f"Q{index + 1}: {text(low)} to {text(high)}{unit}" for index, low, high in ranges})

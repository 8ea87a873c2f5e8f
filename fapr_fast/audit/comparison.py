"""Every metric of every set of masks, each with an interval."""

from typing import NamedTuple

import pandas as pd

from fapr_fast.audit.definition import DISTANCE_UNITS, METRIC_NAMES, ErrorRule
from fapr_fast.audit.rates import error_rate
from fapr_fast.audit.scores import Scores
from fapr_fast.metrics import UNSEEN_CHANGE, Interval, paired_interval


class Measured(NamedTuple):
    metric: str
    masks: str
    cases: int
    mean: Interval
    change: Interval | None  # from the masks before, paired by case


def compare(scores: Scores, rule: ErrorRule, seed: int) -> list[Measured]:
    """Over the cases of the verdict, metric by metric, with "before" first. A metric that no case has is left out."""
    normal = scores.cases.normal
    lesions, normals = (scores.where(kind).outside_development() for kind in (~normal, normal))
    rows = []
    for part, measures in (lesions, _of_lesions), (normals, _of_normal_scans):
        values = {name: measures(table, rule) for name, table in part.systems.items()}
        for metric, before in values["before"].items():
            if (known := before.notna()).any():
                columns = {name: own[metric][known] for name, own in values.items()}
                rows += [_measured(metric, name, columns, part.cases.group[known], seed) for name in columns]
    return rows


def _of_lesions(table: pd.DataFrame, rule: ErrorRule) -> dict[str, pd.Series]:
    events = {"error": rule.errors(table), "missed": table.missed > 0, "invented": table.invented > 0}
    return {metric: table[metric] for metric in METRIC_NAMES} | events


def _of_normal_scans(table: pd.DataFrame, rule: ErrorRule) -> dict[str, pd.Series]:
    return {"normal_error": rule.errors(table)}


def _measured(metric: str, name: str, columns: dict[str, pd.Series], groups: pd.Series, seed: int) -> Measured:
    before, values = columns["before"], columns[name]
    is_event = values.dtype == bool  # which changes by 1 or not at all
    # The intervals allow for changes as a share of the scale. A distance has none, so the largest one stands in.
    scale = max(before.max(), values.max(), 1) if metric in DISTANCE_UNITS else 1

    def interval(numbers: pd.Series) -> Interval:
        found = paired_interval(numbers / scale, groups, seed, unseen=1 if is_event else UNSEEN_CHANGE)
        return Interval(*(scale * bound for bound in found))

    mean = error_rate(values, groups, seed) if is_event else interval(values)
    return Measured(metric, name, len(values), mean, None if name == "before" else interval(1.0 * values - before))

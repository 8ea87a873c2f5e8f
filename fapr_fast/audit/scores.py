"""Files in, one row of scores for each case out. Only a few masks are in memory at a time."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from fapr_fast.audit.confidence import saved_confidence
from fapr_fast.data import Case, load_prediction, load_truth, spacing_of
from fapr_fast.data.parallel import map_ahead
from fapr_fast.metrics import MASK_THRESHOLD, score_case

MIXED = "(mixed)"
_COUNTS = ("lesions", "missed", "invented")


@dataclass(frozen=True)
class Scores:
    """Tables that share one index, with a row for each case."""

    cases: pd.DataFrame  # case, group, split, development, normal
    metadata: pd.DataFrame  # text
    systems: dict[str, pd.DataFrame]  # "before", and perhaps "after", "after_2" and so on
    steps: dict[str, pd.DataFrame] = field(default_factory=dict)  # a run's masks, from its base's to its last
    training_known: bool = False  # `development` marks every case that shaped the base, and any repair
    labels: dict[str, str] = field(default_factory=dict)  # what the page calls each system

    @property
    def unseen(self) -> str:
        """What the cases outside development may be called."""
        return "held out" if self.training_known else "test"

    def __len__(self) -> int:
        return len(self.cases)

    def where(self, keep: pd.Series) -> "Scores":
        return self._mapped(lambda table: table[keep])

    def outside_development(self) -> "Scores":
        """Development cases flatter a model, so they count only where there are no others."""
        return self if self.cases.development.all() else self.where(~self.cases.development)

    def pair(self, after: str = "after") -> "Scores":
        """The masks before, with at most one other set, which becomes "after"."""
        keys = {"before": "before", "after": after}
        return replace(self, systems={key: self.systems[name] for key, name in keys.items() if name in self.systems})

    def by_group(self) -> "Scores":
        """One row for the lesion scans of each group, and one for its normal scans."""
        keys = [self.cases.group.to_numpy(), self.cases.normal.to_numpy()]

        def merge(column: pd.Series) -> pd.Series:
            grouped = column.groupby(keys, sort=False)
            if pd.api.types.is_bool_dtype(column):
                return grouped.any()
            if pd.api.types.is_numeric_dtype(column):
                return grouped.sum() if column.name in _COUNTS else grouped.mean()
            return grouped.first().where(grouped.nunique() == 1, MIXED)

        merged = self._mapped(lambda table: pd.DataFrame({name: merge(table[name]).to_numpy() for name in table}))
        return replace(merged, metadata=merged.metadata.reindex(merged.cases.index))

    def _mapped(self, change: Callable[[pd.DataFrame], pd.DataFrame]) -> "Scores":
        systems, steps = ({name: change(t) for name, t in tables.items()} for tables in (self.systems, self.steps))
        return replace(self, cases=change(self.cases), metadata=change(self.metadata), systems=systems, steps=steps)


def score_cases(
    systems: Mapping[str, Sequence[Case]], development: Collection[str] = (), progress: bool = False
) -> Scores:
    """Score the same cases under each system's predictions.

    A case is development data if it is in the train or val split or a training folder, has no split beside a
    test set, is named in `development`, or shares a group with such a case.
    """
    return describe_cases(next(iter(systems.values())), score_saved(systems, progress), development)


def score_saved(systems: Mapping[str, Sequence[Case]], progress: bool) -> dict[str, pd.DataFrame]:
    cases = next(iter(systems.values()))
    if not cases:
        raise ValueError("there are no cases to audit")
    for name, paired in systems.items():
        if all(case.prediction is None for case in paired):
            raise ValueError(f"no case has a prediction in `{name}`: expected files such as {cases[0].file_stem}.png")

    def score(versions: Sequence[Case]) -> list[dict[str, Any]]:
        truth, spacing = load_truth(versions[0]), spacing_of(versions[0])
        return [score_row(predicted_mask(case, truth), truth, spacing) for case in versions]

    scored = map_ahead(score, zip(*systems.values(), strict=True))
    rows = list(tqdm(scored, "scoring", len(cases), leave=False, disable=None if progress else True))
    return {
        name: pd.DataFrame([row[index] for row in rows]).assign(confidence=saved_confidence(paired))
        for index, (name, paired) in enumerate(systems.items())
    }


def describe_cases(cases: Sequence[Case], tables: dict[str, pd.DataFrame], development: Collection[str]) -> Scores:
    used = development_groups(cases, development)
    table = pd.DataFrame(
        [
            (case.name, case.group, case.split or ("train" if case.development else ""), case.group in used)
            for case in cases
        ],
        columns=["case", "group", "split", "development"],
    ).assign(normal=next(iter(tables.values())).true_area == 0)
    metadata = pd.DataFrame([dict(case.metadata) for case in cases], index=table.index).fillna("").astype(str)
    return Scores(table, metadata, tables)


def development_groups(cases: Sequence[Case], development: Collection[str]) -> set[str]:
    used = {case.group for case in cases if case.development or case.split in ("train", "val")}
    # Beside a given test set, the cases without a split are the ones that a model is trained on.
    if tested := {case.group for case in cases if case.split == "test"}:
        used |= {case.group for case in cases} - tested
    return used | {case.group for case in cases if case.name in development}


def predicted_mask(case: Case, truth: torch.Tensor) -> torch.Tensor | None:
    if case.prediction is None:
        return None
    return load_prediction(case, (truth.shape[1], truth.shape[2])) >= MASK_THRESHOLD


def score_row(
    mask: torch.Tensor | None, truth: torch.Tensor, spacing: tuple[float, float] | None = None
) -> dict[str, Any]:
    """Scores of (1, H, W) masks. A missing one gets the worst, even on a normal scan, so that it stays in the mean."""
    drawn = torch.zeros_like(truth) if mask is None else mask
    row: dict[str, Any] = score_case(drawn[0], truth[0])._asdict()
    row["hd95_mm"] = score_case(drawn[0], truth[0], spacing).hd95 if spacing else math.nan
    if mask is None:
        row |= dict.fromkeys(("dice", "iou", "precision", "recall"), 0.0)
        row["hd95"] = math.hypot(*truth.shape[1:])
        row["hd95_mm"] = math.hypot(*np.multiply(truth.shape[1:], spacing or math.nan))
    areas = {f"{kind}_area": row.pop(f"{kind}_pixels") / truth.numel() for kind in ("true", "predicted")}
    return row | areas | {"missing": mask is None}

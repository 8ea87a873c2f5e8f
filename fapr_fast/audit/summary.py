"""Every analysis, applied to a table of scores. The page and summary.json both show this one result."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from fapr_fast.audit import features
from fapr_fast.audit.change import PairedChange, paired_change
from fapr_fast.audit.comparison import compare
from fapr_fast.audit.confidence import risk_coverage
from fapr_fast.audit.definition import ErrorRule, failure_modes
from fapr_fast.audit.evidence import Evidence, grade_subgroups
from fapr_fast.audit.pathways import MASK_STAGES, mask_stages, pathway, recovery
from fapr_fast.audit.rates import error_rate
from fapr_fast.audit.scores import Scores
from fapr_fast.audit.severity import ErrorRates, break_even, priorities
from fapr_fast.audit.steps import BASE, ROLLBACK, last_step
from fapr_fast.audit.verdict import verdict
from fapr_fast.metrics import paired_interval

FORMAT_VERSION = 2
COVERAGES = (1, 0.9, 0.75, 0.5)
Json = dict[str, Any]


@dataclass(frozen=True)
class Questions:
    """What to ask of the scores. `stages` orders the pathway: the three mask stages, and yes-or-no columns."""

    rule: ErrorRule = field(default_factory=ErrorRule)
    by: Sequence[str] = ()
    cohort: str | None = None
    stages: Sequence[str] = MASK_STAGES
    seed: int = 0

    def __post_init__(self) -> None:
        if not self.stages or len(set(self.stages)) < len(self.stages):
            raise ValueError(f"a pathway needs stages, each named once: got {list(self.stages)}")
        if self.seed < 0:
            raise ValueError(f"the seed must be 0 or more, not {self.seed}")
        if len(self.by) > features.MAX_COLUMNS:
            raise ValueError(f"subgroups take at most {features.MAX_COLUMNS} columns, not {len(self.by)}")

    def columns(self) -> list[str]:
        added_stages = [stage for stage in self.stages if stage not in MASK_STAGES]
        return [*self.by, *filter(None, [self.cohort]), *added_stages]


def summarise(images: Scores, questions: Questions) -> Json:
    """Plain data, ready for JSON: scores run from 0 to 1, and what is undefined or infinite is None."""
    rule, seed = questions.rule, questions.seed
    every = images.by_group() if rule.unit == "group" else images
    scores = every.pair()
    lesions, normal = scores.where(~scores.cases.normal), scores.where(scores.cases.normal)
    summary = {
        "format_version": FORMAT_VERSION,
        "verdict": verdict(every, rule, seed),
        "definition": asdict(rule) | {"rule": str(rule), "seed": seed, "cohort": questions.cohort},
        "counts": {
            "images": len(images),
            "groups": images.cases.group.nunique(),
            "lesion": len(lesions),
            "normal": len(normal),
            "development_images": images.cases.development.sum(),
        },
        "unseen": scores.unseen,
        "missing": {name: images.cases.case[table.missing].tolist() for name, table in images.systems.items()},
        "metrics": compare(every, rule, seed),
        "lesions": _lesions(lesions, questions) if len(lesions) else None,
        "normal": {name: _normal(part, questions) for name, part in _by_role(normal).items()},
        "severity": _severity(scores),
        "run": None,
    }
    return plain(summary)


def plain(value: Any) -> Any:
    """Named tuples as dictionaries, and NumPy's numbers as Python's."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _by_role(scores: Scores) -> dict[str, Scores]:
    development = scores.cases.development
    if development.all() or not development.any():
        return {"all": scores} if len(scores) else {}
    return {"all": scores, scores.unseen: scores.where(~development), "development": scores.where(development)}


def _lesions(scores: Scores, questions: Questions) -> Json:
    before, *after = scores.systems.values()
    sizes, modes = features.lesion_sizes(scores), failure_modes(before, questions.rule)
    strata = {
        "difficulty": features.difficulty(before.dice),
        "size": {size: sizes == size for size in sorted(sizes.unique())},
    }
    stages = {name: _stages(scores, table, questions) for name, table in scores.systems.items()}
    losses = [1 - table.dice for table in (before, *after)]
    return {
        "systems": {name: _system(table, scores.cases.group, questions) for name, table in scores.systems.items()},
        "roles": {name: _stratum(part, questions) for name, part in _by_role(scores).items()},
        "strata": {
            kind: {name: _stratum(scores.where(inside), questions) for name, inside in members.items() if inside.any()}
            for kind, members in strata.items()
        },
        **_subgroups(scores, questions),
        "confidence": _confidence(scores, questions.rule),
        "pathway": {name: pathway(passes) for name, passes in stages.items()},
        "recovery": recovery(*stages.values()) if after else None,
        "branches": _branches(scores, questions) if scores.steps else None,
        "priorities": {"failure mode": priorities(modes, *losses), features.LESION_SIZE: priorities(sizes, *losses)},
        "steps": {name: _steps(part, questions) for name, part in _by_role(scores).items() if scores.steps},
    }


def _system(table: pd.DataFrame, groups: pd.Series, questions: Questions) -> Json:
    return {
        **table[["dice", "iou", "precision", "recall", "hd95", "hd95_mm"]].mean(),
        **table[["lesions", "missed", "invented"]].sum(),
        "median_hd95": table.hd95.median(),
        "median_hd95_mm": table.hd95_mm.dropna().median(),
        "with_spacing": table.hd95_mm.count(),
        "error_rate": error_rate(questions.rule.errors(table), groups, questions.seed),
        "failure_modes": failure_modes(table, questions.rule).value_counts().to_dict(),
    }


def _change(before: pd.DataFrame, after: pd.DataFrame, groups: pd.Series, questions: Questions) -> PairedChange:
    errors = questions.rule.errors(before), questions.rule.errors(after)
    return paired_change(before.dice, after.dice, groups, questions.seed, errors)


def _stratum(scores: Scores, questions: Questions) -> Json:
    (before, *after), groups = scores.systems.values(), scores.cases.group
    if after:
        return {"groups": groups.nunique(), **_change(before, after[0], groups, questions)._asdict()}
    dice, errors = paired_interval(before.dice, groups, questions.seed), questions.rule.errors(before).sum()
    return {"groups": groups.nunique(), "cases": len(scores), "before": dice.estimate, "dice": dice, "errors": errors}


def _subgroups(scores: Scores, questions: Questions) -> Json:
    labels = features.subgroup_labels(scores, questions.by)
    cohorts = features.column(scores, questions.cohort) if questions.cohort else None
    errors = {name: questions.rule.errors(table) for name, table in scores.systems.items()}
    graded = grade_subgroups(labels, errors, scores.cases.group, cohorts, questions.seed)
    columns: dict[str, dict[str, Json]] = {name: {} for name in labels}
    # The latest masks come first, so that they set the order.
    for finding in sorted(graded, key=lambda finding: finding.outcome != list(errors)[-1]):
        rows = columns[finding.column]
        if finding.value not in rows:
            inside = labels[finding.column] == finding.value
            rows[finding.value] = {"value": finding.value, **_stratum(scores.where(inside), questions), "rates": {}}
        evidence = {"adjusted_p": finding.adjusted_p, "evidence": finding.evidence}
        rows[finding.value]["rates"][finding.outcome] = finding.rates._asdict() | evidence
    found = [finding for finding in graded if finding.evidence != Evidence.OBSERVATION]
    return {
        "subgroups": {name: list(rows.values()) for name, rows in columns.items()},
        "columns_left_out": [name for name in scores.metadata if name not in labels],
        "comparisons_tested": sum(not math.isnan(finding.adjusted_p) for finding in graded),
        "findings": sorted(found, key=lambda finding: finding.adjusted_p),
    }


def _stages(scores: Scores, table: pd.DataFrame, questions: Questions) -> dict[str, pd.Series]:
    built_in = mask_stages(table, questions.rule)
    return {
        name: built_in[name] if name in built_in else features.stage_passes(features.column(scores, name))
        for name in questions.stages
    }


def _branches(scores: Scores, questions: Questions) -> Json:
    ends = scores.steps[BASE], last_step(scores.steps, without=[ROLLBACK]), last_step(scores.steps)
    base, repaired, kept = (_stages(scores, table, questions) for table in ends)
    rollback = {ROLLBACK: recovery(repaired, kept)} if ROLLBACK in scores.steps else {}
    return {"repair": recovery(base, repaired), **rollback}


def _confidence(scores: Scores, rule: ErrorRule) -> Json | None:
    """Of the latest masks, or else of the run's, or else of the earlier ones: the first that has a confidence."""
    *earlier, latest = scores.systems.items()
    candidates = [latest, *([("run", last_step(scores.steps))] if scores.steps else []), *earlier]
    name, table = next(((name, table) for name, table in candidates if table.confidence.count()), (None, None))
    if table is None:
        return None

    def judged(own: pd.DataFrame) -> Json:
        found = risk_coverage(own.confidence, rule.errors(own))
        means = {"mean_confidence": own.confidence.mean(), "mean_dice": own.dice.mean()}
        return found._asdict() | means | {"kept": list(dict.fromkeys(map(found.keeping, COVERAGES)))}

    rated = scores.where(table.confidence.notna())
    roles = {role: judged(table.loc[part.cases.index]) for role, part in _by_role(rated).items()}
    return {"masks": name, "without": len(scores) - len(rated), "roles": roles}


def _steps(scores: Scores, questions: Questions) -> list[Json]:
    return [
        {
            "step": name,
            "changed": (after.dice != before.dice).sum(),
            **_change(before, after, scores.cases.group, questions)._asdict(),
        }
        for (_, before), (name, after) in itertools.pairwise(scores.steps.items())
    ]


def _normal(scores: Scores, questions: Questions) -> Json:
    def drawn_on(table: pd.DataFrame) -> Json:
        drawn = table.predicted_area > 0
        return {
            "drawn_on": drawn.sum(),
            "missing": table.missing.sum(),
            "error_rate": error_rate(questions.rule.errors(table), scores.cases.group, questions.seed),
            "median_area": table.predicted_area[drawn].median(),
        }

    return {
        **_stratum(scores, questions),
        "systems": {name: drawn_on(table) for name, table in scores.systems.items()},
        "drawn_on_by_step": {name: (table.predicted_area > 0).sum() for name, table in scores.steps.items()},
    }


def _severity(scores: Scores) -> Json:
    rates = {
        name: ErrorRates((table.invented > 0).mean(), ((table.missed > 0) | table.missing).mean())
        for name, table in scores.systems.items()
    }
    return {"rates": rates, "break_even": break_even(*rates.values()) if len(rates) == 2 else None}

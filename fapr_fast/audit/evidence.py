"""Which subgroups fail more often than chance explains, given how many were tried."""

import itertools
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fapr_fast.audit.columns import Groups, case_count, flags, members
from fapr_fast.audit.rates import Denominators, hidden_strata
from fapr_fast.metrics import RESAMPLES, group_codes, group_totals

SIGNIFICANCE = 0.05
MIN_GROUPS = 5
MAX_COHORTS = 50
_SHUFFLES_AT_ONCE = 250
_SIZE_CLASSES = 4  # groups of 1, 2, 3 and more scans

Flags = NDArray[np.bool_]


class Evidence(StrEnum):
    OBSERVATION = "observation"
    ASSOCIATION = "association"
    REPLICATED = "replicated association"
    INTERVENTION = "intervention"
    WORKFLOW = "workflow effect"

    @property
    def next_test(self) -> str:
        return {
            Evidence.OBSERVATION: "Collect more cases of this kind.",
            Evidence.ASSOCIATION: "Repeat it in a second cohort.",
            Evidence.REPLICATED: "Edit the feature, beside sham edits.",
            Evidence.INTERVENTION: "Measure its effect on readers' decisions.",
            Evidence.WORKFLOW: "Monitor it in use.",
        }[self]


class Finding(NamedTuple):
    """The inclusion rule is `column` = `value`."""

    outcome: str
    column: str
    value: str
    rates: Denominators
    adjusted_p: float  # NaN: too few groups to test
    evidence: Evidence
    next_test: str


def findings(
    features: Mapping[str, ArrayLike],
    errors: ArrayLike | dict[str, ArrayLike],
    groups: Groups = None,
    cohorts: ArrayLike | None = None,
    seed: int = 0,
) -> list[Finding]:
    """The subgroups of `grade_subgroups` that are more than an observation."""
    graded = grade_subgroups(features, errors, groups, cohorts, seed)
    return [finding for finding in graded if finding.evidence != Evidence.OBSERVATION]


def grade_subgroups(
    features: Mapping[str, ArrayLike],
    errors: ArrayLike | dict[str, ArrayLike],
    groups: Groups = None,
    cohorts: ArrayLike | None = None,
    seed: int = 0,
) -> list[Finding]:
    """Every value of every feature, with the level of evidence that it has more errors than the rest.

    `errors` is one column, or several by name. The correction covers all subgroups and all of those columns.
    An association is replicated when it also holds within each of two cohorts that share no group.
    """
    named = errors if isinstance(errors, dict) else {"error": errors}
    error_of = {outcome: flags(error, outcome) for outcome, error in named.items()}
    masks = {(column, value): own for column, labels in features.items() for value, own in members(labels).items()}
    groups = group_codes(groups, case_count(*error_of.values(), *masks.values()))
    if not masks:
        return []
    inside, wrong = np.stack(list(masks.values()), axis=1), np.stack(list(error_of.values()), axis=1)
    adjusted = _adjusted_p(inside, wrong, groups, seed)
    associated = adjusted <= SIGNIFICANCE
    replicated = _cohorts_holding(inside, wrong, groups, _cohorts(cohorts, len(groups)), seed, associated) >= 2
    place_of, graded = {subgroup: index for index, subgroup in enumerate(masks)}, []
    for (row, (outcome, error)), (column, labels) in itertools.product(enumerate(error_of.items()), features.items()):
        for value, rates in hidden_strata(labels, error, groups, seed).items():
            test, level = (row, place_of[column, value]), Evidence.OBSERVATION
            # The test counts each group once, so a large group can pull the rates the other way.
            if associated[test] and rates.rate_ratio.estimate > 1:
                level = Evidence.REPLICATED if replicated[test] else Evidence.ASSOCIATION
            graded.append(Finding(outcome, column, value, rates, float(adjusted[test]), level, level.next_test))
    return graded


def _cohorts(labels: ArrayLike | None, cases: int) -> list[Flags]:
    if labels is None:
        return []
    if (count := len(np.unique(group_codes(np.asarray(labels, dtype=object), cases)))) > MAX_COHORTS:
        raise ValueError(f"the cohort column has {count} values, and at most {MAX_COHORTS} are compared")
    return [own for name, own in members(labels).items() if name]


def _cohorts_holding(
    inside: Flags, wrong: Flags, groups: NDArray[Any], cohorts: list[Flags], seed: int, tried: Flags
) -> NDArray[np.intp]:
    held = np.zeros(tried.shape, dtype=np.intp)
    for cohort in cohorts:
        if tried.any() and (own := ~np.isin(groups, groups[~cohort])).any():
            # With many cohorts, two would pass by chance: this is Bonferroni's bound for "in two at least".
            held += _adjusted_p(inside[own], wrong[own], groups[own], seed, tried) * (len(cohorts) - 1) <= SIGNIFICANCE
    return held


def _adjusted_p(
    inside: Flags, wrong: Flags, groups: NDArray[Any], seed: int, tried: Flags | bool = True
) -> NDArray[np.float64]:
    """One-sided p of shape (outcomes, subgroups), corrected by the largest statistic of each shuffle.

    Every group counts once. The covariance of feature and error has a part between groups, shuffled by permuting
    the groups, and a part within them, shuffled by flipping each group's sign.
    """
    sizes = group_totals(np.ones((len(inside), 1)), groups)
    feature, error = (group_totals(values, groups) / sizes for values in (inside, wrong))
    testable = tried & ((feature > 0).sum(axis=0) >= MIN_GROUPS) & ((feature < 1).sum(axis=0) >= MIN_GROUPS)
    both = np.stack([group_totals(inside & outcome[:, None], groups) / sizes for outcome in wrong.T])
    within = both - error.T[:, :, None] * feature  # (outcomes, groups, subgroups)
    within = within[:, within.any(axis=(0, 2))]
    feature, error = feature - feature.mean(axis=0), (error - error.mean(axis=0)).T
    variance = np.outer((error**2).sum(axis=1), (feature**2).sum(axis=0)) / max(1, len(sizes) - 1)
    # Small groups vary most in feature and error alike. Shuffling forgets that, so the observed variance allows for it.
    classes = np.minimum(sizes[:, 0], _SIZE_CLASSES)
    by_size = sum(
        np.outer((error[:, own] ** 2).sum(axis=1), (feature[own] ** 2).mean(axis=0))
        for own in (classes == size for size in np.unique(classes))
    )
    variances = np.stack([variance, np.maximum(variance, by_size)]) + (within**2).sum(axis=1)
    scale, observed_scale = np.where(testable & (variances > 1e-12), variances, np.inf) ** -0.5
    observed = (error @ feature + within.sum(axis=1)) * observed_scale

    generator, largest = np.random.default_rng(seed), []
    for _ in range(RESAMPLES // _SHUFFLES_AT_ONCE):
        order = generator.permuted(np.tile(np.arange(len(sizes)), (_SHUFFLES_AT_ONCE, 1)), axis=1)
        signs = generator.choice([-1.0, 1.0], (_SHUFFLES_AT_ONCE, within.shape[1]))
        largest.append(((error.take(order, axis=1) @ feature + signs @ within) * scale[:, None]).max(axis=(0, 2)))
    as_extreme = (np.concatenate(largest) >= observed[..., None] - 1e-9).sum(axis=-1)
    return np.where(testable, (as_extreme + 1) / (RESAMPLES + 1), np.nan)

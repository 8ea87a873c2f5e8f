"""Error rates with their denominators."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fapr_fast.audit.columns import Groups, case_count, flags, members, share
from fapr_fast.metrics import RESAMPLES, Interval, group_codes, group_totals


class Denominators(NamedTuple):
    cases: int
    errors: int
    other_cases: int
    other_errors: int
    error_given_feature: Interval
    feature_given_error: float
    rate_ratio: Interval


def error_rate(error: ArrayLike, groups: Groups = None, seed: int = 0) -> Interval:
    """The share of cases that are errors, with a 95% interval."""
    error = flags(error, "error")
    case_count(error)
    return _interval(float(error.mean()), _rate_draws(_reweighted(np.stack([error, ~error], axis=1), groups, seed)))


def denominators(feature: ArrayLike, error: ArrayLike, groups: Groups = None, seed: int = 0) -> Denominators:
    """P(error given feature) beside P(feature given error), and the ratio to the rate without the feature."""
    feature, error = flags(feature, "feature"), flags(error, "error")
    case_count(feature, error)
    cells = np.stack([feature & error, feature & ~error, ~feature & error, ~feature & ~error], axis=1)
    errors, correct, other_errors, other_correct = cells.sum(axis=0).tolist()
    cases, other_cases = errors + correct, other_errors + other_correct
    rate, other_rate = share(errors, cases), share(other_errors, other_cases)
    ratio = math.inf if rate > 0 and other_rate == 0 else share(rate, other_rate)
    draws = _reweighted(cells, groups, seed)
    inside, outside = _rate_draws(draws[:, :2]), _rate_draws(draws[:, 2:])
    in_errors = share(errors, errors + other_errors)
    return Denominators(
        cases, errors, other_cases, other_errors, _interval(rate, inside), in_errors, _interval(ratio, inside / outside)
    )


def hidden_strata(labels: ArrayLike, error: ArrayLike, groups: Groups = None, seed: int = 0) -> dict[str, Denominators]:
    """Each subgroup against the rest, highest error rate first."""
    groups = group_codes(groups, np.size(error))
    strata = {label: denominators(inside, error, groups, seed) for label, inside in members(labels).items()}
    return dict(sorted(strata.items(), key=lambda item: -item[1].error_given_feature.estimate))


def _reweighted(cells: NDArray[np.bool_], groups: Groups, seed: int) -> NDArray[np.float64]:
    """Cell counts under the Bayesian bootstrap of groups, with half a group added to each cell.

    The ordinary bootstrap would be certain that 0 errors in 10 is a rate of 0. For independent cases this is
    Jeffreys' interval.
    """
    totals = group_totals(cells, groups)
    # The weights of groups with equal counts add up to one gamma variable.
    kinds, repeats = np.unique(totals, axis=0, return_counts=True)
    generator = np.random.default_rng(seed)
    weights = generator.gamma(repeats, size=(RESAMPLES, len(kinds)))
    return weights @ kinds + len(cells) / len(totals) * generator.gamma(0.5, size=(RESAMPLES, cells.shape[1]))


def _rate_draws(errors_and_correct: NDArray[np.float64]) -> NDArray[np.float64]:
    return errors_and_correct[:, 0] / errors_and_correct.sum(axis=1)


def _interval(estimate: float, draws: NDArray[np.float64]) -> Interval:
    if math.isnan(estimate):
        return Interval(estimate, estimate, estimate)
    low, high = np.quantile(draws, [0.025, 0.975]).tolist()
    return Interval(estimate, min(low, estimate), max(high, estimate))

"""Estimates for all cases from a review of a few, drawn with known probabilities."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fapr_fast.audit.columns import Groups, case_count, flags, numbers
from fapr_fast.metrics import Interval, paired_interval


def review_probabilities(error: ArrayLike, size: int, error_weight: float = 4) -> NDArray[np.float64]:
    """Chances that add up to `size`. An error's is `error_weight` times a correct case's, up to 1."""
    if size < 1 or not 0 < error_weight < np.inf:
        raise ValueError(f"size and error_weight must be positive, not {size} and {error_weight}: no chance may be 0")
    weights = np.where(flags(error, "error"), float(error_weight), 1.0)
    chances = weights * size / weights.sum()
    certain = chances >= 1
    if certain.any() and not certain.all():
        chances[~certain] = (size - certain.sum()) / (~certain).sum()
    return chances.clip(max=1)


def draw_sample(probabilities: ArrayLike, seed: int = 0) -> NDArray[np.bool_]:
    """Whether each case is drawn, each on its own chance."""
    chances = _chances(probabilities)
    return np.random.default_rng(seed).random(len(chances)) < chances


def weighted_estimate(
    harm: ArrayLike, reviewed: ArrayLike, probabilities: ArrayLike, groups: Groups = None, seed: int = 0
) -> Interval:
    """The mean harm of all N cases, (1/N) sum of V h / q. The harm of a case that was not reviewed is not read."""
    reviewed, chances, harm = flags(reviewed, "reviewed"), _chances(probabilities), np.asarray(harm, dtype=float)
    case_count(harm, reviewed, chances)
    weighted = numbers(np.where(reviewed, harm, 0), "harm") / chances
    interval = paired_interval(weighted, groups, seed)
    return interval._replace(low=max(interval.low, 0.0)) if weighted.min() >= 0 else interval


def _chances(probabilities: ArrayLike) -> NDArray[np.float64]:
    chances = numbers(probabilities, "probabilities")
    if not ((chances > 0) & (chances <= 1)).all():
        raise ValueError("each probability must be above 0 and at most 1: a case with q = 0 can never be estimated")
    return chances

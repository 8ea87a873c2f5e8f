"""Per-case scores, and intervals that resample groups of cases. Training and the audit both use these."""

import math
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

MASK_THRESHOLD = 0.5
GROSS_MISS_DICE = 0.1
HARD_DICE = 0.7
VERY_HARD_DICE = 0.5
RESAMPLES = 2000
MIN_GROUPS = 10  # with fewer, no change is given a direction
UNSEEN_CHANGE = 0.6

_EIGHT_CONNECTED = np.ones((3, 3), dtype=bool)
_DRAWS_AT_ONCE = 2**20


class Overlap(NamedTuple):
    """One value per case. Two empty masks score 1 throughout; one empty mask scores 0 throughout."""

    dice: Tensor
    iou: Tensor
    precision: Tensor
    recall: Tensor


class CaseScores(NamedTuple):
    dice: float
    iou: float
    precision: float
    recall: float
    hd95: float
    lesions: int
    missed: int
    invented: int
    true_pixels: int
    predicted_pixels: int


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float


def overlap(prediction: Tensor, truth: Tensor) -> Overlap:
    """Scores of shape (N,) for (N,H,W) or (N,1,H,W) masks: boolean, integer, or probabilities."""
    prediction, truth = _batch_of_masks(prediction, "prediction"), _batch_of_masks(truth, "truth")
    _require_same_shape(prediction, truth)
    return Overlap(*_overlap_of(*(mask.count_nonzero((1, 2)) for mask in (prediction & truth, prediction, truth))))


def dice(prediction: Tensor, truth: Tensor) -> Tensor:
    """The Dice of each case; see `overlap`."""
    return overlap(prediction, truth).dice


def strata(base_dice: Any) -> dict[str, Any]:
    """Which cases, of an array or a series, lie in each of the paper's strata. Hard includes very hard."""
    return {"very hard": base_dice < VERY_HARD_DICE, "hard": base_dice < HARD_DICE, "easy": base_dice >= HARD_DICE}


def score_case(prediction: ArrayLike, truth: ArrayLike, spacing: tuple[float, float] = (1, 1)) -> CaseScores:
    """Every score of one pair of (H,W) masks.

    HD95 is the larger of the two directed 95th percentiles between the outlines, in pixels, or in the unit of a
    `spacing` between rows and between columns. Where only one mask is empty it is the image's diagonal. A lesion is an
    8-connected component: missed if no predicted pixel touches it, invented if it touches no true pixel.
    """
    prediction, truth = _one_mask(prediction, "prediction"), _one_mask(truth, "truth")
    _require_same_shape(prediction, truth)
    diagonal = math.hypot(*np.multiply(truth.shape, spacing))
    box = _bounding_box(prediction | truth)
    prediction, truth = prediction[box], truth[box]
    shared = prediction & truth
    shared_pixels, predicted_pixels, true_pixels = (int(np.count_nonzero(m)) for m in (shared, prediction, truth))
    if predicted_pixels and true_pixels:
        hd95 = _hd95(_outline(prediction) * spacing, _outline(truth) * spacing)
    else:
        hd95 = diagonal if predicted_pixels or true_pixels else 0.0
    lesions, missed = _components_and_untouched(truth, shared)
    _, invented = _components_and_untouched(prediction, shared)
    scores = _overlap_of(shared_pixels, predicted_pixels, true_pixels)
    return CaseScores(*scores, hd95, lesions, missed, invented, true_pixels, predicted_pixels)


def paired_interval(
    differences: ArrayLike,
    groups: Iterable[Hashable] | None = None,
    seed: int = 0,
    level: float = 0.95,
    unseen: float = UNSEEN_CHANGE,
) -> Interval:
    """The mean of per-case scores or their changes, on a scale of 0 to 1, with an interval that reweights whole groups.

    A repair moves a few cases far, and a small sample may hold none of them. So this Bayesian bootstrap adds half a
    group on each side of the mean, at a distance of `unseen` or as far out as the sample reaches on that side.
    Without `groups`, each case is its own. One group says nothing about the spread, so its interval is infinite.
    """
    values = np.asarray(differences, dtype=np.float64)
    if values.ndim != 1 or not values.size or not np.isfinite(values).all():
        raise ValueError("differences must be a non-empty list of finite numbers, one for each case")
    mean = float(values.mean())
    totals = group_totals(np.stack([values - mean, np.ones_like(values)], axis=1), groups)
    if len(totals) < 2:
        return Interval(mean, -math.inf, math.inf)
    generator, upper = np.random.default_rng(seed), (1 + level) / 2
    imagined = np.median(totals[:, 1]) * np.subtract(*generator.gamma(0.5, size=(2, RESAMPLES)))
    excess, cases = _reweighted_sums(totals, generator).T

    def reach(side: int) -> float:
        distance = np.clip((side * totals[:, 0] / totals[:, 1]).max(), unseen, 1)
        offsets = (side * excess + distance * imagined) / cases
        return float(np.quantile(offsets, upper)) * _student_factor(len(totals), upper)

    return Interval(mean, mean - reach(-1), mean + reach(1))


def group_totals(values: NDArray[Any], groups: Iterable[Hashable] | None) -> NDArray[np.float64]:
    """Sum the rows of (cases, K) values into (groups, K)."""
    codes = group_codes(groups, len(values))
    return np.stack([np.bincount(codes, column) for column in values.T], axis=1)


def group_codes(groups: Iterable[Hashable] | None, cases: int) -> NDArray[np.intp]:
    """Each case's group as a number, counted from 0 in order of appearance."""
    if groups is None:
        return np.arange(cases)
    code_of: dict[Hashable, int] = {}
    labels = groups.tolist() if hasattr(groups, "tolist") else groups  # a tensor's elements hash by identity
    codes = np.array([code_of.setdefault(label, len(code_of)) for label in labels])
    if len(codes) != cases:
        raise ValueError(f"got {len(codes)} groups for {cases} cases: give one for each case")
    return codes


def _reweighted_sums(totals: NDArray[np.float64], generator: np.random.Generator) -> NDArray[np.float64]:
    """The column sums of (groups, K) totals under each of `RESAMPLES` random weightings of the groups."""
    step = max(1, _DRAWS_AT_ONCE // len(totals))
    counts = np.diff([*range(0, RESAMPLES, step), RESAMPLES])
    return np.concatenate([generator.standard_exponential((count, len(totals))) @ totals for count in counts])


def _student_factor(groups: int, quantile: float) -> float:
    """With few groups, resampling understates the spread."""
    student, normal = scipy.special.stdtrit(groups - 1, quantile), scipy.special.ndtri(quantile)
    return math.sqrt((groups + 1) / (groups - 1)) * float(student / normal)


def _overlap_of(shared: Any, predicted: Any, true: Any) -> tuple[Any, Any, Any, Any]:
    """From pixel counts, as integers or as tensors."""
    both_empty = predicted + true == 0

    def ratio(part: Any, whole: Any) -> Any:
        return (part + both_empty) / (whole + (whole == 0))

    union = predicted + true - shared
    return ratio(2 * shared, predicted + true), ratio(shared, union), ratio(shared, predicted), ratio(shared, true)


def _binary(mask: Tensor, name: str) -> Tensor:
    if mask.dtype == torch.bool:
        return mask
    if mask.is_floating_point() and not ((mask >= 0) & (mask <= 1)).all():
        raise ValueError(f"{name} has NaN or values outside [0, 1]: pass a mask or probabilities, not logits")
    return mask >= MASK_THRESHOLD


def _batch_of_masks(masks: Tensor, name: str) -> Tensor:
    masks = torch.as_tensor(masks)
    if masks.ndim == 4 and masks.shape[1] == 1:
        masks = masks[:, 0]
    if masks.ndim != 3:
        raise ValueError(f"{name} must be (N,H,W) or (N,1,H,W), not {tuple(masks.shape)}")
    return _binary(masks, name)


def _one_mask(mask: ArrayLike, name: str) -> NDArray[np.bool_]:
    array = np.asarray(mask)
    if array.ndim != 2:
        raise ValueError(f"{name} must be (H,W), not {array.shape}")
    return array if array.dtype == bool else _binary(torch.from_numpy(array.copy()), name).numpy()


def _require_same_shape(prediction: Any, truth: Any) -> None:
    if prediction.shape != truth.shape:
        raise ValueError(f"prediction is {tuple(prediction.shape)} but truth is {tuple(truth.shape)}")


def _bounding_box(mask: NDArray[np.bool_]) -> tuple[slice, slice]:
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    if not rows.size:
        return slice(1), slice(1)
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)


def _outline(mask: NDArray[np.bool_]) -> NDArray[np.intp]:
    """(row, column) of each foreground pixel beside the background or the border."""
    edge = mask.copy()
    edge[1:-1, 1:-1] &= ~(mask[:-2, 1:-1] & mask[2:, 1:-1] & mask[1:-1, :-2] & mask[1:-1, 2:])
    return np.stack(np.divmod(np.flatnonzero(edge), mask.shape[1]), axis=1)


def _hd95(first: NDArray[Any], second: NDArray[Any]) -> float:
    # Searching between two outlines costs their length; a distance transform costs the area around them.
    def directed(source: NDArray[Any], target: NDArray[Any]) -> float:
        distances, _ = scipy.spatial.KDTree(target, leafsize=32, balanced_tree=False).query(source)
        # The same value as np.quantile, whose overhead exceeds the search.
        return float(np.interp(0.95 * (len(distances) - 1), np.arange(len(distances)), np.sort(distances)))

    return max(directed(first, second), directed(second, first))


def _components_and_untouched(mask: NDArray[np.bool_], shared: NDArray[np.bool_]) -> tuple[int, int]:
    labels, count = scipy.ndimage.label(mask, _EIGHT_CONNECTED)
    touched = np.count_nonzero(np.bincount(labels[shared])) if count > 1 else shared.any()
    return count, count - int(touched)

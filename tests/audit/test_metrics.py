import math
import subprocess
import sys

import numpy as np
import pytest
import scipy.ndimage
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis.extra.numpy import arrays

from fapr_fast import metrics


def square(side, at=0, size=32):
    mask = torch.zeros(size, size, dtype=torch.bool)
    mask[at : at + side, at : at + side] = True
    return mask


@pytest.mark.parametrize("batch", [1, 2])
def test_a_perfect_large_lesion_does_not_hide_a_missed_small_one(batch):
    truth, prediction = torch.stack([square(10), square(2)]), torch.stack([square(10), square(0)])
    scores = [metrics.dice(*pair) for pair in zip(prediction.split(batch), truth.split(batch), strict=True)]
    assert torch.cat(scores).mean() == 0.5


@pytest.mark.parametrize(("predicted", "true", "score"), [(1, 0, 0), (0, 1, 0), (0, 0, 1)])
def test_empty_masks(predicted, true, score):
    assert [x.item() for x in metrics.overlap(square(predicted)[None], square(true)[None])] == [score] * 4
    assert metrics.score_case(square(predicted), square(true))[:4] == (score,) * 4


def test_hd95_of_a_missed_or_invented_lesion_is_the_diagonal():
    assert metrics.score_case(square(0), square(5)).hd95 == math.hypot(32, 32)
    assert metrics.score_case(square(5), square(0)).hd95 == math.hypot(32, 32)
    assert metrics.score_case(square(0), square(0)).hd95 == 0


def test_a_channel_axis_does_not_broadcast_across_the_batch():
    masks = torch.stack([square(4), square(4, at=10), square(0)])
    assert metrics.dice(masks, masks[:, None]).tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="but truth is"):
        metrics.dice(masks, masks[:1])
    with pytest.raises(ValueError, match=r"\(N,H,W\)"):
        metrics.dice(masks[0], masks[0])


def test_probabilities_and_integer_masks_are_thresholded():
    truth = square(4)[None]
    assert metrics.dice(torch.where(truth, 0.5, 0.49), truth.to(torch.uint8) * 255) == 1


@pytest.mark.parametrize("value", [math.nan, -3.0, 255.0])
def test_logits_and_nan_are_refused(value):
    with pytest.raises(ValueError, match="not logits"):
        metrics.dice(torch.full((1, 32, 32), value), square(4)[None])


def test_lesions_missed_and_invented():
    scores = metrics.score_case(square(3) | square(2, at=10) | square(2, at=15), square(4) | square(3, at=25))
    assert (scores.lesions, scores.missed, scores.invented) == (2, 1, 2)
    assert metrics.score_case(square(0), square(2) | square(2, at=2)).lesions == 1


@settings(max_examples=40, derandomize=True, deadline=None)
@given(arrays(bool, (2, 7, 9)))
def test_swapping_the_masks_swaps_the_directed_scores(pair):
    forward, backward = metrics.score_case(*pair), metrics.score_case(*pair[::-1])
    assert (forward.dice, forward.hd95, forward.recall) == (backward.dice, backward.hd95, backward.precision)
    assert forward.missed == backward.invented
    assert forward.iou == pytest.approx(forward.dice / (2 - forward.dice))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_scores_match_monai():
    peer = pytest.importorskip("monai.metrics")
    noise = np.random.default_rng(0).normal(size=(2, 12, 1, 40, 53))
    prediction, truth = torch.from_numpy(scipy.ndimage.gaussian_filter(noise, 3, axes=(3, 4)) > 0.04)
    confusion = peer.get_confusion_matrix(prediction.float(), truth.float())
    expected = [
        peer.compute_dice(prediction, truth),
        peer.compute_iou(prediction, truth),
        peer.compute_confusion_matrix_metric("precision", confusion),
        peer.compute_confusion_matrix_metric("recall", confusion),
        peer.compute_hausdorff_distance(prediction, truth, include_background=True, percentile=95),
    ]
    per_case = torch.tensor([metrics.score_case(p[0], t[0])[:5] for p, t in zip(prediction, truth, strict=True)])
    torch.testing.assert_close(per_case, torch.cat(expected, dim=1))
    torch.testing.assert_close(torch.stack(metrics.overlap(prediction, truth), dim=1), per_case[:, :4])


@pytest.mark.parametrize("seed", range(5))
def test_hd95_in_millimetres_agrees_with_a_distance_transform(seed):
    random = np.random.default_rng(seed)
    masks, spacing = scipy.ndimage.gaussian_filter(random.normal(size=(2, 30, 40)), (0, 3, 3)) > 0.05, (0.1, 0.35)
    outlines = [mask & ~scipy.ndimage.binary_erosion(mask) for mask in masks]
    distances = [scipy.ndimage.distance_transform_edt(~outline, spacing) for outline in outlines[::-1]]
    expected = max(np.quantile(distance[outline], 0.95) for distance, outline in zip(distances, outlines, strict=True))
    assert metrics.score_case(*masks, spacing).hd95 == pytest.approx(expected)
    assert metrics.score_case(masks[0], np.zeros((30, 40)), spacing).hd95 == pytest.approx(math.hypot(3, 14))


def test_interval_agrees_with_students_on_normal_data():
    values = np.random.default_rng(0).normal(size=25)
    expected = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert metrics.paired_interval(values)[1:] == pytest.approx(tuple(expected), abs=0.03)


def test_copies_within_a_group_do_not_narrow_the_interval():
    values = torch.randn(20)
    copies = metrics.paired_interval(values.repeat(5), torch.arange(20).repeat(5), seed=3)
    assert copies == pytest.approx(metrics.paired_interval(values, seed=3))


def test_one_group_gives_no_certainty():
    assert metrics.paired_interval([0.25, 0.75], ["a", "a"]) == (0.5, -math.inf, math.inf)


@pytest.mark.parametrize(("values", "groups"), [([], None), ([math.nan, 1], None), ([1, 2], ["a"])])
def test_bad_differences_are_refused(values, groups):
    with pytest.raises(ValueError, match="each case"):
        metrics.paired_interval(values, groups)


def test_training_can_import_metrics_without_pandas():
    script = "import sys, fapr_fast.metrics; sys.exit('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0

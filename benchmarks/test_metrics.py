"""Dice, IoU, precision, recall and HD95 for each case. Ours counts missed and invented lesions as well."""

import monai.metrics
import pytest
import torch

from benchmarks.workloads import lesion_maps
from fapr_fast import metrics

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def ours(prediction, truth):
    return torch.tensor(
        [metrics.score_case(mask[0], true[0])[:5] for mask, true in zip(prediction, truth, strict=True)]
    )


def with_monai(prediction, truth):
    confusion = monai.metrics.get_confusion_matrix(prediction.float(), truth.float())
    columns = [
        monai.metrics.compute_dice(prediction, truth),
        monai.metrics.compute_iou(prediction, truth),
        *(monai.metrics.compute_confusion_matrix_metric(name, confusion) for name in ("precision", "recall")),
        monai.metrics.compute_hausdorff_distance(prediction, truth, include_background=True, percentile=95),
    ]
    return torch.cat(columns, dim=1)


def masks(batch, side):
    """Smooth outlines, as a model or a reader draws them."""
    coarse = (lesion_maps(batch, (32, 32), seed) for seed in (0, 1))
    return [torch.nn.functional.interpolate(maps, side, mode="bicubic") >= 0.5 for maps in coarse]


@pytest.mark.parametrize(("implementation", "score"), [("fapr_fast", ours), ("MONAI", with_monai)])
@pytest.mark.parametrize(("batch", "side"), [(1, 256), (32, 64), (16, 256), (2, 1024)])
def test_per_case_metrics(measure, implementation, score, batch, side):
    pair = masks(batch, side)
    result = measure(f"Per-case metrics | {batch}x{side}x{side}", implementation, lambda: lambda: score(*pair))
    torch.testing.assert_close(result, with_monai(*pair))

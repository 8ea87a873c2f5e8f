"""`descriptors` beside its peers, on a repaired lesion and on speckle with thousands of components."""

from functools import partial

import cv2
import numpy as np
import pytest
import torch
from scipy import ndimage

from benchmarks.mask_workloads import lesion_truth
from fapr_fast.ops import corrupt
from fapr_fast.ops.descriptors import definition, descriptors

WORKLOADS = [
    (1, 128, 128, "lesions"),
    (16, 256, 256, "lesions"),
    (16, 256, 256, "speckle"),
    (4, 471, 562, "lesions"),
    (1, 1024, 1024, "lesions"),
    (16, 1024, 1024, "lesions"),
]
CROSS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


def opencv_geometry(mask):
    _, _, statistics, centres = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=8)
    sizes = statistics[1:, cv2.CC_STAT_AREA]
    return sizes, (sizes @ centres[1:])[::-1], cv2.countNonZero(cv2.erode(mask.view(np.uint8), CROSS))


def scipy_geometry(mask):
    sizes = np.bincount(ndimage.label(mask, np.ones((3, 3)))[0][mask])[1:]
    totals = np.array([counts @ np.arange(len(counts)) for counts in (mask.sum(1), mask.sum(0))])
    return sizes, totals, np.count_nonzero(ndimage.binary_erosion(mask, border_value=1))


def per_sample(geometry):
    def describe(before, after):
        old, new = before >= 0.5, after >= 0.5
        (old_sizes, old_totals, old_core), (new_sizes, new_totals, new_core) = geometry(old), geometry(new)
        was, now, changed = old_sizes.sum(), new_sizes.sum(), np.count_nonzero(old ^ new)
        p = before.clip(1e-7, 1 - 1e-7)
        q = 1 - p
        return [
            was / old.size,
            (old_totals[0] / was + 0.5) / len(old),
            old_sizes.max() / was,
            -(p * np.log(p) + q * np.log(q)).mean() / np.log(2),
            (now - was) / max(changed, 1),
            (now - was) / old.size,
            len(new_sizes) - len(old_sizes),
            old_core / was - new_core / now,
            np.hypot(*(new_totals / now - old_totals / was)) / np.sqrt(was),
            2 * changed / (was + now + changed),
        ]

    return lambda before, after: np.array(list(map(describe, before.numpy()[:, 0], after.numpy()[:, 0])))


IMPLEMENTATIONS = {
    "fapr_fast": descriptors,
    "OpenCV": per_sample(opencv_geometry),
    "SciPy": per_sample(scipy_geometry),
    "torch.compile": torch.compile(definition, dynamic=False),
}


def cases():
    for count, height, width, content in WORKLOADS:
        workload = f"{count}x{height}x{width} {content}"
        for name in IMPLEMENTATIONS:
            # Each compilation takes tens of seconds.
            if name != "torch.compile" or workload == "16x256x256 lesions":
                yield pytest.param(workload, name, count, (height, width), content, id=f"{workload}-{name}")


@pytest.mark.parametrize(("workload", "implementation", "count", "size", "content"), list(cases()))
def test_descriptors(measure, workload, implementation, count, size, content):
    if content == "speckle":
        noise = torch.randn(2, count, size[0] + 2, size[1] + 2, generator=torch.Generator().manual_seed(0))
        before, after = (9 * torch.nn.functional.avg_pool2d(noise, 3, 1) - 2).sigmoid()[:, :, None]
    else:
        truth = lesion_truth(count, size)
        before, after = corrupt(truth, mode="over"), corrupt(truth, mode="jitter")
    run = partial(IMPLEMENTATIONS[implementation], before, after)
    result = measure(f"descriptors | {workload}", implementation, lambda: run)
    np.testing.assert_allclose(result, descriptors(before, after), rtol=1e-3, atol=1e-5)

"""`corrupt` beside its peers. They are handed the parameters that it drew, and must give the same mask."""

from functools import partial

import cv2
import kornia
import numpy as np
import pytest
import torch
from scipy import ndimage

from benchmarks.mask_workloads import lesion_truth
from fapr_fast.ops.corrupt import MAX_RADIUS, MAX_STRENGTH, corrupt, definition, draw_plan

# Batch, height, width, and the radius by which every mask is dilated (None: the default mix of modes).
WORKLOADS = [
    (1, 128, 128, 3),
    (1, 256, 256, None),
    (16, 256, 256, None),
    (16, 256, 256, 3),
    (16, 256, 256, 30),
    (4, 471, 562, 12),
    (1, 1024, 1024, 30),
    (16, 1024, 1024, None),
]


def disc(radius):
    rows, columns = np.indices((2 * radius + 1,) * 2) - radius
    return (rows**2 + columns**2 <= radius**2).astype(np.uint8)


def per_sample(morph, blur):
    def run(truth, plan, max_radius):
        out = np.empty(truth.shape, np.float32)
        for sample, result, (keep, radius, softness, doubt, count, discs) in zip(
            truth.numpy()[:, 0], out[:, 0], zip(*(column.tolist() for column in plan), strict=True), strict=True
        ):
            mask = (sample >= 0.5).view(np.uint8) if keep else np.zeros(sample.shape, np.uint8)
            mask = morph(mask, radius) if radius else mask
            for y, x, size, value in discs[:count]:
                cv2.circle(mask, (x, y), size, value, cv2.FILLED)
            blur(mask, 2 * softness + 1, result)
            result.clip(0.5**doubt, 1 - 0.5**doubt, out=result)
        return torch.from_numpy(out)

    return run


def opencv_morph(mask, radius):
    # The distance transform costs the same at any radius, and wins from about here.
    if abs(radius) <= 13:
        return (cv2.dilate if radius > 0 else cv2.erode)(mask, disc(abs(radius)))
    distance = cv2.distanceTransform(mask if radius < 0 else 1 - mask, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    return (distance > -radius if radius < 0 else distance <= radius).view(np.uint8)


def scipy_morph(mask, radius):
    if 0 < radius <= 5:
        return ndimage.binary_dilation(mask, disc(radius)).view(np.uint8)
    distance = ndimage.distance_transform_edt(mask if radius < 0 else 1 - mask)
    return (distance > -radius if radius < 0 else distance <= radius).view(np.uint8)


def with_kornia(truth, plan, max_radius):
    dilated = kornia.morphology.dilation(truth, torch.from_numpy(disc(max_radius)).float())
    return kornia.filters.box_blur(dilated, 5, separable=True).clamp(2**-10, 1 - 2**-10)


PEERS = {
    "OpenCV": per_sample(opencv_morph, lambda mask, size, out: cv2.boxFilter(mask, cv2.CV_32F, (size, size), out)),
    "SciPy": per_sample(scipy_morph, lambda mask, size, out: ndimage.uniform_filter(mask, size, out)),
    "kornia": with_kornia,
    "torch.compile": torch.compile(definition, dynamic=False),
}


def cases():
    for count, height, width, radius in WORKLOADS:
        names = ["fapr_fast", "OpenCV"] + ["SciPy"] * (height == 256)
        # kornia's cost grows with the disc's area, and each compilation takes tens of seconds.
        names += ["kornia"] * (radius == 3) + ["torch.compile"] * ((count, radius) == (16, 3))
        workload = f"{count}x{height}x{width} " + (f"radius {radius}" if radius else "mixed modes")
        for name in names:
            yield pytest.param(workload, name, count, (height, width), radius, id=f"{workload}-{name}")


@pytest.mark.parametrize(("workload", "implementation", "count", "size", "radius"), list(cases()))
def test_corrupt(measure, workload, implementation, count, size, radius):
    truth = lesion_truth(count, size)
    # At full strength no blob has room, so every mask is dilated, by max_radius.
    options = {"mode": "over", "strength": MAX_STRENGTH, "max_radius": radius} if radius else {}
    plan, expected = draw_plan(truth, **options), corrupt(truth, **options)
    assert radius is None or (plan.radius == radius).all()
    if implementation == "fapr_fast":
        run = partial(corrupt, truth, **options)
    else:
        run = partial(PEERS[implementation], truth, plan, radius or MAX_RADIUS)
    result = measure(f"corrupt | {workload}", implementation, lambda: run)
    # The peers' blur rounds a few corners, which ours leaves on their side of one half.
    assert ((result >= 0.5) != (expected >= 0.5)).float().mean() < 0.005

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import fapr_fast as fapr
from fapr_fast.ops import corrupt
from fapr_fast.ops import plan as plain_plan
from fapr_fast.ops.corrupt import MODES, draw_plan


def with_scipy(truth, keep, radius, softness, doubt, disc_count, discs):
    mask = truth & bool(keep)
    if radius > 0 and mask.any():
        mask = ndimage.distance_transform_edt(~mask) <= radius
    if radius < 0 and not mask.all():
        mask = ndimage.distance_transform_edt(mask) > -radius
    rows, columns = np.indices(mask.shape)
    for y, x, size, value in discs[:disc_count]:
        mask[(rows - y) ** 2 + (columns - x) ** 2 <= size**2] = value
    total, window = (
        ndimage.uniform_filter(values.astype(float), 2 * softness + 1, mode="constant")
        for values in (mask, np.ones_like(mask))
    )
    return np.where(mask, (total / window).clip(17 / 32, 1 - 0.5**doubt), (total / window).clip(0.5**doubt, 15 / 32))


@settings(max_examples=120, deadline=None, derandomize=True)
@given(
    height=st.integers(1, 90),
    width=st.sampled_from([1, 7, 63, 64, 65, 100, 128, 129, 200]),
    density=st.sampled_from([None, None, None, 0, 0.002, 0.5, 0.998, 1]),
    seed=st.integers(0, 2**64 - 1),
    strength=st.sampled_from([0.1, 1, 4, 100]),
    max_radius=st.sampled_from([1, 9, 32]),
    max_softness=st.sampled_from([0, 3, 7]),
)
def test_matches_scipy_and_the_definition(device, lesions, noise, height, width, density, seed, **options):
    truth = lesions(6, height, width, seed) if density is None else noise(6, height, width, density, seed) >= 0.5
    result = corrupt(truth.to(device), seed, **options)
    plan = draw_plan(truth, seed, **options)
    drawn = torch.cat([torch.stack(plan[:5], 1), plan.discs.flatten(1)], 1)
    assert torch.equal(drawn, plain_plan.definition(truth, seed % 2**63, -1, **options)[:, : drawn.shape[1]])
    for index, sample in enumerate(truth[:, 0].numpy()):
        expected = with_scipy(sample, *(column[index].tolist() for column in plan))
        np.testing.assert_allclose(result[index, 0].cpu(), expected, atol=1e-6)
    with fapr.reference():
        torch.testing.assert_close(result, corrupt(truth.to(device), seed, **options), rtol=0, atol=1e-7)


def corrupted(lesions, mode, device):
    truth = lesions(64, 96, 130)
    return truth[:, 0].numpy(), (corrupt(truth.to(device), 1, mode) >= 0.5)[:, 0].cpu().numpy()


def test_a_miss_is_empty_or_elsewhere(lesions, device):
    truth, mask = corrupted(lesions, "miss", device)
    assert not (truth & mask).any()
    assert 16 < mask.any((1, 2)).sum() < 48


def test_under_segmentation_leaves_part_of_the_lesion(lesions, device):
    truth, mask = corrupted(lesions, "under", device)
    kept = mask.sum((1, 2)) / truth.sum((1, 2))
    assert not (mask & ~truth).any()
    assert 0.15 < kept.min() < kept.max() < 0.97


def test_over_segmentation_dilates_or_adds_separate_blobs(lesions, device):
    truth, mask = corrupted(lesions, "over", device)
    assert not (truth & ~mask).any()
    assert (mask.sum((1, 2)) > truth.sum((1, 2))).all()
    labels = [ndimage.label(sample, np.ones((3, 3)))[0] for sample in mask]
    with_blobs = [(label, lesion) for label, lesion in zip(labels, truth, strict=True) if label.max() > 1]
    assert 16 < len(with_blobs) < 48
    assert all(np.array_equal(label == label[lesion][0], lesion) for label, lesion in with_blobs)


def test_jitter_is_sparse_and_stays_at_the_boundary(lesions, device):
    for truth, mask in zip(*corrupted(lesions, "jitter", device), strict=True):
        padded = np.pad(truth, 1)
        depth = (ndimage.distance_transform_edt(padded) + ndimage.distance_transform_edt(~padded))[1:-1, 1:-1]
        assert (mask & ~truth).any() and (truth & ~mask).any()
        assert depth[mask ^ truth].max() <= 0.2 * np.sqrt(truth.sum() / np.pi) + 2
        assert (mask ^ truth).sum() < 0.25 * truth.sum()


def test_strengths_scale_with_the_lesion(lesions):
    small, large = (draw_plan(lesions(32, size, size), mode="under").radius.float().mean() for size in (64, 256))
    assert large / small == pytest.approx(4, rel=0.1)


def test_no_mode_draws_each_equally_often(lesions):
    truth = lesions(400, 32, 32)
    mixed = corrupt(truth)
    for mode in MODES:
        assert 70 < (mixed == corrupt(truth, mode=mode)).flatten(1).all(1).sum() < 130


def test_no_probability_gives_the_corruption_away(lesions, device):
    result = corrupt(lesions(8, 64, 64).to(device), mode="over")
    assert 0 < result.min() < result.max() < 1
    assert ((result - 0.5).abs() < 0.3).flatten(1).any(1).all()


@pytest.mark.parametrize("mode", MODES)
def test_a_normal_scan_gains_blobs_only_by_over_segmentation(device, mode):
    result = corrupt(torch.zeros(16, 1, 40, 70, device=device), mode=mode)
    assert ((result >= 0.5).flatten(1).any(1) == (mode == "over")).all()


def test_a_seed_fixes_the_result_on_every_device_whatever_else_is_in_the_batch(lesions, device):
    truth = lesions(24, 300, 333)
    state = torch.get_rng_state()
    result = corrupt(truth.to(device), 5).cpu()
    assert torch.equal(result, corrupt(truth, 5))
    assert torch.equal(result[1], corrupt(torch.stack([~truth[0], truth[1]]), 5)[1])
    assert not torch.equal(result, corrupt(truth, 6))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"mode": "blur"}, ValueError),
        ({"seed": 0.5}, TypeError),
        ({"strength": float("nan")}, ValueError),
        ({"max_radius": 33}, ValueError),
        ({"max_softness": 8}, ValueError),
    ],
)
def test_bad_options_are_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        corrupt(torch.zeros(1, 1, 8, 8), **options)

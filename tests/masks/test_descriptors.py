import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage, special

import fapr_fast as fapr
from fapr_fast.ops import descriptors
from fapr_fast.ops.components import largest_component
from fapr_fast.ops.descriptors import NAMES


def components(mask):
    labels, count = ndimage.label(mask, np.ones((3, 3)))
    return labels, np.bincount(labels.ravel(), minlength=count + 1)[1:]


def with_scipy(before, after):
    old, new = before >= 0.5, after >= 0.5
    (_, old_sizes), (_, new_sizes) = components(old), components(new)
    added, removed = (new & ~old).sum(), (old & ~new).sum()
    old_rim, new_rim = ((m & ~ndimage.binary_erosion(m, border_value=1)).sum() / max(m.sum(), 1) for m in (old, new))
    shift = 0
    if old.any() and new.any():
        shift = np.linalg.norm(np.argwhere(new).mean(0) - np.argwhere(old).mean(0)) / np.sqrt(old.sum())
    return [
        old.mean(),
        (np.nonzero(old)[0].mean() + 0.5) / len(old) if old.any() else 0.5,
        old_sizes.max() / old.sum() if old.any() else 0,
        (special.entr(before) + special.entr(1 - before)).mean() / np.log(2),
        (added - removed) / max(added + removed, 1),
        new.mean() - old.mean(),
        len(new_sizes) - len(old_sizes),
        new_rim - old_rim,
        shift,
        1 - (old & new).sum() / (old | new).sum() if (old | new).any() else 0,
    ]


def assert_matches_scipy(before, after, device):
    result, largest = descriptors(before.to(device), after.to(device)), largest_component(before.to(device))
    for index, (old, new) in enumerate(zip(before[:, 0].double().numpy(), after[:, 0].double().numpy(), strict=True)):
        np.testing.assert_allclose(result[index].cpu(), with_scipy(old, new), rtol=1e-5, atol=1e-5)
        labels, sizes = components(old >= 0.5)
        assert np.array_equal(largest[index, 0].cpu(), labels == (sizes.argmax() + 1 if len(sizes) else -1))


# Near 0.41, components are as tangled as they get.
densities = st.sampled_from([0, 0.01, 0.2, 0.41, 0.6, 0.99, 1])


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.integers(1, 40), st.sampled_from([1, 5, 63, 64, 65, 128, 150]), densities, densities, st.integers(0, 99))
def test_kernel_and_definition_match_scipy(device, noise, height, width, old_density, new_density, seed):
    before, after = noise(2, height, width, old_density, seed), noise(2, height, width, new_density, seed + 1)
    assert_matches_scipy(before, after, device)
    with fapr.reference():
        assert_matches_scipy(before, after, device)


@pytest.mark.usefixtures("many_threads")
@pytest.mark.parametrize("density", [0.41, 0.6, 1])
def test_threads_racing_over_one_component_agree(device, noise, density):
    before, after = noise(2, 515, 700, density), noise(2, 515, 700, 0.45, 1)
    assert_matches_scipy(before, after, device)
    before, after = before.to(device), after.to(device)
    first = descriptors(before, after)
    assert all(torch.equal(first, descriptors(before, after)) for _ in range(5))


def test_combs_checkerboards_and_snakes(device):
    masks = torch.zeros(4, 1, 131, 193)
    masks[0, 0, :, ::2] = masks[0, 0, -1] = 1
    masks[1, 0, ::2, ::2] = masks[1, 0, 1::2, 1::2] = 1
    masks[2, 0, ::2] = masks[2, 0, 1::4, -1] = masks[2, 0, 3::4, 0] = 1
    masks[3, 0, ::2, 1::2] = 1
    assert_matches_scipy(masks, masks.roll(1, 0), device)


def test_worked_example(device):
    before = torch.tensor([[0.5, 1, 0, 0], [0, 0, 0, 1]], device=device)
    after = torch.tensor([[1.0, 1, 1, 0], [1, 1, 0, 0]], device=device)
    expected = {
        "area": 3 / 8,
        "vertical_centroid": (1 / 3 + 0.5) / 2,
        "largest_component": 2 / 3,
        "entropy": 1 / 8,
        "add_remove_balance": (3 - 1) / 4,
        "area_change": 2 / 8,
        "component_change": -1,
        "boundary_change": 2 / 5 - 1,
        "centroid_shift": np.hypot(2 / 5 - 1 / 3, 4 / 5 - 4 / 3) / np.sqrt(3),
        "low_overlap": 1 - 2 / 6,
    }
    result = descriptors(before[None, None], after[None, None])[0].tolist()
    assert dict(zip(NAMES, result, strict=True)) == pytest.approx(expected, rel=1e-5)


def test_empty_masks_are_finite(device):
    empty = torch.zeros(1, 1, 9, 9, device=device)
    assert descriptors(empty, empty).tolist() == [[0, 0.5, 0, 0, 0, 0, 0, 0, 0, 0]]


def test_entropy_keeps_its_precision_for_confident_maps(device):
    probability = torch.cat([torch.logspace(-9, 0, 200), 1 - torch.logspace(-7, 0, 200)])
    maps, exact = probability.view(-1, 1, 1, 1).to(device), probability.double().numpy()
    expected = (special.entr(exact) - (1 - exact) * np.log1p(-exact.clip(max=1 - 1e-16))) / np.log(2)
    np.testing.assert_allclose(descriptors(maps, maps)[:, 3].cpu(), expected, rtol=1e-5)


def test_masks_of_different_shapes_are_refused():
    with pytest.raises(ValueError, match="shape of before"):
        descriptors(torch.zeros(2, 1, 8, 8), torch.zeros(1, 1, 8, 8))
    with pytest.raises(ValueError, match="device"):
        descriptors(torch.zeros(1, 1, 8, 8), torch.zeros(1, 1, 8, 8, device="meta"))

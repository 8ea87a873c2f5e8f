import pytest
import torch
from scipy import ndimage

from fapr_fast import ops
from tests.ops.calls import context_call
from tests.ops.oracle import assert_matches_float64


def test_interpreted_worked_example(device):
    mask = torch.tensor([0, 0, 0.25, 1, 1, 1], device=device).view(1, 1, 1, 6)
    expected = [[0, 0, 0.25, 1, 1, 1], [0, 0.25, 1, 0.75, 0, 0], [0, 0, 0.5, 0, 0, 0], [3.25 / 6] * 6]
    torch.testing.assert_close(ops.context(mask, 1)[0, :, 0].cpu(), torch.tensor(expected))


@pytest.mark.parametrize("radius", [0, 1, 5, 32])
def test_band_agrees_with_scipy(device, radius):
    function, (mask, _) = context_call(1, (23, 41))
    (maps,), _ = assert_matches_float64(function, (mask, radius), device)
    expected = ndimage.morphological_gradient(mask[0, 0].numpy(), 2 * radius + 1, mode="nearest")
    torch.testing.assert_close(maps[0, 1].cpu(), torch.from_numpy(expected))


@pytest.mark.parametrize("levels", [1, 2, 3])
def test_interpreted_ties_go_to_the_first_extreme(device, levels):
    assert_matches_float64(ops.context, (torch.randint(levels, (2, 1, 11, 19)) / 2, 2), device)

import pytest
import torch

from tests.ops.calls import stage_call
from tests.ops.oracle import assert_matches_float64


@pytest.mark.parametrize(("radius", "width"), [(0, 1), (4, 24)])
def test_interpreted_removing_stage(device, radius, width):
    assert_matches_float64(*stage_call(2, (6, 11), removes=True, radius=radius, width=width), device)


def test_hard_mask(device):
    function, (mask, *rest) = stage_call(2, (19, 35))
    assert_matches_float64(function, (mask.round(), *rest), device)


def test_closed_sample_gate_keeps_the_mask(device):
    function, (mask, area, decoded, sample_gate, *rest) = stage_call(2, (8, 8))
    results, _ = assert_matches_float64(function, (mask, area, decoded, 0 * sample_gate, *rest), device)
    assert torch.equal(results[0].cpu(), mask)

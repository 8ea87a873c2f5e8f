import torch

from fapr_fast import ops
from tests.ops.calls import gated_update_call
from tests.ops.oracle import assert_matches_float64


def test_interpreted_closed_and_open_gates_are_exact(device):
    mask, candidate = torch.rand(2, 2, 1, 5, 7, device=device)
    updated = ops.gated_update(mask, candidate, torch.ones_like(mask), torch.tensor([0.0, 1.0], device=device))
    assert torch.equal(updated, torch.stack([mask[0], candidate[1]]))


def test_several_channels(device):
    assert_matches_float64(*gated_update_call(2, (40, 33), channels=3), device)

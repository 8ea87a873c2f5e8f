"""Unusual use ends in an error or the right answer, never in native code reading the wrong memory."""

import pytest
import torch
from torch import nn

from benchmarks.workloads import repair_inputs
from fapr_fast import Repair, ops

CHANNELS = (4, 8, 8)
DAMAGE = {
    "shape": lambda repair: setattr(repair.suppress.decoder.levels[1], "conv2", nn.Conv2d(16, 16, 1)),
    "device": lambda repair: repair.complete.gate_head.to("meta"),
    "dtype": lambda repair: repair.complete.double(),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_layer_changed_on_its_own_is_named(cause):
    repair = Repair(CHANNELS, "compact")
    DAMAGE[cause](repair)
    with pytest.raises((ValueError, TypeError), match=f"parameter .* {cause}"):
        repair(*repair_inputs(CHANNELS, 1, (16, 16)))


def test_features_of_another_base_are_refused_by_the_unchecked_call():
    with pytest.raises(ValueError, match="shape"):
        Repair(CHANNELS, "compact").run(*repair_inputs((4, 8, 32), 1, (16, 16)))


def test_a_gradient_of_zeros_without_memory():
    mask = torch.rand(1, 1, 6, 6, requires_grad=True)
    ops.context(mask).sgn().sum().backward()
    assert not mask.grad.any()

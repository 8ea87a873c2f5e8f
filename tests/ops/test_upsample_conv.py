import pytest
import torch

from fapr_fast import ops
from tests.ops.calls import upsample_conv_call
from tests.ops.oracle import assert_matches_float64


def test_interpreted_worked_example(device):
    """The row (0, 4) doubles to (0, 1, 3, 4); this kernel adds each pixel's left neighbour to it."""
    x = torch.tensor([0.0, 4.0], device=device).view(1, 1, 1, 2)
    weight = torch.tensor([[0.0, 0, 0], [1, 1, 0], [0, 0, 0]], device=device).view(1, 1, 3, 3)
    torch.testing.assert_close(ops.upsample_conv(x, None, weight)[0, 0].cpu(), torch.tensor([[0.0, 1, 4, 7]] * 2))


@pytest.mark.parametrize("channels", [(3, 5, 7), (80, 0, 72)], ids=str)
def test_interpreted_uneven_channels(device, channels):
    assert_matches_float64(*upsample_conv_call(1, (5, 7), *channels), device)


@pytest.mark.parametrize("channels", [(1, 1, 1), (48, 0, 32), (96, 16, 48), (256, 160, 320)], ids=str)
def test_any_channels(device, channels):
    assert_matches_float64(*upsample_conv_call(2, (21, 18), *channels), device)

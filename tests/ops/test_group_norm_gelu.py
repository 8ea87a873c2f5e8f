import pytest
import torch

from tests.ops.calls import group_norm_gelu_call
from tests.ops.oracle import LAYOUTS, assert_matches_float64, assert_near, differentiate, exactly

both_formats = pytest.mark.parametrize("layout", [None, LAYOUTS["channels_last"]], ids=["contiguous", "channels_last"])


@both_formats
@pytest.mark.parametrize(("channels", "groups"), [(1, 1), (7, 7), (48, 8), (320, 8), (130, 1)])
def test_any_channels(device, layout, channels, groups):
    assert_matches_float64(*group_norm_gelu_call(2, (13, 21), channels, groups), device, layout=layout)


@both_formats
def test_interpreted_large_mean(device, layout):
    function, (x, *rest) = group_norm_gelu_call(1, (30, 23))
    assert_matches_float64(function, (940 + torch.randn_like(x), *rest), device, layout=layout)


@both_formats
def test_format_is_kept(device, layout):
    (result,), (grad, *_) = assert_matches_float64(*group_norm_gelu_call(2, (4, 5)), device, layout=layout)
    assert result.is_contiguous() == grad.is_contiguous() == (layout is None)


def test_eps(device):
    function, arguments = group_norm_gelu_call(2, (4, 5))
    assert_matches_float64(function, (*arguments, 0.5), device)


def test_half_input_with_fp32_parameters(device):
    function, (x, groups, weight, bias) = group_norm_gelu_call(2, (9, 14))
    arguments = x.to(device, torch.bfloat16), groups, weight.to(device), bias.to(device)
    assert_near(differentiate(function, arguments), exactly(function, arguments), 2e-2)

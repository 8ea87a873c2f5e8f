import pytest
import torch
import torch.nn.functional as F

from fapr_fast.ops.frozen.kan_round import KanRound, definition
from fapr_fast.ops.learning.splines import cubic_splines
from fapr_fast.ops.precision import low_precision
from tests.frozen.rounding import assert_rounds_like, int16, product


def round_inputs(batch, channels, height, width):
    shapes = (channels, channels), (channels, channels, 8), (channels, channels), (channels, 1, 3, 3)
    weights = [torch.randn(shape) / channels**0.25 for shape in shapes]
    return [1.5 * torch.randn(batch, channels, height, width), *weights, torch.randn(channels)]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 1), (2, 7, 1, 5), (3, 40, 5, 1), (1, 64, 20, 23), (2, 83, 3, 4), (0, 8, 2, 2)]
)
@pytest.mark.parametrize("rectified", [False, True])
def test_the_kernel_matches_float64(shape, threads, rectified):
    x, *weights = inputs = round_inputs(*shape)
    x.clamp_(min=0 if rectified else -9)
    torch.set_num_threads(threads)
    expected = definition(*(tensor.double() for tensor in inputs))
    torch.testing.assert_close(KanRound(*weights, rectified)(x), expected, atol=5e-5, rtol=0, check_dtype=False)


def test_it_rounds_as_defined():
    inputs = round_inputs(2, 37, 6, 7)
    with low_precision():
        ours = KanRound(*inputs[1:])(inputs[0])
    x, base, spline, scaler, filters, bias = doubles = [tensor.double() for tensor in inputs]
    x = x.permute(0, 2, 3, 1)
    rows = torch.cat([F.silu(x), cubic_splines(x).flatten(3)], 3)
    mixed = product(int16, rows, torch.cat([base, (spline * scaler[..., None]).flatten(1)], 1))
    rounded = F.conv2d(mixed.permute(0, 3, 1, 2), filters, bias, padding=1, groups=37).relu()
    assert_rounds_like(ours, rounded, definition(*doubles), 1e-3)


def test_the_kernel_takes_strided_and_extreme_inputs():
    x, base, *rest = round_inputs(4, 20, 4, 12)
    x[0, 3, 1, 2], x[1, 0, 0, 0], x[2, 5, 3, 4] = 1e12, -1e12, torch.nan
    x, weights = x[..., ::2], (base.T, *rest)
    torch.testing.assert_close(KanRound(*weights)(x), definition(x, *weights), atol=1e-4, rtol=1e-3, equal_nan=True)
    with pytest.raises(ValueError, match="base must have shape"):
        KanRound(base[:, 1:], *rest)
    with pytest.raises(ValueError, match="x must have shape"):
        KanRound(*weights)(x[:, 1:])

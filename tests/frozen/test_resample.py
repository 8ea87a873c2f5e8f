"""The kernels against PyTorch's own layers in float64, and Pillow's."""

import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from fapr_fast.ops.frozen.convolution import Sweep
from fapr_fast.ops.frozen.resample import channels_last, double, interleave, pooling, resample
from tests.frozen.rounding import quick
from tests.ops.oracle import assert_near

side, threads = st.integers(1, 70), st.integers(1, 3)


def maps(channels, height, width, threads):
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    return torch.randn(2, channels, height, width)


@quick
@given(
    st.integers(1, 90), st.integers(4, 20), st.integers(1, 4), st.integers(1, 5), st.booleans(), st.booleans(), threads
)
def test_pooling(channels, height, size, stride, pads, ceil_mode, threads):
    x, window = maps(channels, height, 11, threads), Sweep(size, stride, pads * (size // 2))
    x[0, 0, 0, 0] = torch.nan
    expected = F.max_pool2d(x, *window, ceil_mode=ceil_mode)
    torch.testing.assert_close(pooling(x.shape, window, ceil_mode)(x), expected, atol=0, rtol=0, equal_nan=True)


@quick
@given(st.integers(2, 40), st.integers(1, 9), st.integers(1, 9), st.booleans(), threads)
def test_doubling(channels, height, width, odd, threads):
    x = maps(channels, height, width, threads)
    skip = torch.randn(2, channels, 2 * height - odd, 2 * width - odd)
    assert_near(double(x), double(x.double()), 1e-6)
    assert_near(double(x, skip.shape[2:], skip), double(x.double(), skip.shape[2:], skip.double()), 1e-6)


@quick
@given(side, side, side, side, threads)
@example(256, 256, 224, 224, 2)
@example(600, 1, 1, 600, 2)
def test_resampling(height, width, new_height, new_width, threads):
    x = maps(3, height, width, threads)
    planes = [
        Image.fromarray(plane).resize((new_width, new_height), Image.BILINEAR) for plane in x.flatten(0, 1).numpy()
    ]
    expected = torch.from_numpy(np.stack(planes)).unflatten(0, (2, 3))
    torch.testing.assert_close(resample(x, (new_height, new_width)), expected.float(), atol=2e-4, rtol=0)
    bounded = resample(x, (new_height, new_width), (0, 1))
    torch.testing.assert_close(bounded, expected.float().clamp(0, 1), atol=2e-4, rtol=0)


def test_interleaving():
    x, affines = maps(3, 5, 19, 2), [(2, 1), (-1, 0), (0.5, 3)]
    for planes in (x, x[:, :1]):
        expected = planes * torch.tensor([2, -1, 0.5]).view(3, 1, 1) + torch.tensor([1, 0, 3]).view(3, 1, 1)
        assert_near(interleave(planes, affines), expected, 1e-6)
        assert_near(interleave(planes.double(), affines), expected, 1e-6)
    assert torch.equal(channels_last(x), x) and channels_last(x).stride(1) == 1

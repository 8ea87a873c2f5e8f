"""Packed convolutions against float64, and against plain definitions of their rounding."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from fapr_fast.ops.frozen.convolution import Convolution, definition, sweeps
from fapr_fast.ops.frozen.native import Format
from fapr_fast.ops.precision import low_precision
from tests.frozen.rounding import assert_rounds_like, int8, int16, on_grid, product, quick
from tests.ops.oracle import assert_near, every_layout

SAME = sweeps(3, 1, 1)
LARGE, SMALL = (64, 64), (8, 8)


def weights(outputs, inputs, window=SAME):
    shape = outputs, inputs, window[0].size, window[1].size
    return torch.randn(shape) / (inputs * shape[2] * shape[3]) ** 0.5, torch.randn(outputs)


def check(low, planned_for, window, sources, size, outputs, adds, relu):
    weight, bias = weights(outputs, sum(x.shape[1] for x in sources), window)
    with low_precision(low):
        layer = Convolution(weight, bias, window, planned_for)
    step = layer.step([x.shape for x in sources], size, adds, relu)
    residual = [torch.randn(step.result)] * adds
    doubles = [x.double() for x in sources]
    expected = definition(doubles, size, weight.double(), bias.double(), window, *residual, relu=relu)
    ours = step(*sources, *residual)
    assert_near(ours, expected, {Format.FP32: 1e-5, Format.INT16: 1e-2, Format.INT8: 5e-2}[layer.format])
    torch.set_num_threads(1)
    alone = layer.step([x[-1:].shape for x in sources], size, adds, relu)
    assert torch.equal(alone(*(x[-1:] for x in (*sources, *residual))), ours[-1:])


options = st.integers(1, 5), st.booleans(), st.booleans(), st.booleans()


@quick
@given(st.integers(1, 80), st.integers(1, 70), st.integers(1, 40), st.integers(1, 40), st.booleans(), *options)
@example(16, 1, 9, 50, True, 2, False, True, True)
@example(32, 1, 9, 50, True, 2, True, False, False)
@example(260, 100, 8, 8, False, 4, True, True, True)
@example(130, 130, 33, 37, True, 3, True, True, False)
def test_3x3_at_any_size_batch_and_threads(inputs, outputs, height, width, large, threads, low, adds, relu):
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    x = torch.randn(2, inputs, height, width)
    check(low, LARGE if large else SMALL, SAME, [x], (height, width), outputs, adds, relu)


axis = st.tuples(st.integers(1, 7), st.integers(1, 3), st.integers(0, 4), st.integers(1, 2))


@quick
@given(axis, axis, st.integers(1, 40), st.sampled_from([1, 5, 48]), *options)
@example((14, 14, 0, 1), (14, 14, 0, 1), 3, 48, 2, True, False, False)
def test_any_window(down, along, inputs, outputs, threads, low, adds, relu):
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    window = sweeps(*zip(down, along, strict=True))
    check(low, LARGE, window, [torch.randn(2, inputs, 15, 43)], (15, 43), outputs, adds, relu)


@pytest.mark.parametrize("low", [False, True])
@pytest.mark.parametrize(("planned_for", "window"), [(LARGE, SAME), (SMALL, SAME), (LARGE, sweeps(3, 2, 1))])
@pytest.mark.parametrize("parts", [[(40, 2)], [(64, 2), (19, 1)], [(32, 1), (32, 2), (5, 2)]], ids=str)
def test_sources_are_doubled_and_joined(low, planned_for, window, parts):
    sources = [torch.randn(2, channels, 18 // shrink, 26 // shrink) for channels, shrink in parts]
    check(low, planned_for, window, sources, (18, 26), 20, False, True)


@pytest.mark.parametrize(("inputs", "rounded", "most"), [(20, int16, 1e-3), (250, int8, 2e-2)])
def test_direct_products_round_as_defined(inputs, rounded, most):
    window, x = sweeps(3, 2, 1), torch.randn(2, inputs, 10, 12).relu()
    weight, _ = weights(40, inputs)
    with low_precision():
        ours = Convolution(weight, None, window, SMALL)(x).flatten(2).mT
    patches = F.unfold(x.double(), 3, padding=1, stride=2).unflatten(1, (inputs, 9)).permute(0, 3, 2, 1).flatten(2)
    columns = weight.double().permute(0, 2, 3, 1).flatten(1)
    assert_rounds_like(ours, product(rounded, patches, columns), patches @ columns.T, most)


def winograd(side):
    """The matrices that transform inputs, filters and results. They evaluate polynomials at these points."""
    points = torch.tensor([0, 0.5**0.5, -(0.5**0.5), 2**0.5, -(2**0.5)] if side == 4 else [0, 1, -1]).double()

    def evaluation(terms):
        return torch.cat([torch.vander(points, terms, increasing=True), torch.eye(terms).double()[-1:]])

    inverse = evaluation(side + 2).inverse().T
    # Each row of the input's transform ends in a 1, and the filter's takes the factor.
    lead = torch.cat([inverse[:-1, -2], inverse[-1:, -1]])[:, None]
    return inverse / lead, evaluation(3) * lead, evaluation(side).T


@pytest.mark.parametrize(("side", "planned_for"), [(4, LARGE), (2, SMALL)])
def test_tiles_round_as_defined(side, planned_for):
    x, (weight, _), (into, filters, back) = torch.randn(1, 70, 8, 12).relu(), weights(40, 70), winograd(side)
    with low_precision():
        ours = Convolution(weight, None, SAME, planned_for)(x)
    tiles = F.pad(x[0].double(), (1, 1, 1, 1)).unfold(1, side + 2, side).unfold(2, side + 2, side)
    lengths, gain = tiles.norm(dim=(3, 4), keepdim=True), into.norm(dim=1).max() ** 2
    rows = on_grid(into @ tiles @ into.T, gain * torch.maximum(lengths.amax(0), lengths.norm(dim=0) / 3) / 32000)
    columns = filters @ weight.double() @ filters.T
    columns = on_grid(columns, 3 * columns.norm(dim=1, keepdim=True) / 32000)
    rounded = (back @ torch.einsum("cyxij,ocij->oyxij", rows, columns) @ back.T).transpose(2, 3).reshape(ours.shape)
    assert_rounds_like(ours, rounded, F.conv2d(x.double(), weight.double(), padding=1), 3e-3)


@pytest.mark.parametrize("alike", [1, 2, 3, 9, 16])
def test_no_group_of_bytes_overflows_16_bits(alike):
    """Channels that are equal in both factors, and that the mixing leaves equal, give each group its largest sum."""
    for channels in (torch.arange(alike), torch.arange(alike) * 8 % 16):
        x = torch.zeros(2, 2048, 1, 1).index_fill(1, channels, 1) * torch.tensor([1.0, -1]).view(2, 1, 1, 1)
        with low_precision():
            ours = Convolution(x, None, sweeps(1), SMALL)(x)
        assert_near(ours, F.conv2d(x.double(), x.double()), 2e-2)


@pytest.mark.parametrize("window", [SAME, sweeps(3, 2, 1)])
@pytest.mark.parametrize("inputs", [32, 512])
def test_no_sum_overflows_when_every_product_has_one_sign(window, inputs):
    signs = torch.tensor([1.0, 0, -2.5, 0, 1, 0]).roll(-1)  # what Winograd's first position amplifies most
    for plane in (torch.ones(6, 6), signs[:, None] * signs):
        x, weight = 1e6 * plane.expand(1, inputs, 6, 6), torch.ones(16, inputs, 3, 3)
        with low_precision():
            ours = Convolution(weight, None, window, LARGE)(x)
        assert_near(ours, definition([x.double()], (6, 6), weight.double(), None, window), 2e-2)


@pytest.mark.parametrize("low", [False, True])
@pytest.mark.parametrize(("inputs", "planned_for"), [(40, LARGE), (40, (1, 1)), (256, SMALL)])
def test_zeros_give_the_bias_and_nan_is_never_lost(low, inputs, planned_for):
    x, (weight, bias) = torch.zeros(2, inputs, 5, 5), weights(20, inputs)
    x[0, 7, 2, 2] = torch.nan
    with low_precision(low):
        spoilt, blank = Convolution(weight, bias, SAME, planned_for)(x, relu=True)
        weight[3, 5, 1, 1] = torch.nan
        assert Convolution(weight, bias, SAME, planned_for)(x[1:] + 1, relu=True)[0, 3].isnan().all()
    assert spoilt[:, 1:4, 1:4].isnan().all()
    assert torch.equal(blank, bias.relu().view(-1, 1, 1).expand_as(blank))


@every_layout
def test_any_strides(layout):
    x, weight, bias = map(layout, (torch.randn(2, 19, 13, 22), *weights(21, 19)))
    assert_near(
        Convolution(weight, bias, SAME, LARGE)(x), F.conv2d(x.double(), weight.double(), bias.double(), 1, 1), 1e-5
    )


def test_what_native_code_could_not_read_is_refused():
    weight, bias = weights(4, 40)
    layer, freed = Convolution(weight, bias, sweeps(3), LARGE), torch.ones(1, 40, 5, 5)
    freed.untyped_storage().resize_(0)
    assert layer(torch.ones(0, 40, 5, 5)).shape == (0, 4, 3, 3)
    for call, message in (
        (lambda: layer(torch.ones(1, 41, 5, 5)), "cannot take 41x5x5"),
        (lambda: layer(torch.ones(1, 40, 2, 5)), "cannot take 40x2x5"),
        (lambda: layer(freed), "storage"),
        (lambda: layer.step([(1, 20, 6, 6), (1, 20, 6, 6)], (6, 6)), "cannot be joined"),
        (lambda: layer.step([(1, 40, 3, 3)], (7, 7)), "cannot be joined"),
        (lambda: layer.step([(1, 40, 6, 6)], (6, 6))(torch.ones(1, 40, 5, 6)), "must have shape"),
        (lambda: Convolution(weight, bias[1:], SAME, LARGE), "bias must have shape"),
        (lambda: sweeps(3, 0), "stride must be at least 1"),
    ):
        with pytest.raises(ValueError, match=message):
            call()

"""The second reader's kernel. tests/training/test_reader.py compares the whole encoder with timm's."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from fapr_fast.ops.frozen.transformer_block import EPS, TransformerBlock, branch_shapes, definition, join_normalised
from fapr_fast.ops.precision import low_precision
from tests.frozen.rounding import assert_rounds_like, int8, int16, product, quick
from tests.ops.oracle import assert_near, every_layout, on_tensors

either_precision = pytest.mark.parametrize("low", [False, True])


def block_inputs(batch, tokens, width):
    torch.manual_seed(0)
    branches = [
        [torch.randn(shape) / (shape[1] ** 0.5 if shape[1:] else 1) for shape in shapes]
        for shapes in branch_shapes(width)
    ]
    return torch.randn(batch, tokens, width), *branches


def transformer_block(tokens, attention, mlp, low=False):
    with low_precision(low):
        return TransformerBlock(attention, mlp)(tokens)


def exactly(inputs):
    return definition(*on_tensors(torch.Tensor.double, inputs))


@quick
@given(st.integers(0, 3), st.integers(1, 110), st.sampled_from([64, 128, 192]), st.integers(1, 5), st.booleans())
@example(1, 261, 384, 2, False)
@example(4, 261, 128, 2, True)
@example(2, 601, 64, 17, False)
def test_any_size_batch_and_threads(batch, tokens, width, threads, low):
    x, *branches = inputs = block_inputs(batch, tokens, width)
    torch.set_num_threads(threads)
    ours = transformer_block(*inputs, low)
    assert_near(ours, exactly(inputs), 5e-2 if low else 5e-6)
    torch.set_num_threads(1)
    assert torch.equal(ours[-1:], transformer_block(x[-1:], *branches, low))


def rounded_attention(qkv):
    query, key, value = qkv.unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
    return product(int16, (product(int16, query, key) / 8).softmax(3), value.mT).transpose(1, 2).flatten(2)


@pytest.mark.parametrize("width", [64, 384])
@pytest.mark.parametrize(("branch", "middle"), [(1, rounded_attention), (2, F.gelu)])
def test_each_branch_rounds_as_defined(width, branch, middle):
    inputs = block_inputs(2, 50, width)
    inputs[3 - branch][-1].zero_()
    x, (norm_weight, norm_bias, in_weight, in_bias, out_weight, out_bias, gain) = on_tensors(
        torch.Tensor.double, (inputs[0], inputs[branch])
    )
    hidden = middle(product(int8, F.layer_norm(x, (width,), norm_weight, norm_bias, EPS), in_weight) + in_bias)
    parts = zip(hidden.split(width, 2), out_weight.split(width, 1), strict=True)
    rounded = gain * (sum(product(int8, *part) for part in parts) + out_bias)
    assert_rounds_like(transformer_block(*inputs, low=True) - x, rounded, exactly(inputs) - x, 3e-2)


@every_layout
def test_any_strides(layout):
    inputs = on_tensors(layout, block_inputs(2, 21, 64))
    assert_near(transformer_block(*inputs), exactly(inputs), 5e-6)


def test_tokens_far_from_zero_and_scores_past_the_exponentials_range():
    tokens, attention, _ = inputs = block_inputs(1, 50, 64)
    tokens += 940
    attention[2][:128] *= 10
    assert_near(transformer_block(*inputs) - 940, exactly(inputs) - 940, 5e-3)


@either_precision
def test_a_nan_reaches_its_whole_sample_and_no_other(low):
    inputs = block_inputs(2, 21, 64)
    inputs[0][0, 3, 5] = torch.nan
    first, second = transformer_block(*inputs, low)
    assert first.isnan().all() and second.isfinite().all()


def test_a_tensor_of_another_shape_is_refused():
    tokens, attention, mlp = block_inputs(1, 5, 64)
    with pytest.raises(ValueError, match="parameter 2 of mlp must have shape"):
        transformer_block(tokens, attention, attention)
    with pytest.raises(ValueError, match="tokens must have shape"):
        transformer_block(tokens[..., :48], attention, mlp)
    with pytest.raises(ValueError, match="a multiple of 64"):
        transformer_block(*block_inputs(1, 5, 48))


def test_taps_are_normalised_side_by_side():
    torch.set_num_threads(3)
    taps = list(5 + 3 * torch.randn(3, 2, 37, 128))
    assert_near(join_normalised(taps), torch.cat([F.layer_norm(tap.double(), (128,)) for tap in taps], 2), 2e-6)

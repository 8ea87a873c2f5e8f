"""The second reader's kernel. tests/training/test_reader.py compares the whole encoder with timm's."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fapr_fast.ops.transformer_block import branch_shapes, definition, transformer_block
from tests.ops.oracle import assert_near, every_layout, on_tensors


def block_inputs(batch, tokens, width):
    torch.manual_seed(0)
    branches = [
        [torch.randn(shape) / (shape[1] ** 0.5 if shape[1:] else 1) for shape in shapes]
        for shapes in branch_shapes(width)
    ]
    return torch.randn(batch, tokens, width), *branches


def exactly(inputs):
    return definition(*on_tensors(torch.Tensor.double, inputs))


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 3), st.integers(1, 110), st.sampled_from([64, 128, 192]), st.integers(1, 5))
@example(1, 261, 384, 2)
@example(2, 601, 64, 17)
def test_any_size_and_split_between_threads(batch, tokens, width, threads):
    inputs, before = block_inputs(batch, tokens, width), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        ours = transformer_block(*inputs)
    finally:
        torch.set_num_threads(before)
    assert_near(ours, exactly(inputs), 5e-6)
    assert torch.equal(ours, transformer_block(*inputs))


@every_layout
def test_any_strides(layout):
    inputs = on_tensors(layout, block_inputs(2, 21, 64))
    assert_near(transformer_block(*inputs), exactly(inputs), 5e-6)


def test_tokens_far_from_zero_and_scores_past_the_exponentials_range():
    tokens, attention, _ = inputs = block_inputs(1, 50, 64)
    tokens += 940
    attention[2][:128] *= 10
    assert_near(transformer_block(*inputs) - 940, exactly(inputs) - 940, 5e-3)


def test_a_nan_reaches_its_whole_sample_and_no_other():
    inputs = block_inputs(2, 21, 64)
    inputs[0][0, 3, 5] = torch.nan
    first, second = transformer_block(*inputs)
    assert first.isnan().all() and second.isfinite().all()


def test_a_weight_of_another_shape_is_refused():
    tokens, attention, mlp = block_inputs(1, 5, 64)
    with pytest.raises(ValueError, match="parameter 2 of mlp must have shape"):
        transformer_block(tokens, attention, attention)
    with pytest.raises(ValueError, match="a multiple of 64"):
        transformer_block(tokens[..., :48], attention, mlp)


def test_compiled_code_calls_the_kernel():
    inputs = block_inputs(2, 21, 64)
    torch.library.opcheck(torch.ops.fapr.transformer_block.default, inputs)
    compiled = torch.compile(transformer_block, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs), transformer_block(*inputs))

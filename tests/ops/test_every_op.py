"""What holds for every differentiable op, on whichever back end runs here."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.ops.calls import CALLS, RegisteredCalls
from tests.ops.oracle import (
    LAYOUTS,
    TOLERANCES,
    assert_matches_float64,
    assert_near,
    differentiate,
    every_dtype,
    every_layout,
    exactly,
    on_tensors,
    tensors,
)

pytestmark = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def placed(call, device, batch=2, size=(9, 14)):
    function, arguments = call(batch, size)
    return function, on_tensors(lambda tensor: tensor.to(device), arguments)


@every_dtype
def test_interpreted_values_and_gradients(call, device, dtype):
    results, _ = assert_matches_float64(*call(2, (7, 10)), device, dtype, slack=1 if dtype == torch.float32 else 3)
    assert results[0].dtype == (torch.float32 if call in (CALLS["moments"], CALLS["decode"]) else dtype)


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (2, 1), (16, 16), (37, 70), (131, 5)], ids=str)
def test_any_size(call, device, size):
    assert_matches_float64(*call(3, size), device)


@every_layout
def test_any_strides(call, device, layout):
    assert_matches_float64(*call(2, (9, 14)), device, layout=layout)


def test_interpreted_empty_batch(call, device):
    function, arguments = placed(call, device, batch=0)
    results, grads = differentiate(function, arguments)
    assert all(len(result) == 0 for result in results)
    assert [grad.shape for grad in grads] == [tensor.shape for tensor in tensors(arguments)]
    assert not any(grad.any() for grad in grads)


def test_inputs_are_left_alone(call, device):
    function, arguments = placed(call, device)
    before = on_tensors(torch.clone, arguments)
    differentiate(function, arguments)
    assert_near(arguments, before, 0)


def test_same_values_without_gradients(call, device):
    function, arguments = placed(call, device)
    with torch.inference_mode():
        results = function(*arguments)
    assert_near(results, differentiate(function, arguments)[0], 1e-5)


def test_threads_get_identical_results(call, device):
    function, arguments = placed(call, device, 3, (37, 70))
    expected = differentiate(function, arguments)
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(lambda _: differentiate(function, arguments), range(8)):
            assert_near(actual, expected, 0)


def test_autocast(call, device):
    function, arguments = placed(call, device)
    actual = differentiate(torch.autocast(device, torch.bfloat16)(function), arguments)
    assert all(grad.dtype == torch.float32 for grad in actual[1])
    assert_near(actual, exactly(function, arguments), 3 * TOLERANCES[torch.bfloat16])


@pytest.mark.parametrize("layout", [torch.clone, LAYOUTS["channels_last"]], ids=["contiguous", "channels_last"])
def test_opcheck(call, device, layout):
    function, arguments = placed(call, device)
    with RegisteredCalls() as seen:
        differentiate(function, on_tensors(layout, arguments))
    (forward, forward_arguments), *backwards = seen.calls
    torch.library.opcheck(forward, on_tensors(lambda tensor: tensor.detach().requires_grad_(), forward_arguments))
    for op, arguments in backwards:
        torch.library.opcheck(op, on_tensors(torch.detach, arguments), test_utils=("test_schema", "test_faketensor"))


def test_compiles_as_one_graph(call, device):
    function, arguments = placed(call, device)
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    assert_near(differentiate(compiled, arguments), differentiate(function, arguments), 1e-5)

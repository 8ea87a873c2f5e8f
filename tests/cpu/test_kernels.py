"""What is particular to the C++ kernels: builds, thread counts, tiling and their approximations."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from fapr_fast import ops
from fapr_fast.ops.cpu.native import INSTRUCTION_SET, elements, kernels, view
from tests.ops.calls import context_call, decode_call
from tests.ops.oracle import assert_matches_float64, assert_near

CAPABILITY_OF = {"baseline": "default", "avx2": "avx2", "avx512": "avx512"}
quick = settings(max_examples=20, deadline=None, derandomize=True, database=None)


@pytest.fixture(scope="module", autouse=True)
def thread_count_restored():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("lesser", list(CAPABILITY_OF)[: list(CAPABILITY_OF).index(INSTRUCTION_SET)])
def test_lesser_builds_pass_the_same_tests(lesser):
    script = (
        "import sys, pytest; from fapr_fast.ops.cpu.native import INSTRUCTION_SET;"
        f"assert INSTRUCTION_SET == {lesser!r}; sys.exit(pytest.main(sys.argv[1:]))"
    )
    selection = ["-q", "tests/ops", "tests/cpu", "-k", "not compile and not opcheck and not lesser and not packing"]
    process = subprocess.run(
        [sys.executable, "-c", script, *selection],
        env=os.environ | {"ATEN_CPU_CAPABILITY": CAPABILITY_OF[lesser], "CUDA_VISIBLE_DEVICES": ""},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr


@quick
@given(st.integers(1, 3), st.integers(1, 70), st.integers(1, 70), st.integers(1, 5), st.integers(0, 6))
def test_any_split_between_threads(batch, height, width, threads, radius):
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    assert_matches_float64(*decode_call(batch, (height + 4, width + 4), (5, 70), (40, 18)), "cpu")
    function, (mask, *_) = context_call(batch, (height, width))
    assert_matches_float64(function, (mask, radius), "cpu")


def test_rows_longer_than_a_batch_of_tiles():
    torch.set_num_threads(2)
    assert_matches_float64(*decode_call(1, (18, 803), decoders=1), "cpu")


def test_inference_in_place_equals_training():
    torch.set_num_threads(3)
    decode, (features, *rest) = decode_call(5, (150, 134), (8, 16, 24), (32, 16, 16))
    assert_near(decode(features, *rest), decode([feature.requires_grad_() for feature in features], *rest), 1e-6)


def test_gelu_and_its_slope_at_every_scale():
    points = torch.cat([torch.linspace(-9, 9, 4001), torch.tensor([-1e30, -1e4, 1e4, 1e30])]).requires_grad_()
    # With a zero weight, each channel's result is the GELU of its bias.
    result = ops.group_norm_gelu(torch.randn(1, len(points), 1, 1), 1, torch.zeros(len(points)), points).flatten()
    (slope,) = torch.autograd.grad(result.sum(), points)
    exact = points.detach().double()
    below, density = special.ndtr(exact), (-(exact**2) / 2).exp() / (2 * torch.pi) ** 0.5
    torch.testing.assert_close(result.double(), exact * below, atol=1e-6, rtol=2e-7)
    torch.testing.assert_close(slope.double(), below + exact * density, atol=1.5e-6, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_rounds_as_pytorch_does(dtype):
    every_value = torch.arange(-(2**15), 2**15).short().view(dtype).view(1, 1, 256, 256)
    for scale in (1.0, 0.75, 3.0):
        gate = torch.tensor([scale], dtype=dtype)
        result = ops.gated_update(torch.zeros_like(every_value), every_value, torch.ones_like(every_value), gate)
        torch.testing.assert_close(result, (every_value.float() * scale).to(dtype), atol=0, rtol=0, equal_nan=True)


def test_the_decoders_run_on_a_small_stack():
    decode, arguments = decode_call(1, (18, 803), decoders=1)
    before = threading.stack_size(128 << 10)
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(assert_matches_float64, decode, arguments, "cpu").result()
    finally:
        threading.stack_size(before)


def test_other_python_threads_run_during_a_kernel():
    x, weight = torch.randn(1, 64, 64, 64), torch.randn(64, 64, 3, 3)
    go, ran = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: go.wait() and ran.set())
    arguments = view(x), None, elements(weight), view(y := torch.empty(1, 64, 128, 128)), 1
    interval = sys.getswitchinterval()
    # With no forced switches, the other thread runs only if the kernel lets go of the GIL.
    sys.setswitchinterval(1000)
    try:
        other.start()
        go.set()
        assert any(kernels.upsample_conv(*arguments) or ran.is_set() for _ in range(200))
    finally:
        sys.setswitchinterval(interval)
        other.join()
    assert y.isfinite().all()


def test_modes_and_the_profiler_see_the_op():
    mask = torch.rand(1, 1, 8, 8)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ops.context(mask)
    assert "fapr::context" in {event.name for event in profile.events()}
    # vmap runs the definition, whose mean is summed in another order.
    torch.testing.assert_close(torch.vmap(ops.context)(mask[None])[0], ops.context(mask), atol=1e-7, rtol=0)

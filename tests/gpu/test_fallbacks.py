"""Devices that the kernels do not support, and kernels that fail their trial."""

import functools
import inspect
import re
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from fapr_fast import ops
from fapr_fast.ops import backends, trials
from fapr_fast.ops.context import definition
from tests.ops.oracle import INTERPRETED, assert_near

CPU = torch.device("cpu")
interpreted = pytest.mark.skipif(not INTERPRETED, reason="test_without_gpu.py runs it in Triton's interpreter")


@pytest.fixture(autouse=True)
def first_use(monkeypatch):
    monkeypatch.setattr(trials, "failure", functools.cache(inspect.unwrap(trials.failure)))
    monkeypatch.setattr(backends, "choose_for", functools.cache(inspect.unwrap(backends.choose_for)))
    backends.warn_once.cache_clear()


@pytest.mark.parametrize(("hip", "capability", "cause"), [(None, (7, 5), "capability 8.0"), ("7.0", (9, 4), "AMD")])
def test_an_unsupported_card_gets_the_definitions_and_one_warning(monkeypatch, hip, capability, cause):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    with FakeTensorMode():
        mask = torch.empty(2, 1, 8, 8, device="cuda")
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        assert all(backends.runs_definition(mask, op) for op in trials.CALLS)
    assert len(caught) == 1


@pytest.mark.parametrize("op", ["context", "gated_update", "group_norm_gelu", "upsample_conv", "decode", "stage"])
def test_rounding_leaves_the_tolerances_room(op):
    """TF32 has the precision of fp16."""
    assert trials.largest_error(op, CPU, torch.float16, None, True) < trials.FP32_TOLERANCE / 3
    assert trials.largest_error(op, CPU, torch.bfloat16, None, True) < trials.HALF_TOLERANCE / 3


@interpreted
def test_interpreted_trials_pass_and_launch_every_kernel(monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    launched, run = set(), InterpretedFunction.run
    monkeypatch.setattr(
        InterpretedFunction,
        "run",
        lambda self, *rest, **more: launched.add(self.fn.__name__) or run(self, *rest, **more),
    )
    assert not any(trials.failure(op, CPU, torch.float32, None, op != "route") for op in trials.CALLS)
    sources = "".join(path.read_text() for path in (Path(__file__).parents[2] / "kernels").rglob("*.py"))
    assert launched == set(re.findall(r"def (\w+_kernel)", sources))


def out_of_resources(*arguments):
    raise RuntimeError("out of resource: shared memory")


@interpreted
@pytest.mark.parametrize(
    ("direction", "broken", "cause"),
    [
        ("forward", out_of_resources, "shared memory"),
        ("forward", lambda mask, radius: definition(mask, radius - 1), "differs"),
        ("backward", lambda grad, mask, radius: mask * torch.nan, "differs"),
    ],
)
@pytest.mark.parametrize("wrap", [lambda op: op, functools.partial(torch.compile, backend="eager", fullgraph=True)])
def test_interpreted_broken_kernel_falls_back_loudly(monkeypatch, direction, broken, cause, wrap):
    torch.compiler.reset()
    monkeypatch.setattr(backends.launcher("context", "cpu"), direction, broken)
    mask = torch.rand(1, 1, 7, 7, requires_grad=True)
    with pytest.warns(RuntimeWarning, match=f"context failed its trial.*{cause}"):
        actual, expected = wrap(ops.context)(mask), definition(mask)
    assert_near(*([maps, torch.autograd.grad(maps.square().sum(), mask)] for maps in (actual, expected)))


@interpreted
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_interpreted_trial_leaves_its_caller_alone():
    mask = torch.rand(1, 1, 7, 7, requires_grad=True)
    state = torch.get_rng_state()
    checkpoint(ops.context, mask, use_reentrant=False).sum().backward()
    assert trials.failure.cache_info().misses == 1 and torch.equal(state, torch.get_rng_state())

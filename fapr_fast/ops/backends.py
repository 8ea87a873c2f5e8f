"""Which implementation runs an op, and why."""

import functools
import importlib
import importlib.util
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fapr_fast.ops.built import LACKS_EXTENSION, NO_EXTENSION

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_PACKAGE_OF = {"cpu": "fapr_fast.ops.cpu", "triton": "fapr_kernels"}
_HAS_TRITON = importlib.util.find_spec("triton") is not None
# Sends CPU tensors to the Triton kernels too, for Triton's interpreter.
_INTERPRET = os.environ.get("FAPR_BACKEND") == "triton"
# PyTorch has no public form of these. A release that lacks one sends every call through the dispatcher.
_transforms_active = getattr(torch._C, "_are_functorch_transforms_active", None)
_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", None)
_dispatch_mode_at = getattr(torch._C, "_get_dispatch_stack_at", None)
_profiling = getattr(torch.autograd, "_profiler_enabled", None)
# Our checks read sizes, which the tracer would report as constants in its trace.
warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"fapr_fast\.(ops|repair\.specialists)")


class Choice(NamedTuple):
    backend: str
    reason: str


class _Mode(threading.local):
    def __init__(self) -> None:
        self.reference = self.on_trial = False


_mode = _Mode()


@contextmanager
def reference() -> Iterator[None]:
    """Within the block, every op on this thread runs its plain PyTorch definition."""
    before, _mode.reference = _mode.reference, True
    try:
        yield
    finally:
        _mode.reference = before


@contextmanager
def on_trial() -> Iterator[None]:
    """Within the block, kernels on this thread run without having passed their trial."""
    _mode.on_trial = True
    try:
        yield
    finally:
        _mode.on_trial = False


def asked_while_compiling[Function: Callable[..., object]](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that it takes to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@asked_while_compiling  # otherwise torch 2.11 takes every compilation for an export
def is_exporting() -> bool:
    return torch.compiler.is_exporting()


@asked_while_compiling
def values_are_hidden() -> bool:
    """Whether an exporter, the tracer or a `torch.func` transform is at work, so that no code may branch on values."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing() or bool(_transforms_active and _transforms_active())


@asked_while_compiling
def _counts_flops() -> bool:
    if not (_dispatch_modes and _dispatch_mode_at and _dispatch_modes()):
        return False
    # By name, since several libraries have such a mode, and importing PyTorch's loads Triton.
    return any("Flop" in type(_dispatch_mode_at(index)).__name__ for index in range(_dispatch_modes()))


def in_reference_mode() -> bool:
    """Whether the plain definitions are asked for: by `reference()`, or by a tool that cannot see into a kernel."""
    return _mode.reference or values_are_hidden() or getattr(forward_ad, "_current_level", -1) >= 0 or _counts_flops()


def is_watched() -> bool:
    """Whether the compiler, a dispatch mode or the profiler may expect to see each op."""
    if torch.compiler.is_compiling() or not (_transforms_active and _dispatch_modes and _profiling):
        return True
    return bool(_dispatch_modes() or _profiling())


def choose(device_type: str) -> Choice:
    """The back end of the differentiable ops on a kind of device."""
    if device_type == "cpu" and _INTERPRET:
        return Choice("triton", "FAPR_BACKEND=triton")
    if device_type == "cpu":
        return Choice("definition", NO_EXTENSION) if LACKS_EXTENSION else Choice("cpu", "the C++ kernels")
    if device_type != "cuda":
        return Choice("definition", f"there are no kernels for {device_type} devices")
    if not _HAS_TRITON:
        return Choice("definition", "Triton is not installed")
    return Choice("triton", "the Triton kernels")


@functools.cache
def choose_for(device: torch.device, dtype: torch.dtype = torch.float32) -> Choice:
    """`choose`, for one device and dtype."""
    choice = choose(device.type)
    if dtype not in KERNEL_DTYPES:
        return Choice("definition", f"there are no kernels for {dtype}")
    if device.type == "cuda" and torch.version.hip:
        return Choice("definition", "there are no kernels for AMD GPUs")
    # Older cards lack TF32 and bf16, and have too little shared memory.
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return Choice("definition", "the kernels need a GPU of compute capability 8.0 or later")
    return choice


def failed_trial(
    op: str, device: torch.device, dtype: torch.dtype, cast: torch.dtype | None = None, gradients: bool = False
) -> str | None:
    """Why an op's kernel is not to be used, if it is not. The first call runs its trial."""
    if _mode.on_trial:
        return None
    from fapr_fast.ops import trials  # which imports every op

    problem = trials.failure(op, device, dtype, cast, gradients)
    return problem and f"the kernel of {op} failed its trial on {device} ({problem})"


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(f"fapr_fast: {message}", RuntimeWarning, stacklevel=4)


def runs_definition(tensor: Tensor, op: str | None = None) -> bool:
    """Whether an op on this tensor takes its plain definition. Unless that was asked for, the user is told.

    An op with a Triton kernel gives its name among the `trials`.
    """
    if in_reference_mode() or tensor.is_meta:
        return True
    if tensor.is_cpu and tensor.dtype in KERNEL_DTYPES and not (_INTERPRET or LACKS_EXTENSION):
        return False
    return _falls_back(op, tensor.device, tensor.dtype)


@asked_while_compiling
def _falls_back(op: str | None, device: torch.device, dtype: torch.dtype) -> bool:
    backend, reason = choose_for(device, dtype)
    problem = reason if backend == "definition" else None
    if backend == "triton" and op is not None:
        cast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        problem = failed_trial(op, device, dtype, cast, torch.is_grad_enabled())
    if problem:
        warn_once(f"running the slower plain definitions, because {problem}")
    return bool(problem)


def runs_triton(tensor: Tensor, op: str) -> bool:
    return (_INTERPRET or not tensor.is_cpu) and not runs_definition(tensor, op)


@functools.cache
def launcher(op: str, device_type: str) -> ModuleType:
    """The module that holds an op's `forward` and `backward` for a kind of device."""
    backend, reason = choose(device_type)
    if backend not in _PACKAGE_OF:
        raise RuntimeError(f"{op} has no kernel to call, because {reason}")
    return importlib.import_module(f"{_PACKAGE_OF[backend]}.{op}")

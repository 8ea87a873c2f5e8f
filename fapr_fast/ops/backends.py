"""Which implementation runs an op, and why."""

import functools
import importlib
import importlib.util
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_PACKAGE_OF = {"cpu": "fapr_fast.ops.cpu", "triton": "fapr_kernels"}
_HAS_TRITON = importlib.util.find_spec("triton") is not None
# Sends CPU tensors to the Triton kernels too, for Triton's interpreter.
_INTERPRET = os.environ.get("FAPR_BACKEND") == "triton"


class Choice(NamedTuple):
    backend: str
    reason: str


class _Mode(threading.local):
    def __init__(self) -> None:
        self.reference = False


_mode = _Mode()


@contextmanager
def reference() -> Iterator[None]:
    """Within the block, every op on this thread runs its plain PyTorch definition."""
    before, _mode.reference = _mode.reference, True
    try:
        yield
    finally:
        _mode.reference = before


def in_reference_mode() -> bool:
    return _mode.reference


def choose(device_type: str) -> Choice:
    """The back end of the differentiable ops on a kind of device."""
    if device_type == "cpu":
        return Choice("triton", "FAPR_BACKEND=triton") if _INTERPRET else Choice("cpu", "the C++ kernels")
    if device_type != "cuda":
        return Choice("definition", f"there are no kernels for {device_type} devices")
    if not _HAS_TRITON:
        return Choice("definition", "Triton is not installed")
    return Choice("triton", "the Triton kernels")


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(f"fapr_fast: {message}", RuntimeWarning, stacklevel=4)


def runs_definition(tensor: Tensor) -> bool:
    """Whether an op on this tensor takes its plain definition. Unless that was asked for, the user is told."""
    if _mode.reference or tensor.is_meta:
        return True
    if tensor.is_cpu and tensor.dtype in KERNEL_DTYPES:
        return False
    backend, reason = choose(tensor.device.type)
    if tensor.dtype not in KERNEL_DTYPES:
        backend, reason = "definition", f"there are no kernels for {tensor.dtype}"
    if backend == "definition" and not torch.compiler.is_compiling():
        warn_once(f"running the slower plain definitions, because {reason}")
    return backend == "definition"


def runs_triton(tensor: Tensor) -> bool:
    return not runs_definition(tensor) and choose(tensor.device.type).backend == "triton"


@functools.cache
def launcher(op: str, device_type: str) -> ModuleType:
    """The module that holds an op's `forward` and `backward` for a kind of device."""
    return importlib.import_module(f"{_PACKAGE_OF[choose(device_type).backend]}.{op}")

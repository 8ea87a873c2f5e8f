"""Calls into the C++ and CUDA modules behind `corrupt`, `descriptors` and `largest_component`."""

import functools
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fapr_fast.ops.backends import Choice, failed_trial, in_reference_mode, values_are_hidden, warn_once
from fapr_fast.ops.built import LACKS_EXTENSION, NO_EXTENSION, extension
from fapr_fast.ops.registry import Kernel

MAX_PIXELS = 2**26
NOT_BUILT = "not built (to build it on Linux, put nvcc on PATH and reinstall)"
_AVX2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@functools.cache
def _module(backend: str) -> ModuleType:
    return extension(f"_masks_{backend}")


@functools.cache
def has_cuda_module() -> bool:
    return importlib.util.find_spec("fapr_fast._masks_cuda") is not None


def choose(device: torch.device) -> Choice:
    """The back end of the mask ops on a device."""
    if LACKS_EXTENSION:
        return Choice("definition", NO_EXTENSION)
    if device.type == "cpu":
        return Choice("cpu", f"the C++ extension, {'AVX2' if _AVX2 else 'baseline'} build")
    if device.type != "cuda" or torch.version.hip:
        return Choice("cpu", f"there is no extension for {'AMD' if device.type == 'cuda' else device.type} devices")
    if not has_cuda_module():
        return Choice("cpu", f"the CUDA extension is {NOT_BUILT}")
    return Choice("cuda", "the CUDA extension")


def _cuda_obstacle(op: str, device: torch.device) -> str | None:
    backend, reason = choose(device)
    return failed_trial(op, device, torch.float32) if backend == "cuda" else reason


def runs_definition(mask: Tensor) -> bool:
    """Whether an op on this mask takes its plain definition. Unless that was asked for, the user is told."""
    # The definitions loop until their labels settle, which an export can hold, but neither a trace nor vmap.
    if values_are_hidden() and not torch.compiler.is_compiling():
        return not (mask.is_cpu or mask.is_cuda or mask.is_meta)
    if in_reference_mode():
        return True
    if mask.is_meta or ((mask.is_cpu or mask.is_cuda) and not LACKS_EXTENSION):
        return False
    if not torch.compiler.is_compiling():
        warn_once(f"running the slower plain definitions, because {choose(mask.device).reason}")
    return True


def check_mask(name: str, mask: Tensor) -> None:
    """A real (N, 1, H, W) tensor, in which only N may be 0."""
    if not isinstance(mask, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(mask).__name__}")
    if mask.is_complex():
        raise TypeError(f"{name} must have a real dtype, got {mask.dtype}")
    shape = mask.shape
    if len(shape) != 4 or shape[1] != 1 or shape[2] == 0 or shape[3] == 0:
        raise ValueError(f"{name} must have shape (N, 1, H, W), got {tuple(shape)}")
    if shape[2] * shape[3] > MAX_PIXELS:
        raise ValueError(f"{name} must have at most {MAX_PIXELS:,} pixels a mask, got shape {tuple(shape)}")


def foreground(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask >= 0.5


def readable(mask: Tensor) -> Tensor:
    """The mask in a dtype that the extension thresholds itself, outside autograd."""
    if mask.dtype not in (torch.float32, torch.uint8):
        return foreground(mask)
    return mask.detach() if mask.requires_grad else mask


def check_masks(*masks: Tensor, dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.uint8, torch.bool)) -> None:
    """Masks of one shape and device, which the extension can read as they are."""
    for mask in masks:
        check_mask("a mask", mask)
        if mask.dtype not in dtypes:
            raise TypeError(f"a mask's dtype must be one of {dtypes}, got {mask.dtype}")
        if mask.shape != masks[0].shape or mask.device != masks[0].device:
            raise ValueError("the masks must have one shape and device")


class MaskKernel(Kernel):
    """A registered op for which one function, `run`, serves every device."""

    def __init__(self, schema: str, run: Callable[..., Tensor], *fake_and_check: Callable[..., Any]) -> None:
        self.run = run
        super().__init__(schema, *fake_and_check)

    def launch(self, *arguments: Any) -> Tensor:
        return self.run(*arguments)

    def __call__(self, *arguments: Any) -> Tensor:
        return self.overload(*arguments) if values_are_hidden() else Kernel.__call__(self, *arguments)


def launch(op: str, out: Tensor, masks: tuple[Tensor, ...], *arguments: Any) -> Tensor:
    """Fill the dense tensor `out` by running `op` on masks of one shape and device."""
    count, _, height, width = masks[0].shape
    if count == 0 or out.is_meta:
        return out
    if out.is_cpu:
        module, target = _module("cpu"), (torch.get_num_threads(), int(_AVX2))
    elif (obstacle := _cuda_obstacle(op, out.device)) is None:
        index = out.get_device()
        module, target = _module("cuda"), (index, torch.cuda.current_stream(index).cuda_stream)
    else:
        warn_once(f"GPU masks are copied to the CPU and back, because {obstacle}")
        host = torch.empty_like(out, device="cpu")
        return out.copy_(launch(op, host, tuple(mask.cpu() for mask in masks), *arguments))
    sizes = (count, height, width)
    scratch = out.new_empty(getattr(module, f"{op}_scratch_bytes")(sizes), dtype=torch.uint8)
    dense = [mask.contiguous() for mask in masks]
    getattr(module, op)(target, sizes, scratch.data_ptr(), out.data_ptr(), *map(Tensor.data_ptr, dense), *arguments)
    return out

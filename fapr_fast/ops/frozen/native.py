"""The build of the frozen layers that suits this processor, when it may run, and the form in which it takes tensors."""

import platform
from enum import IntEnum

import torch
from torch import Tensor

from fapr_fast.ops.backends import choose, in_reference_mode, is_watched
from fapr_fast.ops.built import LACKS_EXTENSION, extension
from fapr_fast.ops.checks import autocast_dtype, check_maps, check_memory, needs_gradient
from fapr_fast.ops.cpu.native import INSTRUCTION_SET
from fapr_fast.ops.precision import in_low_precision
from fapr_fast.ops.registry import define

BUILD = "avx512_vnni" if INSTRUCTION_SET == "avx512" and torch.cpu._is_vnni_supported() else INSTRUCTION_SET
kernels = extension(f"_frozen_{BUILD}")
# Other processors, such as ARM's, would take longer over our integer products than over FP32.
HAS_LOW_PRECISION = platform.machine() in ("x86_64", "AMD64") and not LACKS_EXTENSION


class Format(IntEnum):
    FP32 = 0
    INT16 = 1
    INT8 = 2


def current_format(low: Format = Format.INT16) -> Format:
    return low if in_low_precision() else Format.FP32


def takes(x: Tensor, *weights: Tensor | None) -> bool:
    """Whether the kernels can stand in for stock layers. Under autocast they do, in FP32, which is faster."""
    if torch.compiler.is_compiling() or not x.is_cpu or in_reference_mode() or choose("cpu").backend != "cpu":
        return False
    if x.dtype != torch.float32 and autocast_dtype(x) is None:
        return False
    for weight in weights:
        if weight is not None and weight.dtype != torch.float32:
            return False
    return not needs_gradient(x, *weights)


def dense(
    name: str, tensor: Tensor, shape: tuple[int, ...], layout: torch.memory_format = torch.contiguous_format
) -> Tensor:
    """The tensor in the form that native code reads. The caller keeps the result alive."""
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}")
    if not tensor.is_cpu:
        raise ValueError(f"{name} is on device {tensor.device}, but the other inputs are on the CPU")
    check_memory(name, tensor)
    if tensor.dtype == torch.float32 and tensor.is_contiguous(memory_format=layout) and not tensor.is_neg():
        return tensor
    return tensor.float().resolve_neg().contiguous(memory_format=layout)


def dense_maps(name: str, maps: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
    check_maps(name, maps)
    return dense(name, maps, shape or maps.shape, torch.channels_last)


def new_maps(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu", memory_format=torch.channels_last)


def described(maps: Tensor) -> tuple[int, ...]:
    return maps.data_ptr(), *maps.shape


def announced(result: Tensor, macs: int) -> Tensor:
    """Packed weights cannot pass the dispatcher, so profilers and counters are told of the work afterwards."""
    if is_watched():
        _packed(result, macs)
    return result


_packed = define("packed(Tensor result, int macs) -> ()", lambda *_: None, lambda *_: None)

"""Argument checks shared by the ops, so that bad input never reaches native code."""

from collections.abc import Sequence
from operator import mul

import torch
from torch import Tensor

from fapr_fast.ops.backends import KERNEL_DTYPES

_FLOAT_DTYPES = (*KERNEL_DTYPES, torch.float64)


def check_float(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in _FLOAT_DTYPES:
        raise TypeError(f"{name} must have a floating-point dtype, got {tensor.dtype}")


def check_maps(name: str, tensor: Tensor, channels: int | None = None) -> None:
    """A floating-point (N, C, H, W) tensor, in which only N may be 0."""
    check_float(name, tensor)
    shape = tensor.shape
    if len(shape) != 4 or 0 in (shape[1], shape[2], shape[3]) or (channels is not None and shape[1] != channels):
        raise ValueError(f"{name} must have shape (N, {channels or 'C'}, H, W), got {tuple(tensor.shape)}")


def check_companion(name: str, tensor: Tensor, shape: tuple[int, ...], first: Tensor, mixed: bool = False) -> None:
    """A tensor of this shape on `first`'s device, with its dtype unless `mixed` or autocast is on."""
    if (
        isinstance(tensor, Tensor)
        and tensor.dtype is first.dtype
        and tensor.shape == shape
        and tensor.device == first.device
    ):
        return
    check_float(name, tensor)
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}")
    if tensor.device != first.device:
        raise ValueError(f"{name} is on device {tensor.device}, but the other inputs are on {first.device}")
    if tensor.dtype == first.dtype or mixed:
        return
    if autocast_dtype(first) is None or tensor.dtype == torch.float64:
        raise TypeError(f"{name} has dtype {tensor.dtype}, but the other inputs have {first.dtype}")


def check_parameters(
    owner: str, parameters: Sequence[Tensor], shapes: Sequence[tuple[int, ...]], first: Tensor, kind: str = "parameter"
) -> None:
    """Tensors that a kernel is about to read, each in any kernel dtype. A layer may have been replaced or moved."""
    if len(parameters) != len(shapes):
        raise ValueError(f"{owner} must have {len(shapes)} {kind}s, got {len(parameters)}")
    device = first.device
    for index, (parameter, shape) in enumerate(zip(parameters, shapes, strict=True)):
        if parameter.shape != shape or parameter.device != device or parameter.dtype not in KERNEL_DTYPES:
            check_companion(f"{kind} {index} of {owner}", parameter, shape, first)


def has_memory(tensor: Tensor) -> bool:
    """Whether the storage holds every element. Sharding and offloading free it, and leave the shape."""
    needed = tensor.nbytes
    if needed == 0:
        return True
    if (offset := tensor.storage_offset()) or not tensor.is_contiguous():
        last = offset + sum(map(mul, tensor.shape, strides := tensor.stride())) - sum(strides)
        needed = int(last + 1) * tensor.itemsize
    return needed <= tensor.untyped_storage().nbytes() and tensor.data_ptr() != 0


def check_memory(name: str, tensor: Tensor) -> None:
    if not has_memory(tensor):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but its storage has been freed or cut short")


def check_count(name: str, value: int, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype that autocast would give a convolution of this tensor, or None if it would leave it."""
    if tensor.is_meta or tensor.dtype == torch.float64 or not torch.is_autocast_enabled(tensor.device.type):
        return None
    return torch.get_autocast_dtype(tensor.device.type)


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def half_size(size: int) -> int:
    return (size + 1) // 2

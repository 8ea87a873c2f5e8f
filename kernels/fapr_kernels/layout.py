"""The memory format of results, which every back end and the ops' fakes must agree on."""

import torch
from torch import Tensor


def format_of(tensor: Tensor) -> torch.memory_format:
    """Channels-last if the channels are the innermost of several dimensions, else contiguous."""
    channels_last = tensor.stride(1) == 1 and not tensor.is_contiguous()
    return torch.channels_last if channels_last else torch.contiguous_format


def empty_as(tensor: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
    """A dense (N, C, H, W) tensor with the dtype, device and format of `tensor`, and by default its shape."""
    if shape is None:
        return torch.empty_like(tensor, memory_format=format_of(tensor))
    return torch.empty(shape, dtype=tensor.dtype, device=tensor.device, memory_format=format_of(tensor))

"""When the training kernels can stand in for PyTorch's."""

import torch
from torch import Tensor

from fapr_fast.ops.backends import choose, in_reference_mode


def takes(*tensors: Tensor) -> bool:
    """Whether these are ordinary FP32 tensors on a CPU, of which a gradient is wanted."""
    if torch.compiler.is_compiling() or in_reference_mode() or choose("cpu").backend != "cpu":
        return False
    plain = all(
        type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.dtype == torch.float32
        for tensor in tensors
    )
    learns = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return plain and learns and all(tensor.numel() and not tensor.is_neg() for tensor in tensors)

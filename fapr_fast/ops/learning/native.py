"""When the training kernels can stand in for PyTorch's."""

import torch
from torch import Tensor

from fapr_fast.ops.backends import choose, in_reference_mode
from fapr_fast.ops.checks import has_memory


def takes(*tensors: Tensor) -> bool:
    """Whether these are ordinary FP32 tensors on a CPU, of which a gradient is wanted."""
    if torch.compiler.is_compiling() or in_reference_mode() or choose("cpu").backend != "cpu":
        return False
    plain = all(
        type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.dtype == torch.float32
        for tensor in tensors
    )
    learns = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return plain and learns and all(tensor.numel() and _is_stored(tensor) for tensor in tensors)


def stored(grad: Tensor) -> Tensor:
    """Autograd may hand over zeros that have no memory, or values whose sign is yet to be flipped."""
    return grad if _is_stored(grad) else torch.empty(grad.shape, dtype=grad.dtype, device="cpu").copy_(grad)


def _is_stored(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_neg() and has_memory(tensor)

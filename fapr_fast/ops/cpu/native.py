"""The build of the C++ kernels that suits this processor, and the form in which it takes tensors."""

import torch
from torch import Tensor

from fapr_fast.ops.backends import KERNEL_DTYPES
from fapr_fast.ops.built import extension

# PyTorch has already examined the processor. ATEN_CPU_CAPABILITY=avx2 or =default lowers its choice, and so ours.
INSTRUCTION_SET = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), "baseline")
kernels = extension(f"_layers_{INSTRUCTION_SET}")

_CODE_OF = {dtype: code for code, dtype in enumerate(KERNEL_DTYPES)}
NOTHING = (0, 0)


def elements(tensor: Tensor) -> tuple[int, int]:
    """Describe a contiguous tensor, which the caller keeps alive."""
    return tensor.data_ptr(), _CODE_OF[tensor.dtype]


def view(tensor: Tensor | None) -> tuple[int, ...] | None:
    """Describe an (N, C, H, W) tensor with any strides, which the caller keeps alive."""
    if tensor is None:
        return None
    return tensor.data_ptr(), _CODE_OF[tensor.dtype], *tensor.shape, *tensor.stride()

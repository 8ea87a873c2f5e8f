"""A linear layer in inference. PyTorch gives FP32 ones to MKL, which runs at half of oneDNN's speed on AMD's CPUs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fapr_fast.ops.checks import autocast_dtype, needs_gradient
from fapr_fast.ops.conv_relu import has_kernel


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`F.linear(x, weight, bias)`."""
    plain = torch.compiler.is_compiling() or not torch.backends.mkldnn.is_available() or needs_gradient(x, weight, bias)
    if plain or not has_kernel(x) or x.dtype != torch.float32 or autocast_dtype(x) is not None or x.numel() == 0:
        return F.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

"""Conv3x3-BatchNorm-ReLU in inference, which is most of the time that a frozen base takes on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fapr_fast.ops.backends import KERNEL_DTYPES, choose, in_reference_mode
from fapr_fast.ops.checks import check_companion, check_maps, needs_gradient
from fapr_fast.ops.registry import Kernel
from fapr_kernels.layout import empty_as


def definition(x: Tensor, weight: Tensor, scale: Tensor, shift: Tensor, residual: Tensor | None = None) -> Tensor:
    y = F.conv2d(x, weight * scale.view(-1, 1, 1, 1), shift, padding=1)
    return F.relu(y if residual is None else y + residual)


def has_kernel(x: Tensor) -> bool:
    """On a GPU, cuDNN's convolution is the fast one."""
    return choose(x.device.type).backend == "cpu" and x.dtype in KERNEL_DTYPES and not in_reference_mode()


def suits_fp32_kernel(*inputs: Tensor) -> bool:
    """Whether a CPU kernel that has no gradient and no other precision can take these."""
    in_fp32 = all(tensor.dtype == torch.float32 for tensor in inputs)
    return has_kernel(inputs[0]) and in_fp32 and not needs_gradient(*inputs)


def conv_relu(x: Tensor, weight: Tensor, scale: Tensor, shift: Tensor, residual: Tensor | None = None) -> Tensor:
    """`relu(conv3x3(x) * scale + shift + residual)`, with a scale and a shift for each output channel."""
    check_maps("x", x)
    check_maps("weight", weight)
    outputs = weight.shape[0]
    check_companion("weight", weight, (outputs, x.shape[1], 3, 3), x)
    check_companion("scale", scale, (outputs,), x)
    check_companion("shift", shift, (outputs,), x)
    if residual is not None:
        check_companion("residual", residual, (x.shape[0], outputs, *x.shape[2:]), x)
    inputs = x, weight, scale, shift, residual
    return _forward(*inputs) if has_kernel(x) and not needs_gradient(*inputs) else definition(*inputs)


_forward = Kernel(
    "conv_relu(Tensor x, Tensor weight, Tensor scale, Tensor shift, Tensor? residual) -> Tensor",
    lambda x, weight, *rest: empty_as(x, (x.shape[0], weight.shape[0], *x.shape[2:])),
)

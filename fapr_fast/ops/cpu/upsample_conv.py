import torch
from torch import Tensor

from fapr_fast.ops.cpu.native import elements, kernels, view
from fapr_fast.ops.upsample_conv import output_size
from fapr_kernels.layout import empty_as


def forward(x: Tensor, skip: Tensor | None, weight: Tensor) -> Tensor:
    y, weight = empty_as(x, (x.shape[0], weight.shape[0], *output_size(x, skip))), weight.contiguous()
    kernels.upsample_conv(view(x), view(skip), elements(weight), view(y), torch.get_num_threads())
    return y


def backward(grad: Tensor, x: Tensor, skip: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    grad_x, grad_skip = empty_as(x), None if skip is None else empty_as(skip)
    weight, grad_weight = weight.contiguous(), weight.new_zeros(weight.shape, dtype=torch.float32)
    grads = view(grad_x), view(grad_skip), elements(grad_weight)
    kernels.upsample_conv_backward(view(grad), view(x), view(skip), elements(weight), *grads, torch.get_num_threads())
    return grad_x, x.new_empty(0) if grad_skip is None else grad_skip, grad_weight.to(weight.dtype)

import torch
from torch import Tensor

from fapr_fast.ops.cpu.native import elements, kernels, view
from fapr_kernels.layout import empty_as, format_of


def forward(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    y, statistics = empty_as(x), x.new_empty(x.shape[0], groups, 2, dtype=torch.float32)
    x, weight, bias = x.contiguous(memory_format=format_of(x)), weight.contiguous(), bias.contiguous()
    parameters = elements(weight), elements(bias)
    kernels.group_norm_gelu(view(x), groups, *parameters, eps, view(y), elements(statistics), torch.get_num_threads())
    return y, statistics


def backward(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, statistics: Tensor) -> tuple[Tensor, ...]:
    grad_x = empty_as(x)
    grad_weight, grad_bias = statistics.new_zeros(weight.shape), statistics.new_zeros(bias.shape)
    grad, x = (tensor.to(x.dtype).contiguous(memory_format=format_of(x)) for tensor in (grad, x))
    inputs = weight.contiguous(), bias.contiguous(), statistics.contiguous()
    grads = view(grad_x), elements(grad_weight), elements(grad_bias)
    kernels.group_norm_gelu_backward(
        view(grad), view(x), statistics.shape[1], *map(elements, inputs), *grads, torch.get_num_threads()
    )
    return grad_x, grad_weight.to(weight.dtype), grad_bias.to(bias.dtype)

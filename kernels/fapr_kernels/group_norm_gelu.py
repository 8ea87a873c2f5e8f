"""GroupNorm-GELU of a contiguous or channels-last tensor."""

import torch
from torch import Tensor

from fapr_kernels.common import on_input_device
from fapr_kernels.layout import empty_as, format_of
from fapr_kernels.norm import activate, activate_backward, summarise, tabulate


def _maps(tensor: Tensor, memory_format: torch.memory_format) -> Tensor:
    return tensor.contiguous(memory_format=memory_format).permute(0, 2, 3, 1).unsqueeze(1)


@on_input_device
def forward(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    maps, planar = _maps(x, format_of(x)), format_of(x) == torch.contiguous_format
    statistics = x.new_empty(len(x), groups, 2, dtype=torch.float32)
    table = tabulate(summarise(maps, planar), groups, [weight.contiguous()], [bias.contiguous()], eps, statistics)
    return activate(maps, table, empty_as(x), planar), statistics


@on_input_device
def backward(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, statistics: Tensor) -> tuple[Tensor, ...]:
    memory_format, groups, grad_x = format_of(x), statistics.shape[1], empty_as(x)
    mean, scale = statistics.repeat_interleave(len(weight) // groups, 1).unbind(2)
    table = torch.stack([mean, scale, weight.expand_as(mean), bias.expand_as(mean)], 1)
    planar = memory_format == torch.contiguous_format
    sums = activate_backward(_maps(grad, memory_format), _maps(x, memory_format), table, groups, grad_x, planar=planar)
    return grad_x, sums[:, 1].sum(0).to(weight.dtype), sums[:, 0].sum(0).to(bias.dtype)

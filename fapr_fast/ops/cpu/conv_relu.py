import torch
from torch import Tensor

from fapr_fast.ops.cpu.native import elements, kernels, view
from fapr_kernels.layout import empty_as


def forward(x: Tensor, weight: Tensor, scale: Tensor, shift: Tensor, residual: Tensor | None) -> Tensor:
    y = empty_as(x, (x.shape[0], weight.shape[0], *x.shape[2:]))
    parameters = weight.contiguous(), scale.contiguous(), shift.contiguous()
    kernels.conv_relu(view(x), *map(elements, parameters), view(residual), view(y), torch.get_num_threads())
    return y

import torch
from torch import Tensor

from fapr_fast.ops.cpu.native import elements, kernels, view


def forward(x: Tensor, *weights: Tensor) -> Tensor:
    x, dense = x.contiguous(memory_format=torch.channels_last), [weight.contiguous() for weight in weights]
    y = torch.empty_like(x, memory_format=torch.channels_last)
    kernels.kan_round(view(x), list(map(elements, dense)), view(y), torch.get_num_threads())
    return y

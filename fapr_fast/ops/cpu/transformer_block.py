import torch
from torch import Tensor

from fapr_fast.ops.cpu.native import elements, kernels
from fapr_fast.ops.transformer_block import EPS


def forward(tokens: Tensor, attention: list[Tensor], mlp: list[Tensor]) -> Tensor:
    x, *dense = (tensor.contiguous() for tensor in (tokens, *attention, *mlp))
    y = x.new_empty(x.shape)
    kernels.transformer_block(elements(x), *x.shape, [*map(elements, dense)], EPS, elements(y), torch.get_num_threads())
    return y

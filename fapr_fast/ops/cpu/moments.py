import torch
from torch import Tensor

from fapr_fast.ops.cpu.native import elements, kernels, view


def forward(mask: Tensor) -> Tensor:
    means = mask.new_empty(mask.shape[0], 3, dtype=torch.float32)
    kernels.moments(view(mask), elements(means), torch.get_num_threads())
    return means

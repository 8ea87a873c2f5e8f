import torch
from torch import Tensor

from fapr_fast.ops.cpu.native import elements, kernels, view


def forward(mask: Tensor, radius: int) -> Tensor:
    batch, _, height, width = mask.shape
    maps = mask.new_empty(batch, 4, height, width)
    kernels.context(view(mask), radius, view(maps), torch.get_num_threads())
    return maps


def backward(grad: Tensor, mask: Tensor, radius: int) -> Tensor:
    return spread(grad, mask, radius, grad[:, 3].mean((1, 2), dtype=torch.float32))


def spread(grad: Tensor, mask: Tensor, radius: int, area_grad: Tensor) -> Tensor:
    """The mask's gradient from the first three maps, plus each sample's `area_grad` at every pixel."""
    grad_mask = mask.new_empty(mask.shape)
    kernels.context_backward(
        view(grad), view(mask), radius, elements(area_grad), view(grad_mask), torch.get_num_threads()
    )
    return grad_mask

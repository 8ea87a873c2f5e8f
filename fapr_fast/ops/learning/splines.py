"""U-KAN's splines and their gradient in one pass each, where autograd would keep ten tensors of the result's size."""

from typing import Any

import torch
from torch import Tensor

from fapr_fast.ops.learning.native import stored

SPLINES = 8
KNOT_STEP = 0.4


def cubic_splines(x: Tensor) -> Tensor:
    """(...) -> (..., 8). On uniform knots, every B-spline is the same bump, moved to its own peak."""
    peaks = torch.arange(SPLINES, dtype=x.dtype, device=x.device) - (SPLINES - 1) / 2
    outer = (2 - ((x / KNOT_STEP).unsqueeze(-1) - peaks).abs()).relu()
    inner = (outer - 1).relu()
    return (outer * outer * outer - 4 * inner * inner * inner) / 6


class Splines(torch.autograd.Function):
    """`cubic_splines(x).mT`, for a tensor that the kernels take."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        from fapr_fast.ops.cpu.native import elements, kernels

        ctx.save_for_backward(x)
        x, channels = x.contiguous(), x.shape[-1]
        basis = x.new_empty(*x.shape[:-1], SPLINES, channels)
        kernels.splines(elements(x), x.numel() // channels, channels, elements(basis), torch.get_num_threads())
        return basis

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        from fapr_fast.ops.cpu.native import elements, kernels

        (x,) = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative
            return torch.autograd.grad(cubic_splines(x).mT, x, grad, create_graph=True)[0]
        x, grad = x.contiguous(), stored(grad).contiguous()
        grad_x, shape = torch.empty_like(x), (x.numel() // x.shape[-1], x.shape[-1])
        kernels.splines_backward(elements(grad), elements(x), *shape, elements(grad_x), torch.get_num_threads())
        return grad_x

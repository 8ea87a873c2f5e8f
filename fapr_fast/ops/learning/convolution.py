"""A network's 3x3 convolutions and their gradients, by the Winograd kernels of the specialists' decoders."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

from fapr_fast.ops.learning.native import stored, takes
from fapr_kernels.layout import empty_as, format_of

PLAIN = ((1, 1), (1, 1), (1, 1), 1)  # the stride, padding, dilation and groups, as `nn.Conv2d` passes them


class Conv3x3(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        from fapr_fast.ops.cpu.native import elements, kernels, view

        ctx.save_for_backward(x, weight)
        # As in PyTorch, either operand can make the result channels-last.
        like = weight if format_of(weight) == torch.channels_last else x
        y, weight = empty_as(like, (len(x), len(weight), *x.shape[2:])), weight.contiguous()
        kernels.conv3x3(view(x), elements(weight), view(y), torch.get_num_threads())
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor]:
        from fapr_fast.ops.cpu.native import elements, kernels, view

        x, weight = ctx.saved_tensors
        grad, weight = stored(grad), weight.contiguous()
        grad_x, grad_weight = empty_as(x) if ctx.needs_input_grad[0] else None, torch.zeros_like(weight)
        grads = view(grad_x), elements(grad_weight)
        kernels.conv3x3_backward(view(grad), view(x), elements(weight), *grads, torch.get_num_threads())
        return grad_x, grad_weight


def suits(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> bool:
    if geometry != PLAIN or x.dim() != 4 or weight.shape[1:] != (x.shape[1], 3, 3):
        return False
    fits = bias is None or (bias.shape, bias.dtype) == (weight.shape[:1], weight.dtype)
    return fits and takes(x, weight) and not torch.is_autocast_enabled("cpu")


class FastConvolutions(TorchFunctionMode):
    """Within the block, the convolutions that suit the kernels run on them, whatever network they are in.

    Under autocast PyTorch's own stay, since they compute in bf16.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is not torch.conv2d or kwargs or len(args) < 3 or not suits(*args):
            return function(*args, **kwargs or {})
        x, weight, bias = args[:3]
        y = Conv3x3.apply(x, weight)
        return y if bias is None else y.add_(bias.view(len(weight), 1, 1))

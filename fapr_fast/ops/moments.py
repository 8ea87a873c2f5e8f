"""The three means of a mask that the routers and the context read."""

from typing import Any

import torch
from torch import Tensor

from fapr_fast.ops.backends import runs_definition
from fapr_fast.ops.checks import check_maps
from fapr_fast.ops.context import uncertainty
from fapr_fast.ops.registry import Kernel, differentiate


def definition(mask: Tensor) -> Tensor:
    mask = mask.to(torch.promote_types(mask.dtype, torch.float32))
    return torch.stack([term.mean((1, 2, 3)) for term in (mask, mask * mask, uncertainty(mask))], 1)


def _check(mask: Tensor) -> None:
    check_maps("mask", mask, 1)


def moments(mask: Tensor) -> Tensor:
    """(N, 1, H, W) -> (N, 3), at least FP32: the means of the mask, its square and its uncertainty."""
    _check(mask)
    return definition(mask) if runs_definition(mask, "moments") else _forward(mask)


_forward = Kernel(
    "moments(Tensor mask) -> Tensor", lambda mask: mask.new_empty(mask.shape[0], 3, dtype=torch.float32), _check
)


def _gradient(ctx: Any, grad: Tensor) -> Tensor:
    (mask,) = ctx.saved_tensors
    area, square, doubt = (grad / (mask.shape[2] * mask.shape[3]))[..., None, None, None].unbind(1)
    return torch.addcmul(area, mask, 2 * square).addcmul_((mask - 0.5).sign(), -2 * doubt).to(mask.dtype)


differentiate(_forward, lambda ctx, inputs, output: ctx.save_for_backward(*inputs), _gradient)

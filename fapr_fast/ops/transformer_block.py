"""One block of a vision transformer, which is most of the time that the second reader takes."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fapr_fast.ops.checks import autocast_dtype, check_float, check_parameters
from fapr_fast.ops.conv_relu import suits_fp32_kernel
from fapr_fast.ops.registry import Kernel

HEAD_WIDTH = 64
EPS = 1e-6


def definition(tokens: Tensor, attention: list[Tensor], mlp: list[Tensor]) -> Tensor:
    return _add_branch(_add_branch(tokens, attention, _attention), mlp, F.gelu)


def _add_branch(tokens: Tensor, weights: list[Tensor], middle: Callable[[Tensor], Tensor]) -> Tensor:
    norm_weight, norm_bias, in_weight, in_bias, out_weight, out_bias, gain = weights
    normalised = F.layer_norm(tokens, gain.shape, norm_weight, norm_bias, EPS)
    return torch.addcmul(tokens, gain, F.linear(middle(F.linear(normalised, in_weight, in_bias)), out_weight, out_bias))


def _attention(qkv: Tensor) -> Tensor:
    query, key, value = qkv.unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4).unbind()
    if query.is_cpu and query.requires_grad:  # the fused backward pass is several times slower there
        heads = (query * HEAD_WIDTH**-0.5 @ key.transpose(2, 3)).softmax(3) @ value
    else:
        heads = F.scaled_dot_product_attention(query, key, value)
    return heads.transpose(1, 2).flatten(2)


def branch_shapes(width: int) -> list[list[tuple[int, ...]]]:
    """Of attention, then of the MLP: the weight and bias of a LayerNorm and of two linear layers, then a gain."""
    return [
        [(width,), (width,), (made, width), (made,), (width, read), (width,), (width,)]
        for made, read in ((3 * width, width), (4 * width, 4 * width))
    ]


def transformer_block(tokens: Tensor, attention: list[Tensor], mlp: list[Tensor]) -> Tensor:
    """Adds attention, and then an MLP, to (N, tokens, width). The kernel is for FP32 inference."""
    check_float("tokens", tokens)
    if tokens.dim() != 3 or tokens.shape[2] % HEAD_WIDTH:
        raise ValueError(f"tokens must have shape (N, T, a multiple of {HEAD_WIDTH}), got {tuple(tokens.shape)}")
    if autocast_dtype(tokens) is not None or not suits_fp32_kernel(tokens, *attention, *mlp):
        return definition(tokens, attention, mlp)
    for name, weights, shapes in zip(
        ("attention", "mlp"), (attention, mlp), branch_shapes(tokens.shape[2]), strict=True
    ):
        check_parameters(name, weights, shapes, tokens)
    return _forward(tokens, attention, mlp)


_forward = Kernel(
    "transformer_block(Tensor tokens, Tensor[] attention, Tensor[] mlp) -> Tensor",
    lambda tokens, *branches: tokens.new_empty(tokens.shape),
)

"""One block of a vision transformer, which is most of the time that the second reader takes."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fapr_fast.ops.frozen import native
from fapr_fast.ops.frozen.native import Format, announced, current_format, dense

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


class TransformerBlock:
    """Adds attention, and then an MLP, to (N, tokens, width). It packs its weights in the current precision."""

    def __init__(self, attention: list[Tensor], mlp: list[Tensor]) -> None:
        self.width = len(attention[0])
        if self.width % HEAD_WIDTH or not self.width:
            raise ValueError(f"the width must be a multiple of {HEAD_WIDTH}, got {self.width}")
        branches = list(map(_with_gain_folded, ("attention", "mlp"), (attention, mlp), branch_shapes(self.width)))
        addresses = ([tensor.data_ptr() for tensor in branch] for branch in branches)
        self.packed = native.kernels.TransformerBlock(current_format(Format.INT8), self.width, *addresses, EPS)

    def __call__(self, tokens: Tensor) -> Tensor:
        x = dense("tokens", tokens, (batch := len(tokens), count := tokens.shape[1], self.width))
        y = x.new_empty(x.shape)
        self.packed.run(x.data_ptr(), batch, count, y.data_ptr(), torch.get_num_threads())
        return announced(y, y.numel() * (12 * self.width + 2 * count))


def _with_gain_folded(name: str, weights: list[Tensor], shapes: list[tuple[int, ...]]) -> list[Tensor]:
    pairs = enumerate(zip(weights, shapes, strict=True))
    *first, weight, bias, gain = (dense(f"parameter {index} of {name}", *pair) for index, pair in pairs)
    return [*first, weight * gain[:, None], bias * gain]


def join_normalised(sources: list[Tensor], eps: float = 1e-5) -> Tensor:
    """Each (N, tokens, width) through a LayerNorm without weights, side by side."""
    batch, count, width = shape = sources[0].shape
    if not native.takes(*sources) or width % HEAD_WIDTH:
        return torch.cat([F.layer_norm(tokens, (width,), eps=eps) for tokens in sources], 2)
    sources = [dense("tokens", tokens, shape) for tokens in sources]
    y, addresses = sources[0].new_empty(batch, count, len(sources) * width), list(map(Tensor.data_ptr, sources))
    native.kernels.join_normalised(addresses, batch * count, width, eps, y.data_ptr(), torch.get_num_threads())
    return y

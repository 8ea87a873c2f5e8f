"""BatchNorm in eval mode, as part of the convolution before it."""

from typing import Any

from torch import Tensor


def fold_batch_norm(
    weight: Tensor,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    gain: Tensor | None,
    shift: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """The weight and bias of the one convolution that gives the same."""
    scale = (variance + eps).rsqrt() * (1 if gain is None else gain)
    offset = (-mean if bias is None else bias - mean) * scale
    return weight * scale.view(-1, 1, 1, 1), offset if shift is None else offset + shift


def folded(conv: Any, norm: Any = None) -> tuple[Tensor, Any]:
    """The same, of an `nn.Conv2d` and an `nn.BatchNorm2d`."""
    if norm is None:
        return conv.weight, conv.bias
    return fold_batch_norm(
        conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.eps
    )

"""BatchNorm in eval mode, as a scale and a shift of the convolution before it."""

from torch import Tensor


def fold_batch_norm(
    conv_bias: Tensor | None, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """`scale` and `shift` such that `batch_norm(y + conv_bias) == y * scale + shift`."""
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (-mean if conv_bias is None else conv_bias - mean) * scale
    return scale, shift if bias is None else shift + bias

"""Whole decoders, from a feature pyramid to one logit a pixel.

A decoder's parameters are a flat list. For each level, coarse to fine, it has twice a 3x3 weight, a norm
weight and a norm bias; the 1x1 weight and bias come last.
"""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fapr_fast.ops.backends import launcher, runs_definition
from fapr_fast.ops.checks import autocast_dtype, check_parameters, needs_gradient
from fapr_fast.ops.group_norm_gelu import definition as group_norm_gelu
from fapr_fast.ops.registry import Kernel, differentiate
from fapr_fast.ops.upsample_conv import definition as upsample_conv
from fapr_kernels.layout import empty_as


def definition(features: Sequence[Tensor], parameters: Sequence[Tensor], size: tuple[int, int], groups: int) -> Tensor:
    x = features[-1]
    for level, skip in enumerate([*features[-2::-1], None]):
        conv1, scale1, shift1, conv2, scale2, shift2 = parameters[6 * level : 6 * level + 6]
        x = group_norm_gelu(upsample_conv(x, skip, conv1, size if skip is None else None), groups, scale1, shift1)
        x = group_norm_gelu(F.conv2d(x, conv2, padding=1), groups, scale2, shift2)
    return F.conv2d(x, parameters[-2], parameters[-1])


def decode(
    features: Sequence[Tensor], decoders: Sequence[Sequence[Tensor]], size: tuple[int, int], groups: int
) -> Sequence[Tensor]:
    """The (N, 1, *size) logits of each of several decoders of one shape. `features` are finest first."""
    if runs_definition(features[0]):
        return [definition(features, parameters, size, groups) for parameters in decoders]
    shapes = _shapes_for(features, [weight.shape[0] for weight in decoders[0][:-2:6]])
    for decoder in decoders:
        check_parameters("a decoder", decoder, shapes, features[0])
    parameters = [parameter for decoder in decoders for parameter in decoder]
    keep = needs_gradient(*parameters, *features)
    precision = autocast_dtype(features[0]) or features[0].dtype
    return _forward(list(features), parameters, *size, groups, precision, keep)[0].unbind()


def _shapes_for(features: Sequence[Tensor], widths: Sequence[int]) -> list[tuple[int, ...]]:
    """The shapes of a decoder's parameters."""
    if len(features) != len(widths):
        raise ValueError(f"the decoder has {len(widths)} levels, but there are {len(features)} features")
    below, *skips = [feature.shape[1] for feature in features[::-1]]
    shapes: list[tuple[int, ...]] = []
    for skip, width in zip([*skips, 0], widths, strict=True):
        shapes += [(width, below + skip, 3, 3), (width,), (width,), (width, width, 3, 3), (width,), (width,)]
        below = width
    return [*shapes, (1, below, 1, 1), (1,)]


def _fake(features: list[Tensor], *rest: Any) -> list[Tensor]:
    return launcher("decode", features[0].device.type).empty_results(features, *rest)


def _fake_backward(grad: Tensor, features: list[Tensor], parameters: list[Tensor], *rest: Any) -> list[Tensor]:
    feature_grads = [empty_as(feature) for feature in features] if rest[-1] else []
    return [parameter.new_empty(parameter.shape) for parameter in parameters] + feature_grads


# Returns the FP32 logits (decoders, N, 1, H, W) and, with `keep`, what the back end saves for its backward.
# `precision` is the least that the arithmetic may have; each input may have any kernel dtype.
_forward = Kernel(
    "decode(Tensor[] features, Tensor[] parameters, SymInt height, SymInt width, int groups,"
    " ScalarType precision, bool keep) -> Tensor[]",
    _fake,
)
# Returns the parameters' gradients and, with `for_features`, the features'.
_backward = Kernel(
    "decode_backward(Tensor grad, Tensor[] features, Tensor[] parameters, Tensor[] saved, int groups,"
    " ScalarType precision, bool for_features) -> Tensor[]",
    _fake_backward,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    features, parameters, _, _, ctx.groups, ctx.precision, _ = inputs
    ctx.counts = len(features), len(parameters)
    ctx.for_features = any(feature.requires_grad for feature in features)
    ctx.save_for_backward(*features, *parameters, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    # Otherwise autograd fills a tensor of zeros for everything that was saved.
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    levels, count = ctx.counts
    tensors = list(ctx.saved_tensors)
    features, parameters, saved = (
        tensors[:levels],
        tensors[levels : levels + count],
        tensors[levels + count :],
    )
    results = _backward(grads[0], features, parameters, saved, ctx.groups, ctx.precision, ctx.for_features)
    return results[count:] or [None] * levels, results[:count], None, None, None, None, None


differentiate(_forward, _save, _gradients)

"""Whole decoders, from a feature pyramid to one logit a pixel.

A decoder's parameters are a flat list. For each level, coarse to fine, it has twice a 3x3 weight, a norm
weight and a norm bias; the 1x1 weight and bias come last.
"""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fapr_fast.ops.backends import KERNEL_DTYPES, launcher, runs_definition
from fapr_fast.ops.checks import (
    autocast_dtype,
    check_companion,
    check_count,
    check_maps,
    check_parameters,
    half_size,
    needs_gradient,
)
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
    if runs_definition(features[0], "decode"):
        return [definition(features, parameters, size, groups) for parameters in decoders]
    parameters = [parameter for decoder in decoders for parameter in decoder]
    _check(features, parameters, *size, groups, features[0].dtype)
    keep = needs_gradient(*parameters, *features)
    precision = autocast_dtype(features[0]) or features[0].dtype
    return _forward(list(features), parameters, *size, groups, precision, keep)[0].unbind()


def parameter_shapes(channels: Sequence[int], widths: Sequence[int]) -> list[tuple[int, ...]]:
    below, *skips = channels[::-1]
    shapes: list[tuple[int, ...]] = []
    for skip, width in zip([*skips, 0], widths, strict=True):
        shapes += [(width, below + skip, 3, 3), (width,), (width,), (width, width, 3, 3), (width,), (width,)]
        below = width
    return [*shapes, (1, below, 1, 1), (1,)]


def _check(
    features: Sequence[Tensor], parameters: list[Tensor], height: int, width: int, groups: int, *options: Any
) -> None:
    each = 6 * len(features) + 2
    if not features or not parameters or len(parameters) % each:
        raise ValueError(f"decoders of {len(features)} features cannot have {len(parameters)} parameters")
    if options[0] not in KERNEL_DTYPES:
        raise TypeError(f"precision must be one of the kernels' dtypes, got {options[0]}")
    check_count("groups", groups, 1)
    first = features[0]
    for index, feature in enumerate(features):
        height, width = half_size(height), half_size(width)
        check_maps("a feature", feature)
        check_companion(f"features[{index}]", feature, (first.shape[0], feature.shape[1], height, width), first, True)
    widths = [scale.numel() for scale in parameters[1 : each - 2 : 6]]
    if any(count == 0 or count % groups for count in widths):
        raise ValueError(f"a decoder's widths must be multiples of the {groups} groups, got {widths}")
    shapes = parameter_shapes([feature.shape[1] for feature in features], widths)
    check_parameters("the decoders", parameters, shapes * (len(parameters) // each), first)


def _check_backward(
    grad: Tensor, features: list[Tensor], parameters: list[Tensor], saved: list[Tensor], *options: Any
) -> None:
    if grad.dim() != 5:
        raise ValueError(f"grad must have shape (decoders, N, 1, H, W), got {tuple(grad.shape)}")
    _check(features, parameters, grad.shape[3], grad.shape[4], *options)
    first, settings = features[0], (*grad.shape[3:], *options[:2], True)
    logits, *kept = launcher("decode", first.device.type).empty_results(
        [first.to("meta"), *features[1:]], parameters, *settings
    )
    check_companion("grad", grad, logits.shape, first, mixed=True)
    given = [(tensor.shape, tensor.dtype, tensor.device, tensor.is_contiguous()) for tensor in saved]
    if given != [(tensor.shape, tensor.dtype, first.device, True) for tensor in kept]:
        raise ValueError("saved must be what the forward op kept for the same arguments")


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
    _check,
)
# Returns the parameters' gradients and, with `for_features`, the features'.
_backward = Kernel(
    "decode_backward(Tensor grad, Tensor[] features, Tensor[] parameters, Tensor[] saved, int groups,"
    " ScalarType precision, bool for_features) -> Tensor[]",
    _fake_backward,
    _check_backward,
).overload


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
    features, parameters, saved = tensors[:levels], tensors[levels : levels + count], tensors[levels + count :]
    results = _backward(grads[0], features, parameters, saved, ctx.groups, ctx.precision, ctx.for_features)
    return results[count:] or [None] * levels, results[:count], None, None, None, None, None


differentiate(_forward, _save, _gradients)

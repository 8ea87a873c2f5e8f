"""Several decoders of one shape, run as one batch. Training keeps only each convolution's output."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fapr_kernels.common import alike, on_input_device
from fapr_kernels.conv import weight_gradient
from fapr_kernels.norm import activate, activate_backward, project, tabulate
from fapr_kernels.strips import conv3x3
from fapr_kernels.transpose import from_maps, to_maps
from fapr_kernels.upsample_conv import doubled_conv, doubled_conv_backward, skip_conv
from fapr_kernels.weights import pack, total_into

# Inference takes the two finest levels, which hold most of the memory, this many pixels at a time.
PIXELS_AT_ONCE = 2**19


class Level(NamedTuple):
    """Each field has one tensor per decoder."""

    conv1: Sequence[Tensor]
    scale1: Sequence[Tensor]
    shift1: Sequence[Tensor]
    conv2: Sequence[Tensor]
    scale2: Sequence[Tensor]
    shift2: Sequence[Tensor]


def _split(parameters: Sequence[Tensor], depth: int) -> tuple[list[Level], Sequence[Tensor], Sequence[Tensor]]:
    """The levels, coarse to fine, then the 1x1 weights and biases."""
    each = 6 * depth + 2
    slots = [parameters[slot::each] for slot in range(each)]
    return [Level(*slots[6 * level : 6 * level + 6]) for level in range(depth)], slots[-2], slots[-1]


def _interleaved(*slots: Sequence[Tensor]) -> list[Tensor]:
    return [tensor for decoder in zip(*slots, strict=True) for tensor in decoder]


def empty_results(
    features: list[Tensor],
    parameters: list[Tensor],
    height: int,
    width: int,
    groups: int,
    precision: torch.dtype,
    keep: bool,
) -> list[Tensor]:
    levels, projections, _ = _split(parameters, len(features))
    new, batch, decoders = features[0].new_empty, features[0].shape[0], len(projections)
    results = [new(decoders, batch, 1, height, width, dtype=torch.float32)]
    sizes = [*(skip.shape[2:] for skip in features[-2::-1]), (height, width)]
    for level, size in zip(levels, sizes, strict=True):
        channels = level.conv1[0].shape[0]
        for _ in range(2 * keep):
            results.append(new(batch, decoders, *size, channels, dtype=precision))
            results.append(new(batch * decoders, 4, channels, dtype=torch.float32))
    return results


@on_input_device
def forward(
    features: list[Tensor],
    parameters: list[Tensor],
    height: int,
    width: int,
    groups: int,
    precision: torch.dtype,
    keep: bool,
) -> list[Tensor]:
    levels, projections, biases = _split(alike(parameters), len(features))
    batch, last = len(features[0]), len(levels) - 1
    logits = features[0].new_empty(len(projections), batch, 1, height, width, dtype=torch.float32)
    saved: list[Tensor] = []

    def activated(y: Tensor, table: Tensor) -> Tensor:
        return activate(y, table, torch.empty_like(y) if keep else y)

    def tabulated(y: Tensor, partials: Tensor | None, scale: Sequence[Tensor], shift: Sequence[Tensor]) -> Tensor:
        assert partials is not None
        table = tabulate(partials, groups, scale, shift)
        saved.extend([y, table] if keep else [])
        return table

    def descend(x: Tensor, indices: range, rows: slice) -> Tensor:
        # `x` is rebound at each step, so that each map is freed as soon as it has been read.
        for index in indices:
            level = levels[index]
            first, second = pack([level.conv1, level.conv2], precision)
            of_skip = None if index == last else skip_conv(features[last - 1 - index][rows], first)
            x, partials = doubled_conv(x, first, of_skip, (height, width), True)
            del first, of_skip
            x = activated(x, tabulated(x, partials, level.scale1, level.shift1))
            x, partials = conv3x3(x, second, 1, True)
            table = tabulated(x, partials, level.scale2, level.shift2)
            if index == last:
                project(x, table, projections, biases, logits[:, rows])
            else:
                x = activated(x, table)
        return x

    at_once = max(1, PIXELS_AT_ONCE // (height * width))
    whole = len(levels) if keep or batch <= at_once else max(0, last - 1)
    coarse = descend(to_maps(features[-1], precision), range(whole), slice(None))
    for start in range(0, batch if whole < len(levels) else 0, at_once):
        rows = slice(start, start + at_once)
        descend(coarse[rows], range(whole, len(levels)), rows)
    return [logits, *saved]


@on_input_device
def backward(
    grad: Tensor,
    features: list[Tensor],
    parameters: list[Tensor],
    saved: list[Tensor],
    groups: int,
    precision: torch.dtype,
    for_features: bool,
) -> list[Tensor]:
    dense = alike(parameters)
    totals = [parameter.new_empty(parameter.shape) for parameter in dense]
    levels, projections, _ = _split(dense, len(features))
    level_totals, projection_totals, bias_totals = _split(totals, len(features))
    grad = grad.transpose(0, 1).contiguous()
    last, feature_grads = len(levels) - 1, []
    total_into(bias_totals, grad.sum((3, 4)))
    for index in range(last, -1, -1):
        total, (y1, table1, y2, table2) = level_totals[index], saved[4 * index : 4 * index + 4]
        if index == last:
            grad, of_logits = torch.empty_like(y2), grad
            sums = activate_backward(of_logits, y2, table2, groups, grad, tuple(projections))
            total_into(_interleaved(total.shift2, total.scale2, projection_totals), sums)
        else:
            sums = activate_backward(grad, y2, table2, groups, grad)
            total_into(_interleaved(total.shift2, total.scale2), sums)

        first, second = pack([levels[index].conv1, levels[index].conv2], precision, True)
        of_y2, grad, x = grad, conv3x3(grad, second, -1).maps, torch.empty_like(y1)
        sums = activate_backward(grad, y1, table1, groups, grad, activated=x)
        weight_gradient(total.conv2, of_y2, x, -1)
        total_into(_interleaved(total.shift1, total.scale1), sums)
        del of_y2, x

        below = saved[4 * index - 2 : 4 * index]
        x = activate(below[0], below[1], torch.empty_like(below[0])) if index else to_maps(features[-1], precision)
        skip = None if index == last else to_maps(features[last - 1 - index], precision)
        grad, of_skip = doubled_conv_backward(grad, x, skip, first, total.conv1, for_features)
        del x
        if of_skip is not None:
            feature_grads.append(from_maps(of_skip, features[last - 1 - index]))
    if for_features:
        feature_grads.append(from_maps(grad, features[-1]))
    return [total.to(parameter.dtype) for total, parameter in zip(totals, parameters, strict=True)] + feature_grads

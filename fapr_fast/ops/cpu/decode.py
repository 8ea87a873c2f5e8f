"""The decoders run one after another, so that only one's activations exist at a time. The arithmetic is FP32."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fapr_fast.ops.cpu.native import NOTHING, elements, kernels, view
from fapr_kernels.layout import empty_as


def _per_decoder(tensors: list[Tensor], levels: int) -> list[list[Tensor]]:
    count = 6 * levels + 2
    return [tensors[start : start + count] for start in range(0, len(tensors), count)]


def _widths(parameters: list[Tensor], levels: int) -> list[int]:
    return [parameters[6 * level].shape[0] for level in range(levels)]


def _described(parameters: list[Tensor], levels: int) -> Iterator[list[tuple[int, int]]]:
    for decoder in _per_decoder(parameters, levels):
        dense = [parameter.contiguous() for parameter in decoder]
        yield [*map(elements, dense)]


def empty_results(
    features: list[Tensor],
    parameters: list[Tensor],
    height: int,
    width: int,
    groups: int,
    precision: torch.dtype,
    keep: bool,
) -> list[Tensor]:
    levels, batch = len(features), features[0].shape[0]
    decoders = len(_per_decoder(parameters, levels))
    results = [features[0].new_empty(decoders, batch, 1, height, width, dtype=torch.float32)]
    if keep:
        pixels = [feature.shape[2] * feature.shape[3] for feature in features[-2::-1]] + [height * width]
        padded = [-(-count // kernels.LANES) * kernels.LANES for count in _widths(parameters, levels)]
        floats = sum(2 * (channels * count + 2 * groups) for channels, count in zip(padded, pixels, strict=True))
        results += [results[0].new_empty(batch * floats) for _ in range(decoders)]
    return results


def forward(
    features: list[Tensor],
    parameters: list[Tensor],
    height: int,
    width: int,
    groups: int,
    precision: torch.dtype,
    keep: bool,
) -> list[Tensor]:
    logits, *saved = results = empty_results(features, parameters, height, width, groups, precision, keep)
    views, widths = [*map(view, features)], _widths(parameters, len(features))
    for index, decoder in enumerate(_described(parameters, len(features))):
        kept = elements(saved[index]) if keep else NOTHING
        kernels.decode(views, decoder, widths, groups, view(logits[index]), kept, torch.get_num_threads())
    return results


def backward(
    grad: Tensor,
    features: list[Tensor],
    parameters: list[Tensor],
    saved: list[Tensor],
    groups: int,
    precision: torch.dtype,
    for_features: bool,
) -> list[Tensor]:
    levels, grad = len(features), grad.float().contiguous()
    views, widths = [*map(view, features)], _widths(parameters, levels)
    parameter_grads = [grad.new_zeros(parameter.shape) for parameter in parameters]
    feature_grads: list[Tensor] = []
    for index, decoder in enumerate(_described(parameters, levels)):
        own = [empty_as(feature) for feature in features] if for_features else []
        grads = [*map(elements, _per_decoder(parameter_grads, levels)[index])], [*map(view, own)]
        kernels.decode_backward(
            view(grad[index]), views, decoder, widths, groups, elements(saved[index]), *grads, torch.get_num_threads()
        )
        feature_grads = [*map(Tensor.add_, own, feature_grads)] if index else own
    return [result.to(tensor.dtype) for result, tensor in zip(parameter_grads, parameters, strict=True)] + feature_grads

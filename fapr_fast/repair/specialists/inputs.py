"""What `Repair` accepts."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fapr_fast.ops.backends import launcher, runs_triton
from fapr_fast.ops.checks import check_companion, check_maps, check_memory, half_size
from fapr_fast.ops.registry import define_check


def check_shapes(
    probability: Tensor,
    features: Sequence[Tensor],
    missed: Tensor | None,
    channels: Sequence[int],
    weight: Tensor,
) -> None:
    check_maps("probability", probability, 1)
    check_companion("the repair's weight", weight, weight.shape, probability)
    if isinstance(features, Tensor) or len(features) != len(channels):
        raise ValueError(f"features must be a sequence of {len(channels)} tensors, with channels {channels}")
    batch, _, height, width = probability.shape
    for index, (feature, count) in enumerate(zip(features, channels, strict=True)):
        height, width = half_size(height), half_size(width)
        check_companion(f"features[{index}]", feature, (batch, count, height, width), probability)
    if missed is None:
        return
    if not isinstance(missed, Tensor) or missed.dtype != torch.bool:
        raise TypeError(f"missed must be a tensor of dtype bool, got {getattr(missed, 'dtype', type(missed))}")
    if missed.shape != (batch,):
        raise ValueError(f"missed must have shape ({batch},), got {tuple(missed.shape)}")


def with_checked_values[Result](
    run: Callable[..., Result], probability: Tensor, features: Sequence[Tensor], *rest: Any
) -> Result:
    """The result of `run`, provided that `probability` lies in [0, 1] and the features are finite."""
    if torch.compiler.is_compiling() or not runs_triton(probability, "screen"):
        return run(_checked(probability, list(features)), features, *rest)
    _check_memory(probability, *features)
    # Waiting for the check before queueing the work would leave the GPU idle. No kernel's addresses depend on values.
    alarm = _alarm(probability.device, threading.get_ident())
    launcher("screen", probability.device.type).forward([probability, *features], alarm)
    screened = torch.cuda.current_stream(probability.device.index).record_event() if probability.is_cuda else None
    result = run(probability, features, *rest)
    if screened is not None:
        screened.synchronize()
    if alarm.item():
        alarm.zero_()
        _check_values(probability, features)
    return result


@functools.lru_cache(64)
@torch.inference_mode(False)
def _alarm(device: torch.device, thread: int) -> Tensor:
    """A flag in host memory that the device can set."""
    return torch.zeros((), dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")


def _check_memory(*inputs: Tensor) -> None:
    for tensor in inputs:
        if type(tensor) is Tensor:  # a subclass may keep its values elsewhere
            check_memory("an input", tensor)


def _check_values(probability: Tensor, features: Sequence[Tensor]) -> None:
    if probability.shape[0] == 0 or probability.is_meta:
        return
    _check_memory(probability, *features)
    sums = [feature.detach().sum(dtype=torch.promote_types(feature.dtype, torch.float32)) for feature in features]
    low, high, *totals = torch.stack([*probability.detach().aminmax(), *sums]).tolist()
    if math.isnan(low):
        raise ValueError("probability contains NaN")
    if low < 0 or high > 1:
        raise ValueError(f"probability must lie in [0, 1], got {low:.4g} to {high:.4g}: are these logits?")
    for index, total in enumerate(totals):
        if not math.isfinite(total):
            raise ValueError(f"features[{index}] contains NaN or infinity")


_checked = define_check("checked(Tensor probability, Tensor[] features) -> Tensor", _check_values)

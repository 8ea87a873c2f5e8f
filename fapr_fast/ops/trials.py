"""A small call of each op, compared with its definition. A GPU kernel must pass before its first use on a device."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from fapr_fast import ops
from fapr_fast.ops import backends
from fapr_fast.ops.components import largest_component
from fapr_fast.ops.corrupt import draw_plan
from fapr_fast.ops.decode import decode, parameter_shapes
from fapr_fast.ops.moments import moments
from fapr_fast.ops.route import route
from fapr_fast.ops.stage import head_shapes, stage

# As relative norms, several times what rounding gives. FP32 may be multiplied as TF32.
FP32_TOLERANCE, HALF_TOLERANCE = 0.02, 0.15
_MASK, _HALVED, _SAMPLES = (2, 1, 9, 12), (2, 16, 5, 6), (2,)


def _centred(weights: Sequence[Tensor]) -> list[Tensor]:
    return [weight - 0.5 for weight in weights]


def _alarms(mask: Tensor, feature: Tensor) -> Tensor:
    """Of `screen`, for good values, a bad mask and a bad feature."""
    if not backends.runs_triton(mask, "screen"):
        return torch.tensor([0, 1, 1])
    alarms = torch.zeros(3, dtype=torch.int32, pin_memory=mask.is_cuda)
    for alarm, tensors in zip(alarms, ([mask, feature], [mask + 1, feature], [mask, feature / 0]), strict=True):
        backends.launcher("screen", mask.device.type).forward(tensors, alarm)
    mask.cpu()  # waits for the device
    return alarms


# Each op's call, and the shapes of its tensors, whose values lie in [0, 1].
CALLS: dict[str, tuple[Callable[..., Any], list[tuple[int, ...]]]] = {
    "context": (lambda mask: ops.context(mask), [_MASK]),
    "corrupt": (lambda mask: ops.corrupt(mask), [_MASK]),
    "descriptors": (lambda *masks: ops.descriptors(*masks), [_MASK] * 2),
    "gated_update": (lambda *inputs: ops.gated_update(*inputs), [_MASK] * 3 + [_SAMPLES]),
    "group_norm_gelu": (lambda x, *rest: ops.group_norm_gelu(x, 2, *rest), [_HALVED, (16,), (16,)]),
    "upsample_conv": (lambda *inputs: ops.upsample_conv(*_centred(inputs)), [_HALVED, _MASK, (16, 17, 3, 3)]),
    # The wide level takes the matrix-product kernels, and the narrow one the strips.
    "decode": (
        lambda fine, coarse, *weights: decode([fine, coarse], [_centred(weights)], _MASK[2:], 2),
        [_HALVED, (2, 16, 3, 3), *parameter_shapes((16, 16), (64, 16))],
    ),
    "largest_component": (largest_component, [_MASK]),
    "moments": (moments, [_MASK]),
    "plan": (draw_plan, [_MASK]),
    "route": (
        lambda mask, pooled, *layers: route(mask, pooled, _centred(layers), 1),
        [_MASK, (2, 16), (32, 19), (32,), (2, 32), (2,)],
    ),
    "screen": (_alarms, [_MASK, _HALVED]),
    "stage": (
        lambda mask, area, decoded, gate, *heads: stage(mask, area, decoded, gate, _centred(heads), False, 2),
        [_MASK, _SAMPLES, _MASK, _SAMPLES, *head_shapes(16)],
    ),
}


@functools.cache
def failure(op: str, device: torch.device, dtype: torch.dtype, cast: torch.dtype | None, gradients: bool) -> str | None:
    """What goes wrong when an op runs on this device, under autocast to `cast`. None if nothing does."""
    # A new thread has none of the caller's modes, hooks or streams.
    with ThreadPoolExecutor(1) as pool:
        try:
            error = pool.submit(largest_error, op, device, dtype, cast, gradients).result()
        except torch.OutOfMemoryError:
            raise
        except Exception as cause:  # a driver, a compiler or a broken installation can raise anything
            return f"{type(cause).__name__}: {' '.join(str(cause).split())[:300]}"
    tolerance = FP32_TOLERANCE if dtype == torch.float32 and cast is None else HALF_TOLERANCE
    return None if error <= tolerance else f"it differs from its definition by {error:.2g}"


def largest_error(
    op: str, device: torch.device, dtype: torch.dtype, cast: torch.dtype | None, gradients: bool
) -> float:
    call, shapes = CALLS[op]
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.rand(shape, generator=generator).to(dtype) for shape in shapes]
    with backends.on_trial():
        cast_call = torch.autocast(device.type, cast, enabled=cast is not None)(call)
        actual = _outcome(cast_call, [tensor.to(device) for tensor in inputs], gradients)
    with backends.reference():
        expected = _outcome(call, [tensor.double() for tensor in inputs], gradients)
    errors = [(got - want).norm() / (want.norm() + 1) for got, want in zip(actual, expected, strict=True)]
    return torch.stack(errors).max().item()


def _outcome(call: Callable[..., Any], inputs: list[Tensor], gradients: bool) -> list[Tensor]:
    """The results, and then the inputs' gradients if there are any."""
    # Autograd's own thread for the device may be the one that is waiting for this trial.
    with torch.set_grad_enabled(gradients), torch.autograd.set_multithreading_enabled(False):
        inputs = [tensor.detach().requires_grad_(gradients) for tensor in inputs]
        results = call(*inputs)
        results = [results] if isinstance(results, Tensor) else list(results)
        if results[0].requires_grad:
            results += torch.autograd.grad([result.float().square().sum() for result in results], inputs)
    return [result.detach().cpu().double() for result in results]

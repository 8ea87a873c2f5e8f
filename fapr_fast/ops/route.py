"""The tail router. Only Triton has a kernel for it, without a gradient: on a GPU, its dozen small launches add up."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fapr_fast.ops.backends import choose, runs_triton
from fapr_fast.ops.checks import autocast_dtype, check_maps, check_parameters
from fapr_fast.ops.moments import moments
from fapr_fast.ops.registry import Kernel


def definition(mask: Tensor, pooled: Tensor, layers: list[Tensor], stage: int) -> tuple[Tensor, Tensor, Tensor]:
    area, square, uncertainty = moments(mask).unbind(1)
    # Ours: the mean probability, weighted by itself. It is smooth, and 0 on an empty mask.
    confidence = square / (area + 1e-6)
    summary = torch.stack([confidence, area, uncertainty], 1).to(pooled.dtype)
    logit = F.linear(F.gelu(F.linear(torch.cat([pooled, summary], 1), *layers[:2])), *layers[2:])[:, stage]
    return area, logit, logit.sigmoid()


def route(mask: Tensor, pooled: Tensor, layers: list[Tensor], stage: int) -> tuple[Tensor, Tensor, Tensor]:
    """The mask's area, and the logit and sample gate of a stage (0 or 1). `layers`: weight and bias, twice."""
    if torch.is_grad_enabled() or not runs_triton(mask, "route"):
        return definition(mask, pooled, layers, stage)
    dtype = autocast_dtype(pooled) or pooled.dtype
    _check(mask, pooled, layers, stage, dtype)
    return _forward(mask, pooled, layers, stage, dtype)


def _check(mask: Tensor, pooled: Tensor, layers: list[Tensor], stage: int, dtype: torch.dtype) -> None:
    check_maps("mask", mask, 1)
    if choose(mask.device.type).backend != "triton":
        raise NotImplementedError(f"route has no kernel for {mask.device}")
    if pooled.dim() != 2 or len(layers) != 4 or stage not in (0, 1):
        raise ValueError("route takes pooled features of shape (N, C), 4 layers' tensors, and stage 0 or 1")
    channels, units = pooled.shape[1], max(1, layers[1].numel())
    shapes = [(units, channels + 3), (units,), (2, units), (2,), (mask.shape[0], channels)]
    check_parameters("the tail router", [*layers, pooled], shapes, mask)


_forward = Kernel(
    "route(Tensor mask, Tensor pooled, Tensor[] layers, int stage, ScalarType dtype) -> (Tensor, Tensor, Tensor)",
    lambda mask, pooled, layers, stage, dtype: tuple(
        mask.new_empty(mask.shape[0], dtype=kind) for kind in (torch.float32, dtype, torch.float32)
    ),
    _check,
)

"""The tail router in two launches, for calls that need no gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fapr_kernels.common import gelu, load, on_input_device, power_of_two
from fapr_kernels.moments import PARTS, partial_moments


@triton.jit
def route_kernel(
    parts: tl.tensor,
    pooled: tl.tensor,
    layers: tl.tuple,
    results: tl.tuple,
    STAGE: tl.constexpr,
    C: tl.constexpr,
    UNITS: tl.constexpr,
    BU: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    sample, unit = tl.program_id(0).to(tl.int64), tl.arange(0, BU)
    weights, real = layers[0] + unit * (C + 3), unit < UNITS
    parts += (sample * PARTS + tl.arange(0, PARTS)) * 3
    areas, squares, doubts = tl.load(parts), tl.load(parts + 1), tl.load(parts + 2)
    products = tl.zeros((BU, BC), tl.float32)
    for start in tl.static_range(0, C, BC):
        channel = start + tl.arange(0, BC)[None, :]
        inputs = load(pooled + sample * C + channel, channel < C)
        products += inputs * load(weights[:, None] + channel, real[:, None] & (channel < C))
    area = tl.sum(areas)
    hidden = (
        tl.sum(products, 1) + load(layers[1] + unit, real) + tl.sum(squares) / (area + 1e-6) * load(weights + C, real)
    )
    hidden += area * load(weights + C + 1, real) + tl.sum(doubts) * load(weights + C + 2, real)
    logit = tl.sum(gelu(hidden) * load(layers[2] + STAGE * UNITS + unit, real)) + tl.load(layers[3] + STAGE).to(
        tl.float32
    )
    tl.store(results[0] + sample, area)
    tl.store(results[1] + sample, logit)
    tl.store(results[2] + sample, tl.sigmoid(logit))


@on_input_device
def forward(mask: Tensor, pooled: Tensor, layers: list[Tensor], stage: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """The mask's area, and the stage's logit and sample gate. `layers` holds two weights, each with its bias."""
    (batch, channels), units = pooled.shape, len(layers[1])
    results = tuple(mask.new_empty(batch, dtype=kind) for kind in (torch.float32, dtype, torch.float32))
    dense = tuple(tensor.contiguous() for tensor in layers)
    route_kernel[(batch,)](
        partial_moments(mask.contiguous()),
        pooled.contiguous(),
        dense,
        results,
        stage,
        channels,
        units,
        power_of_two(units),
        256,
        num_warps=8,
    )
    return results

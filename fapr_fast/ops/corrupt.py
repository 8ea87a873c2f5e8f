"""Ground truth, damaged as a segmentation model would damage it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fapr_fast.ops.built import LACKS_EXTENSION
from fapr_fast.ops.checks import check_count
from fapr_fast.ops.mask_extension import (
    MaskKernel,
    check_mask,
    check_masks,
    foreground,
    launch,
    readable,
    runs_definition,
)
from fapr_fast.ops.plan import COLUMNS, DISCS, MODES
from fapr_fast.ops.plan import definition as plain_plan

MAX_RADIUS = 32
MAX_SOFTNESS = 7
MAX_STRENGTH = 100


class Plan(NamedTuple):
    """The drawn parameters: integers, one row a sample."""

    keep: Tensor  # whether the lesion stays
    radius: Tensor  # dilates by a disc; erodes if negative
    softness: Tensor  # radius of the box blur
    doubt: Tensor  # probabilities stay 2 ** -doubt away from 0 and 1
    disc_count: Tensor
    discs: Tensor  # (N, 12, 4): y, x, radius and value, painted in order


def _within_disc(mask: Tensor, radius: Tensor, max_radius: int) -> Tensor:
    rows, far = torch.arange(mask.shape[2], device=mask.device, dtype=torch.int32)[:, None], max_radius + 1
    above = rows - torch.where(mask, rows, -far).cummax(2).values
    below = torch.where(mask, rows, mask.shape[2] + far).flip(2).cummin(2).values.flip(2) - rows
    squares = F.pad(torch.minimum(above, below).clamp(max=far) ** 2, (max_radius, max_radius), value=far**2)
    across = torch.arange(-max_radius, far, device=mask.device, dtype=torch.int32)
    nearest = squares[..., : mask.shape[3]] + across[0] ** 2
    for start in range(1, 2 * max_radius + 1):
        nearest = torch.minimum(nearest, squares[..., start : start + mask.shape[3]] + across[start] ** 2)
    return nearest <= radius**2


def _box_mean(values: Tensor, radius: Tensor) -> Tensor:
    """The mean over a square window, of the pixels inside the image."""
    window = torch.ones_like(radius)
    for dim, shape, padding in ((2, (-1, 1), (0, 0, 1, 0)), (3, (-1,), (1, 0))):
        position = torch.arange(values.shape[dim], device=values.device).view(shape)
        start, stop = (position - radius).clamp(min=0), (position + radius + 1).clamp(max=values.shape[dim])
        totals = F.pad(values.cumsum(dim, dtype=torch.int32), padding)
        values = totals.gather(dim, stop.expand_as(values)) - totals.gather(dim, start.expand_as(values))
        window = window * (stop - start)
    return values.float() / window


def definition(truth: Tensor, plan: Plan, max_radius: int = MAX_RADIUS) -> Tensor:
    keep, radius, softness, doubt, disc_count = (column.view(-1, 1, 1, 1) for column in plan[:5])
    erodes = radius < 0  # which is dilating the background
    mask = (_within_disc(foreground(truth) ^ erodes, radius, max_radius) ^ erodes) & (keep > 0)
    rows, columns = (torch.arange(size, device=truth.device) for size in truth.shape[2:])
    for index in range(DISCS):
        y, x, size, value = plan.discs[:, index, :, None, None, None].long().unbind(1)
        covered = ((columns - x) ** 2 <= size**2 - (rows[:, None] - y) ** 2) & (index < disc_count)
        mask = torch.where(covered, value > 0, mask)
    blurred, margin = _box_mean(mask, softness), 1 / (2**doubt).float()
    return torch.where(mask, blurred.clamp(min=17 / 32).minimum(1 - margin), blurred.clamp(max=15 / 32).maximum(margin))


def _options(seed: int, mode: str | None, strength: float, max_radius: int, max_softness: int) -> tuple[Any, ...]:
    seed = int(seed) if isinstance(seed, np.integer) else seed
    check_count("seed", seed, 0)
    check_count("max_radius", max_radius, 1)
    check_count("max_softness", max_softness, 0)
    if mode is not None and mode not in MODES:
        raise ValueError(f"mode must be None or one of {', '.join(MODES)}, got {mode!r}")
    if not 0 < strength <= MAX_STRENGTH:
        raise ValueError(f"strength must be above 0 and at most {MAX_STRENGTH}, got {strength}")
    if max_radius > MAX_RADIUS:
        raise ValueError(f"max_radius must be at most {MAX_RADIUS}, got {max_radius}")
    if max_softness > MAX_SOFTNESS:
        raise ValueError(f"max_softness must be at most {MAX_SOFTNESS}, got {max_softness}")
    seed = seed if seed < 2**63 else seed % 2**63
    return seed, -1 if mode is None else MODES.index(mode), float(strength), max_radius, max_softness


def draw_plan(
    truth: Tensor,
    seed: int = 0,
    mode: str | None = None,
    *,
    strength: float = 1.0,
    max_radius: int = MAX_RADIUS,
    max_softness: int = 3,
) -> Plan:
    """The parameters that `corrupt` draws for the same arguments."""
    check_mask("truth", truth)
    source = readable(truth if truth.is_cuda or truth.is_meta else truth.cpu())
    table = _plan(source, *_options(seed, mode, strength, max_radius, max_softness)).to(truth.device)
    return Plan._make([*table[:, :5].unbind(1), table[:, 5 : 5 + 4 * DISCS].unflatten(1, (DISCS, 4))])


def corrupt(
    truth: Tensor,
    seed: int = 0,
    mode: str | None = None,
    *,
    strength: float = 1.0,
    max_radius: int = MAX_RADIUS,
    max_softness: int = 3,
) -> Tensor:
    """(N, 1, H, W) truth, foreground where >= 0.5 -> float32 probabilities. `mode=None` draws one per sample.

    Radii are `strength` times these shares of the lesion's radius, sqrt(area / pi), and at least one pixel:

        miss     the lesion goes; half the time a blob (40 to 100%) appears elsewhere
        under    erosion by a disc (10 to 35%), or a round cut-out (40 to 90%)
        over     dilation by a disc (10 to 50%), or one to three blobs (25 to 60%) apart from the lesion
        jitter   twelve bumps and dents (6 to 20%) on the boundary

    Erosion and dilation stop at `max_radius` pixels. A box blur of radius 1 to `max_softness` then softens
    the edges without moving them, and no probability is exactly 0 or 1. A sample's result depends only on its
    mask, its place in the batch and the arguments, and is the same on CPU and GPU.
    """
    if isinstance(truth, Tensor) and runs_definition(truth):
        plan = draw_plan(truth, seed, mode, strength=strength, max_radius=max_radius, max_softness=max_softness)
        return definition(truth, plan, max_radius)
    check_mask("truth", truth)
    return _native(readable(truth), *_options(seed, mode, strength, max_radius, max_softness))


def _check(truth: Tensor, seed: int, mode: int, *rest: Any) -> None:
    check_masks(truth)
    if not -1 <= mode < len(MODES):
        raise ValueError(f"mode must lie between -1 and {len(MODES) - 1}, got {mode}")
    _options(seed, None, *rest)


def _register(op: str, empty: Callable[[Tensor], Tensor], fake: Callable[[Tensor], Tensor]) -> MaskKernel:
    return MaskKernel(
        f"{op}(Tensor truth, SymInt seed, int mode, float strength, int max_radius, int max_softness) -> Tensor",
        lambda truth, *options: launch(op, empty(truth), (truth,), truth.itemsize == 1, options),
        lambda truth, *options: fake(truth),
        _check,
    )


def _empty_plan(truth: Tensor) -> Tensor:
    return truth.new_empty(truth.shape[0], COLUMNS, dtype=torch.int32)


def _empty_maps(truth: Tensor) -> Tensor:
    return torch.empty_like(truth, dtype=torch.float32, memory_format=torch.contiguous_format)


def _cheap_maps(truth: Tensor) -> Tensor:
    # Faulting fresh pages in costs more than the op. NumPy reuses freed blocks more often, and asks for huge pages.
    if truth.is_cpu and truth.numel() > 2**17:
        return torch.from_numpy(np.empty(truth.shape, np.float32))
    return _empty_maps(truth)


_plan = _register("plan", _empty_plan, _empty_plan)
if LACKS_EXTENSION:  # inside the op, since no compiler can follow this definition
    _plan.run = lambda truth, *options: plain_plan(foreground(truth), *options)
_native = _register("corrupt", _cheap_maps, _empty_maps)

"""GroupNorm-GELU on maps, and the decoder's last 1x1 convolution, which is fused with it.

A `table` is (N * D, 4, C): each channel's group mean, reciprocal deviation, weight and bias. With `planar`,
the maps' memory is in (C, H, W) order instead.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fapr_kernels.common import ceil_div, channel_block, gelu, gelu_and_slope, load, locate, pick, power_of_two
from fapr_kernels.conv import store_partial

TILE = 2048
# Tiles that one program of a reduction takes, so that its partial sums are few beside the map.
STEPS = tl.constexpr(4)


def _blocks(maps: Tensor, planar: bool, steps: int = 1) -> tuple[int, tuple[int, int, bool, int, int]]:
    """The number of programs, and the arguments that most kernels here end with."""
    batch, decoders, height, width, channels = maps.shape
    block = channel_block(channels, 2, 1) if planar else channel_block(channels, 64)
    programs = batch * decoders * ceil_div(height * width, steps * TILE // block) * ceil_div(channels, block)
    return programs, (height * width, channels, planar, TILE // block, block)


@triton.jit
def _own_block(
    pixels: tl.tensor, C: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr, LAST_FIRST: tl.constexpr
) -> tl.tuple:
    """Going last to first, a kernel starts on what the one before it left in the cache."""
    blocks: tl.constexpr = (C + BC - 1) // BC
    program = tl.num_programs(0) - 1 - tl.program_id(0) if LAST_FIRST else tl.program_id(0)
    image, first = locate(program // blocks, pixels, BP)
    return (program // blocks).to(tl.int64), image, first, program % blocks * BC + tl.arange(0, BC)


@triton.jit
def _places(
    image: tl.tensor,
    first: tl.tensor,
    channel: tl.tensor,
    pixels: tl.tensor,
    C: tl.constexpr,
    PLANAR: tl.constexpr,
    BP: tl.constexpr,
) -> tl.tuple:
    offset = tl.arange(0, BP)[:, None]
    if PLANAR:
        place = ((image * C + channel) * pixels + first)[None, :] + offset
    else:
        place = (image * pixels + first) * C + (offset * C + channel[None, :])
    return place, (offset < pixels - first) & (channel < C)[None, :]


@triton.jit
def _row(table: tl.tensor, row: tl.tensor, channel: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return load(table + row * C + channel, channel < C)[None, :]


@triton.jit
def _normalise(x: tl.tensor, table: tl.tensor, image: tl.tensor, channel: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """GELU's input, and the standardised values."""
    centred, scale = x - _row(table, 4 * image, channel, C), _row(table, 4 * image + 1, channel, C)
    gain = scale * _row(table, 4 * image + 2, channel, C)
    return centred * gain + _row(table, 4 * image + 3, channel, C), centred * scale


@triton.jit(do_not_specialize=["pixels"])
def summarise_kernel(
    x: tl.tensor,
    partials: tl.tensor,
    pixels: tl.tensor,
    C: tl.constexpr,
    PLANAR: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    tile, image, first, channel = _own_block(pixels, C, STEPS * BP, BC, False)
    place, inside = _places(image, first, channel, pixels, C, PLANAR, STEPS * BP)
    values, count = load(x + place, inside), tl.minimum(pixels - first, STEPS * BP).to(tl.float32)
    rough = tl.sum(values, 0) / count
    centred = tl.where(inside, values - rough[None, :], 0.0)
    mean = rough + tl.sum(centred, 0) / count
    store_partial(partials + tile * 3 * C, channel, count, mean, tl.sum(centred * centred, 0), C)


def summarise(x: Tensor, planar: bool) -> Tensor:
    """The partial statistics of maps that no convolution of ours has summarised."""
    programs, layout = _blocks(x, planar, STEPS.value)
    tiles = ceil_div(layout[0], STEPS.value * layout[3])
    partials = x.new_empty(x.shape[0] * x.shape[1], tiles, 3, x.shape[4], dtype=torch.float32)
    summarise_kernel[(programs,)](x, partials, *layout, num_warps=8)
    return partials


@triton.jit(do_not_specialize=["tiles"])
def tabulate_kernel(
    partials: tl.tensor,
    weights: tl.tuple,
    biases: tl.tuple,
    table: tl.tensor,
    statistics: tl.tensor,
    tiles: tl.tensor,
    eps: tl.tensor,
    C: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    image, start = program // (C // SPAN), program % (C // SPAN) * SPAN
    partials += image * tiles * 3 * C + start
    counts, means, squares = (
        tl.zeros((BLOCK,), tl.float32),
        tl.zeros((BLOCK,), tl.float32),
        tl.zeros((BLOCK,), tl.float32),
    )
    for first in range(0, tiles * SPAN, BLOCK):
        index = first + tl.arange(0, BLOCK)
        partial, inside = partials + (index // SPAN).to(tl.int64) * (3 * C) + index % SPAN, index < tiles * SPAN
        count, change = load(partial, inside), load(partial + C, inside) - means
        share = count / tl.maximum(counts + count, 1.0)
        squares += load(partial + 2 * C, inside) + change * change * counts * share
        means += change * share
        counts += count
    total = tl.sum(counts)
    rough = tl.sum(counts * means) / total
    spread = means - rough
    error = tl.sum(counts * spread) / total
    variance = tl.maximum(tl.sum(squares + counts * spread * spread) / total - error * error, 0.0, tl.PropagateNan.ALL)
    mean, scale = rough + error, tl.rsqrt(variance + eps)
    if statistics is not None:
        tl.store(statistics + 2 * program, mean)
        tl.store(statistics + 2 * program + 1, scale)
    decoder = image % len(weights)
    for first in tl.static_range(0, SPAN, BLOCK):
        channel = start + first + tl.arange(0, BLOCK)
        row, inside = table + image * 4 * C + channel, channel < start + SPAN
        weight, bias = load(pick(weights, decoder) + channel, inside), load(pick(biases, decoder) + channel, inside)
        tl.store(row, mean, inside)
        tl.store(row + C, scale, inside)
        tl.store(row + 2 * C, weight, inside)
        tl.store(row + 3 * C, bias, inside)


def tabulate(
    partials: Tensor,
    groups: int,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    eps: float = 1e-5,
    statistics: Tensor | None = None,
) -> Tensor:
    """Merge partial statistics into a table, and into `statistics` (N, groups, 2) if that is given."""
    images, tiles, _, channels = partials.shape
    table = partials.new_empty(images, 4, channels)
    tabulate_kernel[(images * groups,)](
        partials, tuple(weights), tuple(biases), table, statistics, tiles, eps, channels, channels // groups, 512
    )
    return table


@triton.jit(do_not_specialize=["pixels"])
def activate_kernel(
    x: tl.tensor,
    table: tl.tensor,
    y: tl.tensor,
    pixels: tl.tensor,
    C: tl.constexpr,
    PLANAR: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    _, image, first, channel = _own_block(pixels, C, BP, BC, True)
    place, inside = _places(image, first, channel, pixels, C, PLANAR, BP)
    tl.store(y + place, gelu(_normalise(load(x + place, inside), table, image, channel, C)[0]), inside)


def activate(x: Tensor, table: Tensor, y: Tensor, planar: bool = False) -> Tensor:
    """`y` may be `x`."""
    programs, layout = _blocks(x, planar)
    activate_kernel[(programs,)](x, table, y, *layout)
    return y


@triton.jit(do_not_specialize=["logits", "logit_stride", "pixels"])
def project_kernel(
    x: tl.tensor,
    table: tl.tensor,
    weights: tl.tuple,
    biases: tl.tuple,
    logits: tl.tensor,
    logit_stride: tl.tensor,
    pixels: tl.tensor,
    C: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    _, image, first, _ = _own_block(pixels, 1, BP, 1, True)
    decoder = image % len(weights)
    total = tl.zeros((BP, BC), tl.float32)
    for start in range(0, C, BC):
        channel = start + tl.arange(0, BC)
        place, inside = _places(image, first, channel, pixels, C, False, BP)
        activated = gelu(_normalise(load(x + place, inside), table, image, channel, C)[0])
        total += activated * _row(pick(weights, decoder), 0, channel, C)
    pixel = first + tl.arange(0, BP)
    logits += decoder * logit_stride + image // len(weights) * pixels
    tl.store(logits + pixel, tl.sum(total, 1) + tl.load(pick(biases, decoder)).to(tl.float32), pixel < pixels)


def project(x: Tensor, table: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], logits: Tensor) -> None:
    """Activate `x` and convolve it to `logits`, (D, N, 1, H, W)."""
    pixels, channels, _, tile, block = _blocks(x, False)[1]
    project_kernel[(len(table) * ceil_div(pixels, tile),)](
        x, table, tuple(weights), tuple(biases), logits, logits.stride(0), pixels, channels, tile, block
    )


@triton.jit
def _incoming(
    grad: tl.tensor,
    projections: tl.tuple,
    image: tl.tensor,
    first: tl.tensor,
    channel: tl.tensor,
    pixels: tl.tensor,
    C: tl.constexpr,
    PLANAR: tl.constexpr,
    BP: tl.constexpr,
) -> tl.tuple:
    """The gradient of the activation, and that of the logit if the activation was projected."""
    place, inside = _places(image, first, channel, pixels, C, PLANAR, BP)
    if projections is None:
        return load(grad + place, inside), 0.0
    else:
        offset = tl.arange(0, BP)
        of_logit = load(grad + image * pixels + first + offset, offset < pixels - first)[:, None]
        return of_logit * _row(pick(projections, image % len(projections)), 0, channel, C), of_logit


@triton.jit(do_not_specialize=["pixels"])
def correlate_kernel(
    grad: tl.tensor,
    projections: tl.tuple,
    x: tl.tensor,
    table: tl.tensor,
    activated: tl.tensor,
    partials: tl.tensor,
    pixels: tl.tensor,
    C: tl.constexpr,
    PLANAR: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """Per tile and channel, the gradients of the norm's bias and weight, and of the projection's weight."""
    tile, image, start, channel = _own_block(pixels, C, STEPS * BP, BC, True)
    zero = tl.zeros((BP, BC), tl.float32)
    of_bias, of_weight, of_projection = zero, zero, zero
    for step in range(STEPS):
        first = start + step * BP
        place, inside = _places(image, first, channel, pixels, C, PLANAR, BP)
        incoming, of_logit = _incoming(grad, projections, image, first, channel, pixels, C, PLANAR, BP)
        normalised, standard = _normalise(load(x + place, inside), table, image, channel, C)
        value, slope = gelu_and_slope(normalised)
        of_bias += incoming * slope
        of_weight += incoming * slope * standard
        of_projection += of_logit * value
        if activated is not None:
            tl.store(activated + place, value, inside)
    partials += tile * (2 if projections is None else 3) * C + channel
    tl.store(partials, tl.sum(of_bias, 0), channel < C)
    tl.store(partials + C, tl.sum(of_weight, 0), channel < C)
    if projections is not None:
        tl.store(partials + 2 * C, tl.sum(of_projection, 0), channel < C)


@triton.jit(do_not_specialize=["tiles"])
def merge_kernel(
    partials: tl.tensor,
    table: tl.tensor,
    sums: tl.tensor,
    offsets: tl.tensor,
    tiles: tl.tensor,
    inverse_count: tl.tensor,
    KINDS: tl.constexpr,
    C: tl.constexpr,
    SPAN: tl.constexpr,
    BT: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """Per image, the sums of the partials, and the two group means that the gradient of x is centred by."""
    program = tl.program_id(0).to(tl.int64)
    image, start = program // (C // SPAN), program % (C // SPAN) * SPAN
    kind = tl.arange(0, 4)[:, None]
    means = tl.zeros((4, BC), tl.float32)
    for offset in range(0, SPAN, BC):
        channel = start + offset + tl.arange(0, BC)
        inside = (kind < KINDS) & (channel < start + SPAN)[None, :]
        place = kind * C + channel[None, :]
        totals = tl.zeros((BT, 4, BC), tl.float32)
        for first in range(0, tiles, BT):
            tile = first + tl.arange(0, BT)[:, None, None]
            pointer = partials + (image * tiles + tile) * (KINDS * C) + place[None, :, :]
            totals += load(pointer, (tile < tiles) & inside[None, :, :])
        total = tl.sum(totals, 0)
        tl.store(sums + image * KINDS * C + place, total, inside)
        means += total * _row(table, 4 * image + 2, channel, C)
    mean = tl.sum(means, 1)[:, None] * inverse_count
    for offset in range(0, SPAN, BC):
        channel = start + offset + tl.arange(0, BC)
        tl.store(
            offsets + (2 * image + kind) * C + channel[None, :], mean, (kind < 2) & (channel < start + SPAN)[None, :]
        )


@triton.jit(do_not_specialize=["pixels"])
def propagate_kernel(
    grad: tl.tensor,
    projections: tl.tuple,
    x: tl.tensor,
    table: tl.tensor,
    offsets: tl.tensor,
    grad_x: tl.tensor,
    pixels: tl.tensor,
    C: tl.constexpr,
    PLANAR: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    _, image, first, channel = _own_block(pixels, C, BP, BC, False)
    place, inside = _places(image, first, channel, pixels, C, PLANAR, BP)
    incoming = _incoming(grad, projections, image, first, channel, pixels, C, PLANAR, BP)[0]
    normalised, standard = _normalise(load(x + place, inside), table, image, channel, C)
    of_standard = incoming * gelu_and_slope(normalised)[1] * _row(table, 4 * image + 2, channel, C)
    centred = of_standard - _row(offsets, 2 * image, channel, C) - standard * _row(offsets, 2 * image + 1, channel, C)
    tl.store(grad_x + place, centred * _row(table, 4 * image + 1, channel, C), inside)


def activate_backward(
    grad: Tensor,
    x: Tensor,
    table: Tensor,
    groups: int,
    grad_x: Tensor,
    projections: tuple[Tensor, ...] | None = None,
    activated: Tensor | None = None,
    planar: bool = False,
) -> Tensor:
    """Fill `grad_x`, which may be `grad`, and recompute the activation into `activated` if that is given.

    With `projections`, the 1x1 weights, `grad` is that of the logits, (N, D, H, W). Returns each sample's
    gradients of each decoder's bias, weight and projection: (N, D * (2 or 3), C).
    """
    programs, layout = _blocks(x, planar, STEPS.value)
    (batch, decoders), (pixels, channels), kinds = x.shape[:2], layout[:2], 2 if projections is None else 3
    span, tiles = channels // groups, ceil_div(pixels, STEPS.value * layout[3])
    partials, sums = (
        table.new_empty(len(table), tiles, kinds, channels),
        table.new_empty(batch, decoders * kinds, channels),
    )
    offsets, block = table.new_empty(len(table), 2, channels), min(64, power_of_two(span))
    correlate_kernel[(programs,)](grad, projections, x, table, activated, partials, *layout)
    merge_kernel[(len(table) * groups,)](
        partials, table, sums, offsets, tiles, 1 / (pixels * span), kinds, channels, span, 512 // block, block
    )
    propagate_kernel[(_blocks(x, planar)[0],)](grad, projections, x, table, offsets, grad_x, *layout)
    return sums

"""Choosing the taps, from a trace of the model."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fapr_fast.bases.base import Size, level_size
from fapr_fast.bases.discovery.layout import Layout, find_layout
from fapr_fast.bases.discovery.taps import FUNCTION, INPUT, Site, Tap
from fapr_fast.bases.discovery.trace import Trace, Value, ancestors

MIN_LEVELS, MAX_LEVELS = 3, 6
IMAGE_CHANNELS = 3  # this few channels are usually a resized image or a side output
MIN_KEPT_CHANNELS = 32
MAX_LISTED = 40


class Map(NamedTuple):
    """A traced value that covers the image."""

    value: Value
    layout: Layout
    grid: Size
    channels: int
    level: int  # halvings from the image's size
    nesting: int  # of the outermost place where it shows


def _as_map(trace: Trace, value: Value, channel_axis: int | None) -> Map | None:
    layout = find_layout(value.shape, channel_axis, trace.batch, trace.image)
    grid = layout.grid(value.shape, trace.image) if layout else None
    if layout is None or grid is None or not value.sites:
        return None
    level = max(0, round(math.log2(math.prod(trace.image) / math.prod(grid)) / 2))
    return Map(value, layout, grid, value.shape[layout.axes.index("C")], level, min(value.sites.values()))


def _best_site(value: Value) -> Site:
    # Watching functions slows every call of the model a little, so a module's hook comes first.
    sites = value.sites
    return min(sites, key=lambda site: (site.place.endswith(FUNCTION), site.place.endswith(INPUT), sites[site]))


def find_taps(trace: Trace, mask: Value) -> list[Tap]:
    """One tap for each level of the pyramid, finest first; none if the model shows no feature maps."""
    used = ancestors([mask])
    if not (hidden := _hidden_maps(trace, used, mask.layers)):
        # The way to the mask may run through code that the trace cannot follow.
        used = set(trace.values) - used
        hidden = _hidden_maps(trace, used, math.inf)
    if not hidden:
        return []
    chosen = _returned_pyramid(hidden) or _encoder_pyramid(trace, hidden, used)
    taps = []
    for level, found in enumerate(chosen, 1):
        # Enlarged in full, a transformer's 768 channels would cost more than the rest of the repair.
        kept = max(found.channels >> max(found.level - level, 0), MIN_KEPT_CHANNELS)
        taps.append(Tap(_best_site(found.value), found.layout, min(found.channels, kept)))
    return taps


def _hidden_maps(trace: Trace, used: set[Value], mask_layers: float) -> list[Map]:
    """The learned maps that lead to the mask, without the summaries that context modules pool from them."""
    summaries: dict[Value, int] = {}  # each with the width of the map that it summarises
    maps = []
    for value in trace.values:
        found = None if value.channel_axis is None else _as_map(trace, value, value.channel_axis)
        if "pool" in value.function and _shrinks_far(value):
            summaries[value] = value.sources[0].shape[-1]
        elif value.sources and all(source in summaries for source in value.sources):
            width = summaries[value.sources[0]]
            if found is None or found.grid[1] < width:
                summaries[value] = width
        if found is None or value in summaries or value not in used or value.layers == 0:
            continue
        if min(found.grid) > 1 and found.level <= MAX_LEVELS:
            maps.append(found)
    wide = [found for found in maps if found.channels > IMAGE_CHANNELS]
    return wide or [found for found in maps if found.value.layers < mask_layers]


def _shrinks_far(pooled: Value) -> bool:
    before, after = pooled.sources[0].shape[-1], pooled.shape[-1]
    return "adaptive" in pooled.function or ("avg" in pooled.function and before > 4 * after)


def _returned_pyramid(hidden: Sequence[Map]) -> list[Map]:
    """The maps of the outermost module that returns three or more: an encoder's own word on its pyramid."""
    returned = defaultdict(list)
    for found in hidden:
        for site, nesting in found.value.sites.items():
            if site.item and not site.place.endswith(INPUT):
                returned[nesting, site.place, site.call].append(found)
    pyramids = [(key[0], maps) for key, maps in returned.items() if len(set(maps)) >= MIN_LEVELS]
    if not pyramids:
        return []
    maps = sorted(dict.fromkeys(min(pyramids, key=lambda pyramid: pyramid[0])[1]), key=lambda found: found.level)
    levels = {found.level for found in maps}
    if max(levels) < max(found.level for found in hidden) - 1:
        return []
    if {0, 1} <= levels:
        maps = [found for found in maps if found.level > 0]
    if len(maps) < MIN_LEVELS or len(maps) > MAX_LEVELS:
        return []
    return maps[:1] * (max(levels) - len(maps)) + maps


def _encoder_pyramid(trace: Trace, hidden: Sequence[Map], used: set[Value]) -> list[Map]:
    """The bottleneck, and at each finer level the tensor that the decoder also reads."""
    deepest = max(found.level for found in hidden)

    def is_unpadded(found: Map) -> bool:
        return found.grid[0] <= level_size(trace.image, found.level)[0]

    bottleneck = max(
        (found for found in hidden if found.level == deepest),
        key=lambda m: (is_unpadded(m), m.value.function != "cat()", -m.nesting, m.channels, m.value.time),
    )
    encoder = ancestors([bottleneck.value])
    skips = {source for value in used - encoder for source in value.sources}
    at_level = defaultdict(list)
    for found in hidden:
        if found.value in encoder:
            at_level[found.level].append(found)

    def best(maps: Sequence[Map]) -> Map:
        return max(maps, key=lambda m: (m is bottleneck, m.value in skips, is_unpadded(m), -m.nesting, m.value.time))

    # A level that the model lacks borrows from the nearest finer one, or else from the finest.
    lenders = [
        max((known for known in at_level if known <= level), default=min(at_level))
        for level in range(1, max(deepest, MIN_LEVELS) + 1)
    ]
    chosen = []
    for lender in dict.fromkeys(lenders):
        maps, parts = at_level[lender], lenders.count(lender)
        # Where one resolution serves several levels, each takes a different depth of the network.
        for part in range(parts):
            start = part * len(maps) // parts
            chosen.append(best(maps[start : max(start + 1, (part + 1) * len(maps) // parts)]))
    return chosen


def named_taps(trace: Trace, names: Sequence[str]) -> list[Tap]:
    """The taps that the user named, finest first. A module that returns several maps gives them all."""
    chosen = [pair for name in names for pair in _maps_named(trace, name)]
    if len(chosen) > MAX_LEVELS:
        raise ValueError(f"taps must be at most {MAX_LEVELS}, got {', '.join(str(site) for site, _ in chosen)}")
    chosen.sort(key=lambda pair: pair[1].level)
    chosen += chosen[-1:] * (MIN_LEVELS - len(chosen))
    return [Tap(site, found.layout, found.channels) for site, found in chosen]


def _maps_named(trace: Trace, name: str) -> list[tuple[Site, Map]]:
    if trace.calls[name] > 1:
        calls = trace.calls[name]
        raise ValueError(f"the tap {name!r} runs {calls} times: name one call, from {name}#1 to {name}#{calls}")
    matches = [
        (site, found)
        for value in trace.values
        for site in value.sites
        if name in (str(site), site.place, f"{site.place}#{site.call}")
        and (found := _as_map(trace, value, value.channel_axis) or _as_map(trace, value, None))
    ]
    if not matches:
        raise ValueError(f"the tap {name!r} is not a feature map that the model computes: {_listing(trace)}")
    # An encoder often returns the image itself as its first map.
    return [(site, found) for site, found in matches if found.value.layers] or matches


def _listing(trace: Trace) -> str:
    """The outermost places that give a map, in the order in which they run."""
    maps = [found for value in trace.values if (found := _as_map(trace, value, value.channel_axis))]
    listed = sorted(maps, key=lambda found: (_best_site(found.value).place.endswith(FUNCTION), found.nesting))
    names = [
        f"{_best_site(found.value)} ({found.channels}x{found.grid[0]}x{found.grid[1]})"
        for found in sorted(listed[:MAX_LISTED], key=lambda found: found.value.time)
    ]
    return f"the candidates {'include' if len(maps) > MAX_LISTED else 'are'} {', '.join(names) or 'none'}"

"""What a few files show about all that were saved like them."""

import enum
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import scipy

from fapr_fast.data.files import alike
from fapr_fast.data.frames import FILE_FAULTS
from fapr_fast.data.shades import COLOUR, MAX_LABEL, channels, flattened, map_values, overview

_SIDE = 96  # pixels, at least, of the copy that is looked at
_FEW = 10  # blobs


class Look(enum.IntEnum):
    PICTURE = 0
    DOUBTFUL = 1  # blank, unreadable, or like a mask but alone: a mask only if it belongs to a scan
    MASK = 2


def spread[Item](items: Sequence[Item], count: int) -> list[Item]:
    """Up to `count` items, from the first to the last."""
    return [items[row] for row in np.linspace(0, len(items) - 1, min(count, len(items)), dtype=int)]


def looks(paths: Sequence[Path]) -> dict[Path, Look]:
    """Whether each file holds a picture or a mask, judged by the smallest, the largest and two more of its pattern."""

    def size(path: Path) -> int:
        with suppress(OSError):
            return path.stat().st_size
        return 0

    def votes(group: Sequence[Path]) -> list[bool]:
        sample = map(_is_flat, spread(sorted(group, key=size), 4))
        return [vote for vote in sample if vote is not None]

    found: dict[Path, Look] = {}
    for group in alike(paths):
        flat = votes(group)
        if all(flat) or not any(flat):
            look = Look.PICTURE if False in flat else Look.MASK if flat[1:] else Look.DOUBTFUL
            found |= dict.fromkeys(group, look)
            continue
        for part in alike(group, every_word=True):
            flat = votes(part)
            found |= dict.fromkeys(part, Look.DOUBTFUL if all(flat) else Look.PICTURE)
            if sum(flat) > 1 and not all(flat):  # only a number may set them apart, as in `x_0` and `x_1`
                masks = [path for path in part if _is_flat(path)]
                masks = part if len(masks) > 0.75 * len(part) else masks
                found |= dict.fromkeys(masks, Look.MASK if 3 * len(masks) > len(part) else Look.DOUBTFUL)
    return {path: found[path] for path in paths}


def _is_flat(path: Path) -> bool | None:
    """Whether a file is made of flat areas, as masks are and scans are not. None if it is blank or unreadable."""
    try:
        values = map_values(path)
        values = overview(path) if values.min() == values.max() else values
    except FILE_FAULTS:
        return None
    if not -np.inf < values.min() < values.max() < np.inf:
        return None
    # A scan may be a small part of a blank page, so only the surroundings of what is drawn are looked at.
    drawn = values != values[0, 0]
    spans = (np.flatnonzero(drawn.any(axis))[[0, -1]] for axis in (1, 0))
    values = values[tuple(slice(max(0, a - (b - a) // 2 - 8), b + (b - a) // 2 + 9) for a, b in spans)]
    step = max(1, min(values.shape) // _SIDE)
    values = values[::step, ::step]
    if (shades := len(np.unique(values))) <= MAX_LABEL + 1:  # a scan in few greys still has its speckle
        return shades <= 4 or bool((values[:, 1:] != values[:, :-1]).mean() < 0.2)
    brightness = _brightness(values)
    shares = np.sort(np.histogram(brightness, 16)[0]) / values.size
    if shares[-3:].sum() < 0.65:  # most scans end here, quickly
        return False
    peak = brightness.max()
    if (flat := flattened(values)) is not None:
        # Noise keeps to a mask's outline. A dim scan under bright text flattens too, but differs everywhere.
        off = np.abs(brightness - _brightness(flat)) > (0.12 if values.max() >= COLOUR else 0.04) * peak
        edges = scipy.ndimage.maximum_filter(flat, 5) != scipy.ndimage.minimum_filter(flat, 5)
        if (off & ~edges).mean() < 0.02 and edges.mean() < 0.3 and scipy.ndimage.label(edges)[1] <= _FEW:
            return True
    # A probability map is a few smooth hills on black.
    steps = (32 * brightness / peak).round()
    tops = (steps > 1) & (steps == scipy.ndimage.maximum_filter(steps, 5))
    return bool(values.max() < COLOUR and (steps == 0).mean() > 0.3 and scipy.ndimage.label(tops)[1] <= _FEW)


def _brightness(values: np.ndarray) -> np.ndarray:
    return channels(values.ravel()).max(1).reshape(values.shape)


def one_truth[Kind: Hashable](scans: Sequence[Mapping[Kind, Sequence[Path]]]) -> list[list[Path]]:
    """Nothing if each scan's masks can be united; else the files of each kind that has a rival.

    Two kinds can be united if they show the same shape, or if one marks further lesions: at most half of the scans have
    it, and it lies apart from the other.
    """
    files: dict[Kind, list[Path]] = defaultdict(list)
    for kinds in scans:
        for kind, paths in kinds.items():
            files[kind].append(paths[0])
    for kinds in spread([kinds for kinds in scans if len(kinds) > 1], 8):
        main, *others = sorted(kinds, key=lambda kind: -len(files[kind]))
        with suppress(*FILE_FAULTS):  # reported when the case is loaded
            first = _drawn(kinds[main][0])
            for kind in others:
                second = _drawn(kinds[kind][0])
                both = np.count_nonzero(first & second) if first.shape == second.shape else -1
                same = both >= 0.98 * max(first.sum(), second.sum())
                further = 2 * len(files[kind]) <= len(scans) and 0 <= both <= 0.1 * min(first.sum(), second.sum())
                if not same and not further:
                    return [files[kind] for kind in (main, *others)]
    return []


def _drawn(path: Path) -> np.ndarray:
    values = overview(path)
    return (values if (flat := flattened(values)) is None else flat) > 0

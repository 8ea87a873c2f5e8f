"""The plain definition of a corruption's random parameters. csrc/masks/plan.h draws the same numbers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

MODES = ("miss", "under", "over", "jitter")
DISCS = 12
COLUMNS = 5 + 4 * DISCS + 4  # the last four are the extension's own
_WORD = 64  # pixels of a row that share a lottery ticket
# Each draw has a counter of its own. A disc uses three from _PER_DISC on, and each word one from _PER_WORD on.
_MODE, _VARIANT, _SIZE, _COUNT, _SOFTNESS, _DOUBT, _ANCHOR, _PER_DISC = range(8)
_PER_WORD = _PER_DISC + 3 * DISCS

Disc = tuple[int, int, int, int]  # y, x, radius, value


def _mix(position: Any) -> np.ndarray:
    """SplitMix64 (Steele, Lea and Flood, 2014). Arrays, unlike NumPy's scalars, wrap around in silence."""
    z = (np.array(position, np.uint64, ndmin=1) + 1) * 0x9E3779B97F4A7C15
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    return z ^ z >> 31


class _Planner:
    def __init__(self, mask: np.ndarray, key: np.ndarray, strength: float) -> None:
        self.mask, self.key, (self.height, self.width) = mask, key, mask.shape
        rows, columns = np.flatnonzero(mask.any(1)).tolist(), np.flatnonzero(mask.any(0)).tolist()
        self.top, self.bottom = min(rows, default=self.height), max(rows, default=-1)
        self.left, self.right = min(columns, default=self.width), max(columns, default=-1)
        self.area = np.float32(mask.sum())
        radius = np.sqrt(self.area / np.float32(np.pi)) if self.area else np.float32(min(mask.shape) / 8)
        self.scale = radius * np.float32(strength)

    def below(self, counter: int, bound: int) -> int:
        return (_mix(self.key + counter).item() >> 32) * bound >> 32

    def size(self, counter: int, low: int, high: int) -> int:
        """A radius, between `low` and `high` percent of the lesion's."""
        return max(1, (int(self.scale * np.float32(low + self.below(counter, high - low + 1))) + 50) // 100)

    def anchor(self) -> tuple[int, int]:
        """A random pixel of the lesion."""
        words = np.pad(self.mask, ((0, 0), (0, -self.width % _WORD))).reshape(-1, _WORD)
        filled = np.flatnonzero(words.any(1)).astype(np.uint64)
        winner = int((_mix(self.key + _PER_WORD + filled) >> 32 << 32 | filled).max()) % 2**32
        pixels = np.flatnonzero(words[winner]).tolist()
        y, word = divmod(winner, len(words) // self.height)
        return y, word * _WORD + pixels[self.below(_ANCHOR, len(pixels))]

    def blobs(self, count: int, radius: int) -> list[Disc]:
        """Discs centred in the four margins, too far from the lesion to touch it. None if there is no room."""
        gap = radius + 1
        rows = [*range(self.top - gap), *range(self.height - 1, self.bottom + gap, -1)]
        places = [*rows, *range(self.left - gap), *range(self.width - 1, self.right + gap, -1)]
        discs = []
        for counter in range(_PER_DISC, _PER_DISC + 3 * count, 3) if places else ():
            place = self.below(counter, len(places))
            if place < len(rows):
                discs.append((places[place], self.below(counter + 1, self.width), radius, 1))
            else:
                discs.append((self.below(counter + 1, self.height), places[place], radius, 1))
        return discs

    def on_boundary(self, index: int) -> Disc:
        """A bump or a dent, found by bisecting from inside the lesion to a point just outside its box."""
        counter, centre = _PER_DISC + 3 * index, ((self.top + self.bottom) // 2, (self.left + self.right) // 2)
        y = self.top + self.below(counter, self.bottom - self.top + 1)
        x = self.left + self.below(counter + 1, self.right - self.left + 1)
        sides = (y, self.left - 1), (self.top - 1, x), (y, self.right + 1), (self.bottom + 1, x)
        inner, outer = np.array(centre if self.mask[centre] else self.anchor()), np.array(sides[index % 4])
        while np.abs(outer - inner).max() > 1:
            middle = inner + ((outer - inner) / 2).astype(int)
            inner, outer = (middle, outer) if self.mask[tuple(middle)] else (inner, middle)
        return inner[0], inner[1], self.size(counter + 2, 6, 20), (index + index // 4) % 2

    def damage(self, mode: str) -> tuple[int, list[Disc]]:
        """The radius by which to dilate, and the discs to paint."""
        variant = self.below(_VARIANT, 2)
        if mode == "over":
            blobs = self.blobs(1 + self.below(_COUNT, 3), self.size(_SIZE, 25, 60)) if variant or not self.area else []
            return 0 if blobs else self.size(_SIZE, 10, 50), blobs
        if not self.area:
            return 0, []
        if mode == "miss":
            return 0, self.blobs(variant, self.size(_SIZE, 40, 100))
        if mode == "under":
            return (0, [(*self.anchor(), self.size(_SIZE, 40, 90), 0)]) if variant else (-self.size(_SIZE, 10, 35), [])
        return 0, [self.on_boundary(index) for index in range(DISCS)]


def definition(mask: Tensor, seed: int, mode: int, strength: float, max_radius: int, max_softness: int) -> Tensor:
    """Bool (N, 1, H, W) -> int32 (N, COLUMNS). A negative `mode` is drawn for each sample."""
    table = np.zeros((len(mask), COLUMNS), np.int32)
    for sample, pixels in enumerate(mask[:, 0].cpu().numpy()):
        planner = _Planner(pixels, _mix(_mix(seed) + sample), strength)
        name = MODES[planner.below(_MODE, len(MODES)) if mode < 0 else mode]
        radius, discs = planner.damage(name)
        softness, doubt = min(1 + planner.below(_SOFTNESS, max_softness), max_softness), 8 + planner.below(_DOUBT, 6)
        row = [name != "miss", np.clip(radius, -max_radius, max_radius), softness, doubt, len(discs), *np.ravel(discs)]
        table[sample, : len(row)] = row
    return torch.from_numpy(table).to(mask.device)

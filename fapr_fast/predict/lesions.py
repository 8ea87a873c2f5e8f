"""A mask's lesions, found from its runs of pixels: a few hundred of those stand for a hundred thousand pixels."""

import numpy as np

from fapr_fast.data.frames import Spacing

# Between 60 directions, a diameter is missed by at most 0.04%.
_ANGLES = np.linspace(0, np.pi, 60, endpoint=False)
_DIRECTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], 1)


def bounding_box(mask: np.ndarray) -> tuple[slice, slice]:
    if not len(rows := np.flatnonzero(mask.any(1))):
        return slice(0, 0), slice(0, 0)
    columns = np.flatnonzero(mask[rows[0] : rows[-1] + 1].any(0))
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)


def framed(mask: np.ndarray) -> np.ndarray:
    """With one empty pixel all round."""
    larger = np.zeros((mask.shape[0] + 2, mask.shape[1] + 2), bool)
    larger[1:-1, 1:-1] = mask
    return larger


class Lesions:
    """Pixels that touch at a corner belong to one lesion."""

    def __init__(self, mask: np.ndarray) -> None:
        box = framed(mask[bounding_box(mask)])
        self._width, flat = box.shape[1], box.ravel()
        edges = np.flatnonzero(flat[1:] != flat[:-1])
        self._starts, self._ends = edges[::2], edges[1::2]
        # Each run touches this range of the runs in the row above.
        firsts = np.searchsorted(self._ends, self._starts - self._width).tolist()
        stops = np.searchsorted(self._starts, self._ends - self._width, "right").tolist()
        earlier = list(range(len(firsts)))  # a run of the same lesion; its first run points to itself

        def first_run(run: int) -> int:
            while earlier[run] != run:
                earlier[run] = earlier[earlier[run]]
                run = earlier[run]
            return run

        for run, (first, stop) in enumerate(zip(firsts, stops, strict=True)):
            if stop == first + 1:
                earlier[run] = earlier[first]
            elif stop > first:
                earlier[run] = min(joined := [first_run(above) for above in range(first, stop)])
                for member in joined:
                    earlier[member] = earlier[run]
        for run, other in enumerate(earlier):
            earlier[run] = earlier[other]
        self._labels = np.array(earlier)
        self.count = len(set(earlier))

    def longest(self, spacing: Spacing) -> float:
        """The greatest distance across any one lesion, in millimetres, between the midpoints of pixels' sides."""
        if not self.count:
            return 0.0
        order = np.argsort(self._labels, kind="stable")
        lesions = 2 * np.flatnonzero(np.diff(self._labels[order], prepend=-1))
        centres = np.stack(np.divmod(np.stack([self._starts, self._ends - 1], 1)[order].ravel(), self._width))
        directions = _DIRECTIONS * spacing
        along = directions @ centres
        extents = np.maximum.reduceat(along, lesions, 1) - np.minimum.reduceat(along, lesions, 1)
        return float((extents.max(1) + abs(directions).max(1)).max())

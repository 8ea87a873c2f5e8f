"""The borders of a mask, traced once for its number of lesions, its longest diameter and its drawing."""

from typing import Any

import numpy as np
from contourpy import contour_generator

from fapr_fast.data.frames import Spacing

# Just under a half, so that pixels which touch at a corner are one lesion.
_LEVEL = 0.499
_MOST_RINGS = 32
# Between 60 directions, a diameter is missed by at most 0.04%.
_ANGLES = np.linspace(0, np.pi, 60, endpoint=False)
_DIRECTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)]).astype(np.float32)


class Outline:
    def __init__(self, mask: np.ndarray) -> None:
        self.size = mask.shape
        self.lesions = 0
        self.rings: list[np.ndarray] = []  # the longest borders, as (x, y) points; a pixel spans from x to x + 1
        if not len(rows := np.flatnonzero(mask.any(1))):
            return
        band = mask[rows[0] : rows[-1] + 1]
        columns = np.flatnonzero(band.any(0))
        box = np.zeros((len(band) + 2, columns[-1] - columns[0] + 3))
        box[1:-1, 1:-1] = band[:, columns[0] : columns[-1] + 1]
        lines: Any = contour_generator(z=box, line_type="ChunkCombinedOffset").lines(_LEVEL)
        (points,), (ends,) = lines
        ends = ends.astype(np.intp)
        # A lesion's border runs anticlockwise and a hole's the other way, so the signs of their areas differ.
        swept = np.append(points[:-1, 0] * points[1:, 1] - points[1:, 0] * points[:-1, 1], 0)
        swept[ends[1:] - 1] = 0
        self.lesions = int(np.count_nonzero(np.add.reduceat(swept, ends[:-1]) > 0))
        points = points + np.array([columns[0] - 0.5, rows[0] - 0.5])
        self.rings = [points[ends[ring] : ends[ring + 1]] for ring in np.argsort(-np.diff(ends))[:_MOST_RINGS]]

    def longest(self, spacing: Spacing) -> float:
        """The greatest distance across any one lesion, in millimetres."""
        scaled = ((ring * spacing[::-1]).astype(np.float32) for ring in self.rings)
        return max((float(np.ptp(ring @ _DIRECTIONS, axis=0).max()) for ring in scaled), default=0.0)

    def path(self, grid: int, most_points: int) -> str:
        """As an SVG path of about so many points, on a square of `grid` units that is stretched over the scan."""
        scale = grid / self.size[1], grid / self.size[0]
        step = max(1, sum(map(len, self.rings)) // most_points)
        parts = []
        for ring in self.rings[: most_points // 4]:
            points = (ring[: -1 : max(1, min(step, len(ring) // 4))] * scale).round().astype(int)
            points[1:] -= points[:-1].copy()
            x, y, *moves = points.ravel().tolist()
            parts.append(f"M{x} {y}l{' '.join(map(str, moves))}z")
        return "".join(parts).replace(" -", "-")

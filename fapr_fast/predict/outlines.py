"""A mask's outline as an SVG path, in a few hundred bytes."""

import math

import numpy as np
from contourpy import FillType, LineType, SerialContourGenerator, ZInterp

from fapr_fast.predict.lesions import bounding_box, framed

# Just under a half, so that pixels which touch at a corner share an outline.
_LEVEL = 0.499
_TRACED_SIDE = 96  # a larger box is sampled more coarsely


def _rings(mask: np.ndarray) -> list[np.ndarray]:
    # `contour_generator` spends more time on checking its input than on tracing.
    rows, columns = np.indices(mask.shape, float)
    kinds = {"line_type": LineType.Separate, "fill_type": FillType.OuterOffset, "z_interp": ZInterp.Linear}
    tracer = SerialContourGenerator(columns, rows, mask, np.False_, corner_mask=False, quad_as_tri=False, **kinds)  # type: ignore[arg-type]
    return list(map(np.asarray, tracer.lines(_LEVEL)))


class Outline:
    def __init__(self, mask: np.ndarray) -> None:
        rows, columns = bounding_box(mask)
        box = mask[rows, columns]
        step = max(1, math.ceil(max(box.shape) / _TRACED_SIDE))
        rings = _rings(framed(box[::step, ::step])) if box.size else []
        # The longest first, as (x, y) on a sampled grid, with the way from there to shares of the scan's sides.
        self._rings = sorted(rings, key=len, reverse=True)
        self._scale = step / np.array(mask.shape[::-1])
        self._shift = (np.array([columns.start, rows.start]) + 0.5 - step) / mask.shape[::-1]

    def path(self, grid: int, most_points: int) -> str:
        """Of about so many points, on a square of `grid` units that is stretched over the scan."""
        step = max(1, sum(map(len, self._rings)) // most_points)
        parts = []
        for ring in self._rings[: most_points // 4]:
            kept = ring[: -1 : max(1, min(step, len(ring) // 4))]
            points = ((kept * self._scale + self._shift) * grid).round().astype(int)
            moves = " ".join(map(str, (points[1:] - points[:-1]).ravel().tolist()))
            parts.append(f"M{points[0, 0]} {points[0, 1]}l{moves}z")
        return "".join(parts).replace(" -", "-")

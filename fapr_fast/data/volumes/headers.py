"""What a NIfTI or NRRD header says. In both formats one block of values follows it, frame after frame."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fapr_fast.data.frames import Size, Spacing


class Segment(NamedTuple):
    """One structure in a 3D Slicer segmentation. Those that overlap lie in separate layers."""

    name: str
    layer: int
    value: int


class Layout(NamedTuple):
    encoding: str
    sides: tuple[int, ...]  # the fastest first, without the channels
    dtype: np.dtype
    channels: int
    gzipped: bool
    start: int  # of the values, or of the compressed stream that holds them
    steps: np.ndarray  # (3, 3): the millimetres that each axis moves left, back and up, a column each
    origin: np.ndarray
    blank_header: Callable[[np.dtype], bytes]  # for one channel of other values in the same place, with no free text
    skip: int = 0  # bytes before the values in the compressed stream
    planar: bool = False  # each channel has a block of its own
    scale: tuple[float, float] = (1, 0)  # slope and intercept
    lengths: Sequence[float] = ()  # of the steps, where the header states them a second time
    segments: tuple[Segment, ...] = ()
    crop: tuple[int, ...] = ()  # where 3D Slicer's segmentation begins in its scan

    @property
    def axes(self) -> list[int]:
        """Those of the columns, the rows and the frames. Others have one value, unless the file is refused."""
        axes = range(max(3, len(self.sides)))
        long = [axis for axis, side in enumerate(self.sides) if side > 1]
        return list(axes) if self.crop or len(long) < 2 else long + [axis for axis in axes if axis not in long]

    @property
    def extent(self) -> list[int]:
        return [(*self.sides, 1, 1)[axis] for axis in self.axes]

    @property
    def size(self) -> Size:
        return self.extent[1], self.extent[0]

    @property
    def frames(self) -> int:
        return self.extent[2]

    @property
    def grid(self) -> np.ndarray:
        """`steps` for the columns, rows and frames. Time, or a missing axis, is a unit step out of the plane."""
        column, row, frame = np.pad(self.steps, ((0, 0), (0, 4)))[:, self.axes[:3]].T
        normal = np.cross(column, row)
        return np.stack([column, row, frame if frame.any() else normal / (np.linalg.norm(normal) or 1)], 1)

    @property
    def spacings(self) -> list[Spacing]:
        """Converters write 1 where they know no spacing, and no ultrasound has pixels that large."""
        column, row = self.axes[:2]
        stated = [np.linalg.norm(self.steps, axis=0), self.lengths]
        pairs = [(float(own[row]), float(own[column])) for own in stated if len(own) > max(row, column)]
        return [pair for pair in pairs if not np.allclose(pair, 1)]

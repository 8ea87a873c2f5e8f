"""A volume's frames, one at a time.

The libraries read a compressed volume whole, or from its start for every frame, so only the header is left to them.
"""

import gzip
import math
import weakref
from pathlib import Path

import numpy as np

from fapr_fast.data.frames import (
    Header,
    Spacing,
    decoding,
    kept_open,
    once_a_file,
    require_room_for,
    require_within_limit,
)
from fapr_fast.data.volumes import nifti, nrrd
from fapr_fast.data.volumes.headers import Layout

SUFFIXES = frozenset({".nii", ".nii.gz", ".nrrd"})
MAX_BYTES = 1 << 34

_MAX_LAYERS = 32


class _Values:
    """Reads a file's block of values, quickly if the places asked for ascend."""

    def __init__(self, path: Path, own: Layout) -> None:
        self.own, self.file = own, path.open("rb")
        self.unzipped: gzip.GzipFile | None = None
        weakref.finalize(self, self.file.close)

    def read(self, place: int, count: int) -> bytes:
        if not self.own.gzipped:
            self.file.seek(self.own.start + place)
            return self.file.read(count)
        if self.unzipped is None or self.unzipped.tell() > self.own.skip + place:
            self.file.seek(self.own.start)
            self.unzipped = gzip.GzipFile(fileobj=self.file)
        self.unzipped.seek(self.own.skip + place)
        return self.unzipped.read(count)


@kept_open
def _values(path: Path, _channel: int) -> _Values:
    return _Values(path, layout(path))


@once_a_file
def layout(path: Path) -> Layout:
    own = (nrrd if path.suffix.lower() == ".nrrd" else nifti).layout(path)
    shape = "x".join(map(str, own.sides))
    if len(own.sides) < 2 or min(own.sides) < 1 or math.prod(own.extent[3:]) > 1:
        raise ValueError(f"it is {shape}, which is neither one picture nor one stack of frames")
    if own.dtype.kind not in "iuf" or own.channels not in (range(1, _MAX_LAYERS + 1) if own.segments else (1, 3, 4)):
        raise ValueError(f"it has {own.channels} {own.dtype.name} value(s) a pixel, which is neither grey nor colour")
    require_within_limit(*own.size)
    require_room_for(own.frames)
    if (length := math.prod(own.sides) * own.channels * own.dtype.itemsize) > MAX_BYTES:
        raise ValueError(f"{shape} is over the limit of {MAX_BYTES >> 30} GiB of values")
    if not _Values(path, own).read(length - 1, 2):  # gzip compares its checksum only when it is read past its end
        raise ValueError(f"it is cut short of its {shape} values")
    return own


def header(path: Path) -> Header:
    own = layout(path)
    return Header(own.size, own.frames, own.encoding)


def spacings(path: Path) -> list[Spacing]:
    return layout(path).spacings


def stored_values(path: Path, frame: int | None) -> np.ndarray:
    """One frame as (H, W), or with its three colours or its layers last."""
    own = layout(path)
    blocks = own.channels if own.planar else 1
    length = math.prod(own.size) * own.dtype.itemsize * own.channels // blocks
    with decoding(path):
        parts = [_values(path, k).read((k * own.frames + (frame or 0)) * length, length) for k in range(blocks)]
        values = np.concatenate([np.frombuffer(part, own.dtype).reshape(*own.size, -1) for part in parts], 2)
    values = values.astype(own.dtype.newbyteorder("="), copy=False)
    if own.scale != (1, 0):
        values = values * np.float32(own.scale[0]) + np.float32(own.scale[1])
    return values if own.segments else values[..., 0] if own.channels == 1 else values[..., :3]


def pixels(path: Path, frame: int | None) -> tuple[np.ndarray, bool]:
    """One frame of a scan, whose lowest value is never white."""
    if layout(path).segments:
        raise ValueError(f"{path} is a segmentation, not a scan")
    return stored_values(path, frame), False

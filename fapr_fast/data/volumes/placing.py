"""Where a mask in a volume lies on its scan. It may be cropped, or have its axes in another order or direction."""

import functools
from pathlib import Path

import numpy as np
import scipy

from fapr_fast.data.case import listing, option
from fapr_fast.data.frames import Header, version
from fapr_fast.data.names import suffix_of
from fapr_fast.data.volumes.headers import Layout, Segment
from fapr_fast.data.volumes.reading import SUFFIXES, layout, stored_values

_SLACK = 0.51  # pixels


def label_values(path: Path, frame: int | None, labels: tuple[int, ...]) -> np.ndarray:
    """One frame of a mask. Where a segmentation's layers overlap, `labels` lie on top."""
    values, segments = stored_values(path, frame), _numbered(layout(path))
    if not segments:
        return values
    flat = np.zeros(values.shape[:2], np.int32)
    for number, segment in sorted(segments.items(), key=lambda item: item[0] in labels):
        layer = values[..., min(segment.layer, values.shape[2] - 1)]
        flat[layer == segment.value if segment.value else layer > 0] = number
    return flat


def _numbered(own: Layout) -> dict[int, Segment]:
    """Values repeat from layer to layer, so there the segments are counted instead."""
    return {row if own.channels > 1 else segment.value or row: segment for row, segment in enumerate(own.segments, 1)}


def require_one_segment(path: Path) -> None:
    if len(segments := _numbered(layout(path))) > 1:
        names = listing((f"{number} ({segment.name})" for number, segment in segments.items()), limit=30)
        raise ValueError(f"{path} holds the segments {names}: pick the lesion's with {option('label')}")


def placement(path: Path, scan: Path, image: Header) -> np.ndarray | None:
    """(3, 4): from the scan's column, row and frame to the mask's. None if the mask lies on it as a picture would."""
    return _placement(path, scan, image, version(path), version(scan))


@functools.lru_cache(64)
def _placement(path: Path, scan: Path, image: Header, *_versions: tuple[int, int]) -> np.ndarray | None:
    own, extent = layout(path), np.array([*image.size[::-1], image.frames])
    other = layout(scan) if suffix_of(scan) in SUFFIXES else None
    if other is None or own.extent == [1, 1, 1]:  # which is how 3D Slicer saves an empty segmentation
        if not own.crop:
            return None
        turn, shift = np.eye(3), np.array(own.crop, float)
    elif np.linalg.matrix_rank(other.grid) == np.linalg.matrix_rank(own.grid) == 3:
        turn, shift = np.linalg.solve(other.grid, own.grid), np.linalg.solve(other.grid, own.origin - other.origin)
    else:
        return None
    if own.frames == 1:  # the thickness of one frame means nothing
        turn[:, 2], shift[2] = (0, 0, 1), shift[2] * (image.frames > 1)

    sides = np.array(own.extent[:3])
    low, high = np.sort([turn @ np.full(3, -0.5) + shift, turn @ (sides - 0.5) + shift], 0) + 0.5
    square = np.where(np.abs(turn) == np.abs(turn).max(0), turn, 0)
    same_pixels = np.abs((turn - np.sign(square)) * sides).max(0) < _SLACK
    aligned = np.abs((turn - square) * sides).max() < _SLACK and square[2, 2] and same_pixels[2]
    slack = _SLACK * np.maximum(np.abs(square).max(1), 1)  # resampling moves an edge by half a pixel
    whole = (np.abs([low, high - extent]) < slack).all()
    # A tool that drops the geometry leaves the origin at 0, which says nothing about where the mask lies.
    is_placed = bool(own.crop) or own.origin.any()
    cropped = is_placed and same_pixels.all() and (low > -_SLACK).all() and (high < extent + _SLACK).all()
    if aligned and whole and (square.diagonal() > 0).all():
        return None
    if aligned and (whole or cropped):
        return np.linalg.inv(square) @ np.c_[np.eye(3), -shift]
    if own.crop or (is_placed and other is not None and other.origin.any()):
        raise ValueError(
            f"{path} does not lie on the pixels of {scan}, by their origins, spacings and directions: "
            "resample it onto its scan, or copy the scan's geometry to it if that is all it lacks"
        )
    return None


def placed(path: Path, to_mask: np.ndarray, image: Header, frame: int | None, labels: tuple[int, ...]) -> np.ndarray:
    """The mask on one of the scan's frames, which is empty where the mask does not reach."""
    own_frame = round(to_mask[2, 2] * (frame or 0) + to_mask[2, 3])
    if not 0 <= own_frame < layout(path).frames:
        return np.zeros(image.size, np.uint8)
    if (values := label_values(path, own_frame, labels)).ndim > 2:
        raise ValueError(f"{path} is in colour, and on other pixels than its scan: save its labels as numbers")
    turn, shift = to_mask[1::-1, 1::-1], to_mask[1::-1, 3]
    return scipy.ndimage.affine_transform(values, turn, shift, image.size, order=0, mode="grid-constant")

"""Predictions saved as NumPy arrays, whose extra axes are classes or a loop's frames."""

import functools
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from fapr_fast.data.case import listing, option
from fapr_fast.data.frames import decoding, require_within_limit, version

SUFFIXES = (".npz", ".npy")

_MAX_CLASSES = 32


class NotClassesError(ValueError):
    """An array's planes do not sum to 1, or cannot be told from its frames."""


def is_array(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def read_array(path: Path, frame: int | None = None, frames: int = 1) -> np.ndarray:
    """(H, W) or (class, H, W): the whole array, or one of the `frames` that it holds."""
    with decoding(path):
        if frames == 1:
            values = _read(path, 1)
            return values if values.ndim == 2 else np.moveaxis(values, int(np.argmin(values.shape)), 0)
        values = _read_loop(path, frames, version(path))
    axes = [axis for axis in (*range(values.ndim - 2), values.ndim - 1) if values.shape[axis] == frames]
    if values.ndim == 2 or not axes or axes[:2] == [0, 1]:
        raise NotClassesError(f"{path} is shaped {values.shape}: no single axis can be its loop's {frames} frames")
    return np.array(np.moveaxis(values, axes[0], 0)[frame])


@functools.lru_cache(2)
def _read_loop(path: Path, frames: int, _version: tuple[int, int]) -> np.ndarray:
    return _read(path, frames)


def _read(path: Path, frames: int) -> np.ndarray:
    if path.suffix.lower() == ".npy":
        with path.open("rb") as file:
            return _read_npy(file, frames)
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        known = [name for name in ("probabilities.npy", "softmax.npy") if name in names]
        if not known and len(names) != 1:
            raise ValueError(f"it holds {listing(names)}: name the prediction `probabilities`")
        with archive.open((known or names)[0]) as member:
            return _read_npy(member, frames)


def _read_npy(file: IO[bytes], frames: int) -> np.ndarray:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    sides = sorted(side for side in shape if side != 1)
    if frames in sides and len(sides) > 2:
        sides.remove(frames)
    if dtype.kind not in "biuf" or len(sides) not in (2, 3) or sides[0] == 0 or max(sides[:-2] or [0]) > _MAX_CLASSES:
        raise ValueError(f"it is {dtype} {shape}, not numbers shaped (H, W), (class, H, W) or (frames, H, W)")
    require_within_limit(*sides[-2:])
    file.seek(0)
    return npy.read_array(file, allow_pickle=False).squeeze()


def lesion_plane(path: Path, classes: np.ndarray, labels: tuple[int, ...], declared: bool) -> np.ndarray:
    """The lesion's classes, summed. `declared` labels are the predictions' own, not those of the reference masks."""
    is_softmax = np.abs(classes.sum(0, dtype=np.float32) - 1).max() < 0.02
    if not is_softmax and not (declared and classes.min() >= 0 and classes.max() <= 1):
        raise NotClassesError(
            f"the {len(classes)} planes of {path} do not sum to 1, so they are no softmax over classes: apply one "
            f"to logits, or name the lesion's plane, counted from 0, with {option('prediction_label')}"
        )
    if len(classes) == 2 and not declared:
        return classes[1]
    if not labels or not all(0 <= label < len(classes) for label in labels):
        raise ValueError(
            f"{path} holds the classes 0 to {len(classes) - 1}: pick the lesion's with --label or "
            + option("prediction_label")
        )
    chosen = classes[list(labels)]
    return chosen.sum(0, dtype=classes.dtype) if is_softmax else chosen.max(0)

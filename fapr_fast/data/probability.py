"""What a prediction's numbers mean: probabilities, a binary mask or labels."""

import functools
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from fapr_fast.data.case import listing
from fapr_fast.data.folders import ARRAY_SUFFIXES
from fapr_fast.data.frames import FILE_FAULTS, decoding, require_within_limit
from fapr_fast.data.images import frame_count
from fapr_fast.data.masks import COLOUR, MAX_LABEL, foreground, label_text, map_values

_MAX_CLASSES = 32
_PEERS_ASKED = 16
_WHITE = (255, 65535)
_OPTION = "--prediction-label (prediction_label= in read_cases)"


class Hints(NamedTuple):
    """What settles a file that could mean several things."""

    peers: Callable[[], frozenset[Path]]  # the same tool's other files
    labels: tuple[int, ...] = ()
    declared: bool = False  # the labels are the predictions' own, not borrowed from the reference masks


def read_probability(path: Path, frame: int | None, hints: Hints) -> np.ndarray:
    """The lesion's probability as float32 (H, W)."""
    if not _is_array(path):
        frames = frame_count(path)
        if frames > 1 and frame is None:
            raise ValueError(f"{path} has {frames} frames, and its image one")
        return _probability(path, map_values(path, frame if frames > 1 else None), hints)
    values = _read_array(path)
    if values.ndim == 2:
        return _probability(path, values, hints)
    return _probability(path, _lesion_plane(path, values, hints), Hints(hints.peers))


def _is_array(path: Path) -> bool:
    return path.suffix.lower() in ARRAY_SUFFIXES


def _read_array(path: Path) -> np.ndarray:
    with decoding(path):
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                return _read_npy(file)
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            known = [name for name in ("probabilities.npy", "softmax.npy") if name in names]
            if not known and len(names) != 1:
                raise ValueError(f"it holds {listing(names)}: name the prediction `probabilities`")
            with archive.open((known or names)[0]) as member:
                return _read_npy(member)


def _read_npy(file: IO[bytes]) -> np.ndarray:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    sides = sorted(side for side in shape if side != 1)
    if dtype.kind not in "biuf" or len(sides) not in (2, 3) or sides[0] == 0 or max(sides[:-2] or [0]) > _MAX_CLASSES:
        raise ValueError(f"it is {dtype} {shape}, not numbers shaped (H, W) or (class, H, W)")
    require_within_limit(*sides[-2:])
    file.seek(0)
    return npy.read_array(file, allow_pickle=False).squeeze()


def _lesion_plane(path: Path, values: np.ndarray, hints: Hints) -> np.ndarray:
    classes, labels = np.moveaxis(values, int(np.argmin(values.shape)), 0), hints.labels
    if len(classes) == 2 and not hints.declared:
        return classes[1]
    if not labels or not all(0 <= label < len(classes) for label in labels):
        raise ValueError(
            f"{path} holds the classes 0 to {len(classes) - 1}: pick the lesion's with --label or {_OPTION}"
        )
    return classes[list(labels)].sum(0, dtype=classes.dtype)


def _probability(path: Path, values: np.ndarray, hints: Hints) -> np.ndarray:
    low, high = values.min(), values.max()
    if values.dtype.kind == "f":
        if low >= -1e-3 and high <= 1 + 1e-3:  # half-precision softmax overshoots
            if hints.labels and _is_binary(values, 1) and 1 not in hints.labels and _peers_hold_label(path, hints):
                return np.zeros(values.shape, np.float32)
            return values.astype(np.float32).clip(0, 1)
        if not (low >= 0 and np.array_equal(values, values.round()) and high <= 255):
            raise ValueError(
                f"{path} holds values from {low:.4g} to {high:.4g}, not probabilities: apply a sigmoid or softmax first"
            )
        values, high = values.astype(np.uint8), int(high)
    if low < 0:
        raise ValueError(f"{path} holds negative whole numbers, which are neither labels nor probabilities")
    if _is_mask(path, values, int(low), int(high), hints):
        mask = _labelled(path, values, hints) if hints.labels else foreground(path, values, ())
        return mask.astype(np.float32)
    if high > 65535:
        raise ValueError(f"{path} holds values up to {high}, more than 16 bits")
    eight_bit = values.itemsize == 1 or (values.itemsize > 2 and high <= 255)
    return np.divide(values, 255 if eight_bit else 65535, dtype=np.float32)


def _is_binary(values: np.ndarray, high: int) -> bool:
    return np.count_nonzero(values) == np.count_nonzero(values == high)


def _is_mask(path: Path, values: np.ndarray, low: int, high: int, hints: Hints) -> bool:
    """A picture of a few values is a mask, or a probability map that found nothing. Its peers tell which."""
    binary = _is_binary(values, high)
    if high == 0 or high >= COLOUR or (binary and high in _WHITE):
        return True
    if not (high <= MAX_LABEL or (binary and low == 0) or (hints.labels and len(np.unique(values)) <= MAX_LABEL + 1)):
        return False
    if _is_array(path):
        return True
    masks, maps = _count_kinds(hints.peers(), _folder_version(path))
    if maps > masks:
        return False
    if (maps > 1 or maps == masks > 0) and not hints.declared:
        raise ValueError(
            f"{path} may be a mask or a faint probability map, and its folder holds both kinds: "
            f"name the lesion's value with {_OPTION}, or save probabilities as .npy"
        )
    return True


def _labelled(path: Path, values: np.ndarray, hints: Hints) -> np.ndarray:
    """Without the lesion's label, a file is a label map that found no lesion, or a binary mask."""
    lesion = np.isin(values, hints.labels)
    if 0 in hints.labels and not hints.declared:  # an inverted reference says nothing about another tool's background
        return foreground(path, values, ())
    if lesion.any() or not values.any():
        return lesion
    high = int(values.max())
    binary = _is_binary(values, high)
    if binary and all((label <= MAX_LABEL) != (high <= MAX_LABEL) for label in hints.labels):
        return values > 0  # class numbers and shades do not mix
    if _peers_hold_label(path, hints):
        return lesion
    if binary and high in _WHITE:
        return values > 0
    if hints.declared:
        return lesion
    raise ValueError(
        f"{path} holds {listing(map(label_text, np.unique(values).tolist()))}, and no prediction in its folder holds "
        f"the label {listing(map(label_text, hints.labels))}: name the lesion's value in predictions with {_OPTION}"
    )


def _folder_version(path: Path) -> int:
    return path.parent.stat().st_mtime_ns


@functools.lru_cache(maxsize=64)
def _count_kinds(peers: frozenset[Path], _version: int) -> tuple[int, int]:
    """How many of a sample look like masks, and how many like probability maps. An empty picture may be either."""
    files = sorted(path for path in peers if not _is_array(path))
    graded = []
    for path in files[:: max(1, len(files) // _PEERS_ASKED)]:
        with suppress(*FILE_FAULTS):
            levels = np.unique(map_values(path))
            if levels[-1] > 0:
                graded.append(len(levels) > MAX_LABEL + 1)
    return graded.count(False), graded.count(True)


def _peers_hold_label(path: Path, hints: Hints) -> bool:
    return _any_holds(hints.peers(), hints.labels, _folder_version(path))


@functools.lru_cache(maxsize=64)
def _any_holds(peers: frozenset[Path], labels: tuple[int, ...], _version: int) -> bool:
    # Not a sample: a lesion can be rare.
    for path in peers:
        with suppress(*FILE_FAULTS):
            frames = frame_count(path)
            for frame in range(frames) if frames > 1 else [None]:
                values = _read_array(path) if _is_array(path) else map_values(path, frame)
                if np.isin(values, labels).any() and len(np.unique(values)) <= MAX_LABEL + 1:
                    return True
    return False

"""What a prediction's numbers mean: probabilities, a binary mask or labels."""

import functools
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from fapr_fast.data.arrays import NotClassesError, is_array, lesion_plane, read_array
from fapr_fast.data.case import Case, Mends, listing, option
from fapr_fast.data.frames import FILE_FAULTS, Size, require_same_aspect, version
from fapr_fast.data.images import frame_count, read_header
from fapr_fast.data.masks import foreground, inside_of_outline, upright
from fapr_fast.data.names import ROLE_WORDS, stem_of, stem_words, suffix_of
from fapr_fast.data.shades import (
    COLOUR,
    MAX_LABEL,
    flattened,
    frames_wanted,
    is_binary,
    label_text,
    map_values,
    overview,
    values_on_scan,
)

_PEERS_ASKED = 16
_WHITE = (255, 65535)
_OPTION = option("prediction_label")


class Hints(NamedTuple):
    """What settles a file that could mean several things."""

    peers: Callable[[], frozenset[Path]]  # the same tool's other files
    labels: tuple[int, ...] = ()
    declared: bool = False  # the labels are the predictions' own, not borrowed from the reference masks


def load_prediction(source: Case | str | Path, size: Size | None = None) -> torch.Tensor:
    """The lesion's probability as float32 (1, H, W), resized to `size`.

    Given a case, reads its prediction, with its labels, upright and at its image's size.
    """
    if isinstance(source, Case):
        if source.prediction is None:
            raise ValueError(f"{source.name} has no prediction: add a `prediction` column, or pass --predictions")
        path, image, mends = source.prediction, read_header(source.image), source.mends
        values = _of_case(source, path)
        if mends.fill_outlines and (filled := inside_of_outline(values >= 0.5)) is not None:
            values = filled.astype(np.float32)
        values = upright(source, path, values.T.copy() if mends.transpose_predictions else values, image)
        size = size or image.size
    else:
        path, mends = Path(source), Mends()
        values = _read(path, Hints(lambda: _named_alike(path)))
    probability = torch.from_numpy(values)[None]
    if size is not None and probability.shape[1:] != tuple(size):
        if not mends.stretch:
            require_same_aspect(path, values.shape, size, "transpose_predictions")
        probability = F.interpolate(probability[None], tuple(size), mode="bilinear", antialias=True)[0].clamp_(0, 1)
    return probability


def _of_case(case: Case, path: Path) -> np.ndarray:
    hints = Hints(lambda: _peers(path, case), case.prediction_labels or case.labels, bool(case.prediction_labels))
    if (mask := case.predicted_mask) is None:
        return _read(path, hints, case)
    with suppress(NotClassesError):
        if (values := _read(path, hints, case)).shape == read_header(mask).size:
            return values
    return _read(mask, hints._replace(peers=lambda: _named_alike(mask)), case)


def _peers(path: Path, case: Case) -> frozenset[Path]:
    """The other cases' predictions. A lone case has only file names to go by, if they set scans and masks apart."""
    if len(case.peers) > 1 and path in case.peers:
        return case.peers
    alike = _named_alike(path)
    return alike if alike.isdisjoint((case.image, *case.masks)) else frozenset([path])


def _named_alike(path: Path) -> frozenset[Path]:
    return _files_like(path.parent, _kind(path), version(path.parent))


def _kind(path: Path) -> frozenset[str]:
    return ROLE_WORDS.intersection(stem_words(stem_of(path))) | {suffix_of(path)}


@functools.lru_cache(maxsize=64)
def _files_like(folder: Path, kind: frozenset[str], _version: tuple[int, int]) -> frozenset[Path]:
    return frozenset(path for path in folder.iterdir() if _kind(path) == kind)


def _read(path: Path, hints: Hints, case: Case | None = None) -> np.ndarray:
    """The lesion's probability as float32 (H, W): on the case's frame, or else from a file of one frame."""
    if is_array(path):
        values = (
            read_array(path, case.frame, frames_wanted(path, case, frame_count(case.image)))
            if case
            else read_array(path)
        )
        if values.ndim == 3:
            values, hints = lesion_plane(path, values, hints.labels, hints.declared), Hints(hints.peers)
    elif case is None and (frames := frame_count(path)) > 1:
        raise ValueError(f"{path} has {frames} frames: pass the case of the one to read")
    else:
        values = values_on_scan(path, case, hints.labels) if case else map_values(path, None, hints.labels)
        flat = _shown(path, values, hints.labels)
        if flat is not values and (hints.declared or values.max() >= COLOUR or not _peers_are_maps(path, hints)):
            values = flat
    return _probability(path, values, hints)


def _shown(path: Path, values: np.ndarray, labels: tuple[int, ...]) -> np.ndarray:
    """A picture's values, less their noise if it is painted in colours or in a flat grey that is no probability."""
    if values.max() >= COLOUR:
        if (flat := flattened(values, labels)) is None:
            raise ValueError(f"{path} is a colour map or an overlay: save masks in flat colours, probabilities in grey")
        return flat
    shade = any(not 0 < label <= MAX_LABEL for label in labels)
    if values.dtype == np.uint8 and (shade or path.suffix.lower() in (".jpg", ".jpeg")):
        greys = np.count_nonzero(values > 24) > 1.25 * np.count_nonzero(values > 204)
        if (greys or 0 in labels) and (flat := flattened(values, labels)) is not None:
            # What flattens to black and white alone may be a confident probability map.
            return flat if 0 in labels or ((flat > 24) & (flat <= 204)).any() else values
    return values


def _probability(path: Path, values: np.ndarray, hints: Hints) -> np.ndarray:
    low, high = values.min(), values.max()
    if values.dtype.kind == "f":
        if low >= -1e-3 and high <= 1 + 1e-3:  # half-precision softmax overshoots
            if hints.labels and is_binary(values, 1) and 1 not in hints.labels and _peers_hold_label(path, hints):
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


def _is_mask(path: Path, values: np.ndarray, low: int, high: int, hints: Hints) -> bool:
    """A picture of a few values is a mask, or a probability map that found nothing. Its peers tell which."""
    binary = is_binary(values, high)
    if high == 0 or high >= COLOUR or (binary and high in _WHITE):
        return True
    if not (high <= MAX_LABEL or (binary and low == 0) or (hints.labels and len(np.unique(values)) <= MAX_LABEL + 1)):
        return False
    return is_array(path) or not _peers_are_maps(path, hints)


def _peers_are_maps(path: Path, hints: Hints) -> bool:
    masks, maps = _count_kinds(hints.peers(), hints.labels, version(path.parent))
    if maps <= masks and (maps > 1 or maps == masks > 0) and not hints.declared:
        raise ValueError(
            f"{path} may be a mask or a faint probability map, and its folder holds both kinds: "
            f"name the lesion's value with {_OPTION}, or save probabilities as .npy"
        )
    return maps > masks


def _labelled(path: Path, values: np.ndarray, hints: Hints) -> np.ndarray:
    """Without the lesion's label, a file is a label map that found no lesion, or a binary mask."""
    lesion = np.isin(values, hints.labels)
    if 0 in hints.labels and not hints.declared:  # an inverted reference says nothing about another tool's background
        return foreground(path, values, ())
    if lesion.any() or not values.any():
        return lesion
    high = int(values.max())
    binary = is_binary(values, high)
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


@functools.lru_cache(maxsize=64)
def _count_kinds(peers: frozenset[Path], labels: tuple[int, ...], _version: tuple[int, int]) -> tuple[int, int]:
    """How many of a sample look like masks, and how many like probability maps. An empty picture may be either."""
    files = sorted(path for path in peers if not is_array(path))
    graded = []
    for path in files[:: max(1, len(files) // _PEERS_ASKED)]:
        with suppress(*FILE_FAULTS):
            levels = np.unique(_shown(path, overview(path, labels), labels))
            if levels[-1] > 0:
                graded.append(len(levels) > MAX_LABEL + 1)
    return graded.count(False), graded.count(True)


def _peers_hold_label(path: Path, hints: Hints) -> bool:
    return _any_holds(hints.peers(), hints.labels, version(path.parent))


@functools.lru_cache(maxsize=64)
def _any_holds(peers: frozenset[Path], labels: tuple[int, ...], _version: tuple[int, int]) -> bool:
    # Not a sample: a lesion can be rare.
    for path in peers:
        with suppress(*FILE_FAULTS):
            frames = 1 if is_array(path) else frame_count(path)
            for frame in range(frames) if frames > 1 else [None]:
                values = read_array(path) if is_array(path) else _shown(path, map_values(path, frame, labels), labels)
                if np.isin(values, labels).any() and len(np.unique(values)) <= MAX_LABEL + 1:
                    return True
    return False

"""Another tool's masks or probabilities: reading them, and pairing them with cases."""

import functools
import os
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
import torch
import torch.nn.functional as F

from fapr_fast.data import pictures
from fapr_fast.data.case import Case, listing, name_key
from fapr_fast.data.folders import ARRAY_SUFFIXES, best_prediction, is_prediction, visible_files, without_channel
from fapr_fast.data.frames import FILE_FAULTS, Size, decoding, require_same_aspect, require_within_limit
from fapr_fast.data.images import frame_count, image_size
from fapr_fast.data.masks import COLOUR, MAX_LABEL, foreground, map_values

# Subfolders of `fapr predict`'s output that hold no masks.
PROBABILITY_FOLDER, OVERLAY_FOLDER = "probabilities", "overlays"

_MAX_CLASSES = 32
_NEIGHBOURS_ASKED = 16
_DECORATION = re.compile(r"[ _.-](pred|prediction|prob|probability|mask|seg|segmentation)$")


def load_prediction(source: Case | str | Path, size: Size | None = None) -> torch.Tensor:
    """The lesion's probability as float32 (1, H, W), resized to `size`.

    Given a case, reads its prediction, with its labels, at its image's size.
    """
    if isinstance(source, Case):
        if source.prediction is None:
            raise ValueError(f"{source.name} has no prediction: add a `prediction` column, or pass --predictions")
        path, labels, frame, size = source.prediction, source.labels, source.frame, size or image_size(source)
    else:
        path, labels, frame = Path(source), (), None
    if path.suffix.lower() in ARRAY_SUFFIXES:
        values = _lesion_plane(path, _read_array(path), labels)
    else:
        frames = frame_count(path)
        if frames > 1 and frame is None:
            raise ValueError(f"{path} has {frames} frames, and its image one")
        values = map_values(path, frame if frames > 1 else None)
    probability = torch.from_numpy(_probability(path, values, labels))[None]
    if size is not None and probability.shape[1:] != tuple(size):
        require_same_aspect(path, values.shape, size)
        probability = F.interpolate(probability[None], tuple(size), mode="bilinear", antialias=True)[0].clamp_(0, 1)
    return probability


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


def _lesion_plane(path: Path, values: np.ndarray, labels: tuple[int, ...]) -> np.ndarray:
    if values.ndim == 2:
        return values
    classes = np.moveaxis(values, int(np.argmin(values.shape)), 0)
    if not labels and len(classes) == 2:
        return classes[1]
    if not labels or not all(0 <= label < len(classes) for label in labels):
        raise ValueError(
            f"{path} holds the classes 0 to {len(classes) - 1}: pick the lesion's with --label (label= in read_cases)"
        )
    return classes[list(labels)].sum(0, dtype=classes.dtype)


def _probability(path: Path, values: np.ndarray, labels: tuple[int, ...]) -> np.ndarray:
    low, high = values.min(), values.max()
    if values.dtype.kind == "f":
        if low >= -1e-3 and high <= 1 + 1e-3:  # half-precision softmax overshoots
            return values.astype(np.float32).clip(0, 1)
        if not (low >= 0 and np.array_equal(values, values.round()) and high <= 255):
            raise ValueError(
                f"{path} holds values from {low:.4g} to {high:.4g}, not probabilities: apply a sigmoid or softmax first"
            )
        values = values.astype(np.uint8)
    if low < 0:
        raise ValueError(f"{path} holds negative whole numbers, which are neither labels nor probabilities")
    if high >= COLOUR or (high <= MAX_LABEL and not (high and _among_probabilities(path))):
        return foreground(path, values, labels).astype(np.float32)
    eight_bit = values.itemsize == 1 or (high == 255 and np.isin(values, (0, 255)).all())
    eight_bit |= values.itemsize > 2 and high <= 255
    if high > 65535:
        raise ValueError(f"{path} holds values up to {high}, more than 16 bits")
    return np.divide(values, 255 if eight_bit else 65535, dtype=np.float32)


def _among_probabilities(path: Path) -> bool:
    """A picture of zeros and ones is a mask, or a probability map that found nothing. Its neighbours tell which."""
    return path.suffix.lower() in pictures.SUFFIXES and _mostly_graded(path.parent, path.parent.stat().st_mtime_ns)


@functools.lru_cache(maxsize=64)
def _mostly_graded(folder: Path, _changed: int) -> bool:
    files = sorted(path for path in folder.iterdir() if path.suffix.lower() in pictures.SUFFIXES)
    votes = []
    for path in files[:: max(1, len(files) // _NEIGHBOURS_ASKED)]:
        with suppress(*FILE_FAULTS):
            levels = np.unique(map_values(path))
            if levels[-1] > MAX_LABEL:
                votes.append(len(levels) > MAX_LABEL + 1)
    return 2 * sum(votes) > len(votes)


def with_predictions(cases: Iterable[Case], folder: str | Path) -> list[Case]:
    """Pair each case with the file in `folder` that bears its name, or with None."""
    folder = Path(folder).absolute()
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no folder of predictions at {folder}")
    exact: dict[str, list[Path]] = defaultdict(list)
    decorated: dict[str, list[Path]] = defaultdict(list)
    cases = list(cases)
    scans = {os.path.normpath(case.image.absolute()) for case in cases}  # a scan bears its case's name too
    for path in visible_files(folder):
        *subfolders, _ = path.relative_to(folder).parts
        is_extra = subfolders[:1] in ([PROBABILITY_FOLDER], [OVERLAY_FOLDER])
        if not is_extra and is_prediction(path) and os.path.normpath(path) not in scans:
            key = name_key(path.stem)
            exact[key].append(path)
            exact[name_key("_".join((*subfolders, path.stem)))].append(path)
            decorated[_DECORATION.sub("", key)].append(path)

    # A file may bear the image's name rather than the case's, as long as that points to one case only.
    names = [{name_key(case.name): None, name_key(case.image.stem): None} for case in cases]
    for keys in names:
        keys |= {without_channel(key): None for key in keys}
    claims = Counter(key for keys in names for key in keys)

    def find(own: str, *others: str) -> Path | None:
        for key in (own, *(key for key in others if claims[key] == 1)):
            if found := exact.get(key) or decorated.get(key):
                return best_prediction(found)
        return None

    return [replace(case, prediction=find(*keys)) for case, keys in zip(cases, names, strict=True)]

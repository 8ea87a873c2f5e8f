"""Another tool's masks or probabilities: pairing them with cases, and aligning them with the scans."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F

from fapr_fast.data.case import Case, name_key
from fapr_fast.data.folders import best_prediction, is_prediction, visible_files, without_channel
from fapr_fast.data.frames import Size, require_same_aspect
from fapr_fast.data.images import read_header
from fapr_fast.data.masks import upright
from fapr_fast.data.probability import Hints, read_probability

# Subfolders of `fapr predict`'s output that hold no masks.
PROBABILITY_FOLDER, OVERLAY_FOLDER = "probabilities", "overlays"

_DECORATION = re.compile(r"[ _.-](pred|prediction|prob|probability|mask|seg|segmentation)$")


def load_prediction(source: Case | str | Path, size: Size | None = None) -> torch.Tensor:
    """The lesion's probability as float32 (1, H, W), resized to `size`.

    Given a case, reads its prediction, with its labels, upright and at its image's size.
    """
    if isinstance(source, Case):
        if source.prediction is None:
            raise ValueError(f"{source.name} has no prediction: add a `prediction` column, or pass --predictions")
        path, image, own = source.prediction, read_header(source.image), source.prediction_labels
        hints = Hints(lambda: _peers(path, source), own or source.labels, declared=bool(own))
        values, size = upright(source, path, read_probability(path, source.frame, hints), image), size or image.size
    else:
        path = Path(source)
        values = read_probability(path, None, Hints(lambda: _named_alike(path)))
    probability = torch.from_numpy(values)[None]
    if size is not None and probability.shape[1:] != tuple(size):
        require_same_aspect(path, values.shape, size)
        probability = F.interpolate(probability[None], tuple(size), mode="bilinear", antialias=True)[0].clamp_(0, 1)
    return probability


def _peers(path: Path, case: Case) -> frozenset[Path]:
    """The other cases' predictions. A lone case has only file names to go by, if they set scans and masks apart."""
    if len(case.peers) > 1 and path in case.peers:
        return case.peers
    alike = _named_alike(path)
    return alike if alike.isdisjoint((case.image, *case.masks)) else frozenset([path])


def _named_alike(path: Path) -> frozenset[Path]:
    return _files_ending(path.parent, _ending(path), path.parent.stat().st_mtime_ns)


def _ending(path: Path) -> str:
    decoration = _DECORATION.search(name_key(path.stem))
    return (decoration[0] if decoration else "") + path.suffix.lower()


@functools.lru_cache(maxsize=64)
def _files_ending(folder: Path, ending: str, _version: int) -> frozenset[Path]:
    return frozenset(path for path in folder.iterdir() if _ending(path) == ending)


def with_peers(cases: list[Case]) -> list[Case]:
    """Tell each case the other cases' predictions in its prediction's folder."""
    in_folder = defaultdict(list)
    for case in cases:
        if case.prediction:
            in_folder[case.prediction.parent].append(case.prediction)
    peers = {folder: frozenset(paths) for folder, paths in in_folder.items()}
    return [replace(case, peers=peers[case.prediction.parent]) if case.prediction else case for case in cases]


def with_predictions(cases: Iterable[Case], folder: str | Path) -> list[Case]:
    """Pair each case with the file in `folder` that bears its name, or with None.

    Scans bear their cases' names too, and so do reference masks. Those are paired only from a folder of their own.
    """
    folder = Path(folder).absolute()
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no folder of predictions at {folder}")
    real_folder = functools.cache(Path.resolve)

    def real(path: Path) -> Path:
        return real_folder(path.parent) / path.name

    cases = list(cases)
    scans, references = {real(case.image) for case in cases}, {real(mask) for case in cases for mask in case.masks}
    files = {path: real(path) for path in visible_files(folder) if is_prediction(path)}
    inside = set(files.values())
    others = [path for path, location in files.items() if location not in scans and location not in references]
    found = _pair(cases, folder, others)
    only_masks = inside.isdisjoint(scans) and set(map(_ending, others)) <= set(map(_ending, references))
    if only_masks and not any(found):
        for case in cases:
            if len({real(mask) in inside for mask in case.masks}) > 1:
                raise ValueError(
                    f"{folder} was read as part of the reference masks of {case.name}: "
                    "name it as predictions= or skip= in read_cases"
                )
        found = _pair(cases, folder, files)
    return with_peers([replace(case, prediction=path) for case, path in zip(cases, found, strict=True)])


def _pair(cases: list[Case], folder: Path, files: Iterable[Path]) -> list[Path | None]:
    exact: dict[str, list[Path]] = defaultdict(list)
    decorated: dict[str, list[Path]] = defaultdict(list)
    for path in files:
        *subfolders, _ = path.relative_to(folder).parts
        if subfolders[:1] not in ([PROBABILITY_FOLDER], [OVERLAY_FOLDER]):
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

    return [find(*keys) for keys in names]

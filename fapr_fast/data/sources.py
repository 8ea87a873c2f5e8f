"""From a CSV, a folder or a file to named cases."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import get_args

from fapr_fast.data import dicom, pictures
from fapr_fast.data.case import Case, MaskOrientation, listing, name_key, require_distinct_names
from fapr_fast.data.folders import read_folder
from fapr_fast.data.frames import FILE_FAULTS
from fapr_fast.data.images import frame_count, is_image
from fapr_fast.data.masks import parse_label
from fapr_fast.data.predictions import with_peers, with_predictions
from fapr_fast.data.table import read_table

log = logging.getLogger(__name__)


def read_cases(
    source: str | Path,
    *,
    label: int | str | Iterable[int | str] = (),
    predictions: str | Path | None = None,
    prediction_label: int | str | Iterable[int | str] = (),
    skip: str | Path | Iterable[str | Path | None] = (),
    mask_orientation: MaskOrientation | None = None,
    encoding: str = "utf-8",
) -> list[Case]:
    """List the cases of a CSV, a data set's folder or one image file. Each frame of a loop is a case.

    label: the lesion's value or values, in masks that hold several.
    predictions: a folder of another tool's masks or probabilities, paired by name.
    prediction_label: the lesion's value or values in predictions, where they are not `label`.
    skip: further folders of predictions inside a data set's folder, which hold no scans or reference masks.
    mask_orientation: whether masks and predictions lie on EXIF-rotated images as "displayed" or as "stored".
    encoding: the CSV's.
    """
    if mask_orientation not in (None, *get_args(MaskOrientation)):
        raise ValueError(f"mask_orientation is 'displayed' or 'stored', not {mask_orientation!r}")
    labels, own_labels = _labels(label), _labels(prediction_label)
    source = Path(source).absolute()
    if not source.exists():
        raise FileNotFoundError(f"{source} does not exist")
    if source.is_dir():
        found, unpaired = read_folder(source, [predictions, *([skip] if isinstance(skip, str | Path) else skip)])
        if unpaired:
            log.warning("Left out, as masks that match no image: %s", listing(unpaired, limit=3))
    elif is_image(source):
        found = [Case("", source)]
    elif source.suffix.lower() in (".csv", ".tsv", ".txt"):
        found = read_table(source, encoding)
    else:
        raise ValueError(f"{source} is not a CSV, a folder, or an image (PNG, JPEG, TIFF, BMP, GIF, WebP or DICOM)")
    if not found:
        raise ValueError(f"{source} holds no images")
    cases = [
        frame
        for case, name in zip(found, _names(found), strict=True)
        for frame in _frames(
            replace(case, name=name, labels=labels, prediction_labels=own_labels, mask_orientation=mask_orientation)
        )
    ]
    require_distinct_names(cases)
    return with_peers(cases) if predictions is None else with_predictions(cases, predictions)


def _labels(given: int | str | Iterable[int | str]) -> tuple[int, ...]:
    return tuple(map(parse_label, given if isinstance(given, Iterable) and not isinstance(given, str) else [given]))


def _stem(path: Path) -> str:
    # The last number of a DICOM identifier is not a suffix.
    return path.stem if path.suffix.lower() in pictures.SUFFIXES | dicom.SUFFIXES else path.name


def _names(cases: list[Case]) -> list[str]:
    """Each case's own name, or its image's stem, with folders in front where stems repeat."""
    names = [case.name or _stem(case.image) for case in cases]
    namesakes = defaultdict(list)
    for index, case in enumerate(cases):
        if not case.name:
            namesakes[name_key(names[index])].append(index)
    taken = {name_key(case.name) for case in cases}
    for key, indices in namesakes.items():
        if len(indices) == 1 and key not in taken:
            taken.add(key)
            indices.clear()
    for indices in filter(None, namesakes.values()):
        folders = [Path(os.path.normpath(cases[index].image.parent)) for index in indices]
        shared = os.path.commonpath(folders)
        for index, folder in zip(indices, folders, strict=True):
            name = first = "_".join((*folder.relative_to(shared).parts, names[index]))
            copy = 1
            while name_key(name) in taken:
                copy += 1
                name = f"{first}_{copy}"
            taken.add(name_key(name))
            names[index] = name
    return names


def _frames(case: Case) -> Iterator[Case]:
    try:
        count = frame_count(case.image)
    except FILE_FAULTS:  # reported when the case is loaded, so that the others can go ahead
        count = 1
    if count == 1:
        yield case
    else:
        yield from (replace(case, name=f"{case.name}_frame{index:04d}", frame=index) for index in range(count))

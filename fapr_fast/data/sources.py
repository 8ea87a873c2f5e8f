"""From a CSV, a folder or a file to named cases."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

from fapr_fast.data import table
from fapr_fast.data.case import (
    Case,
    MaskOrientation,
    Mends,
    frame_name,
    listing,
    name_key,
    printable,
    require_distinct_names,
)
from fapr_fast.data.folders import Layout, read_folder
from fapr_fast.data.frames import FILE_FAULTS
from fapr_fast.data.images import frame_count, is_image
from fapr_fast.data.names import stem_of
from fapr_fast.data.plausible import require_plausible_masks
from fapr_fast.data.predictions import with_peers, with_predictions
from fapr_fast.data.shades import parse_label
from fapr_fast.data.spacing import spacing_of

log = logging.getLogger(__name__)


def read_cases(
    source: str | Path,
    *,
    images: str | Iterable[str] = (),
    masks: str | Iterable[str] = (),
    column: Mapping[str, str | Iterable[str]] | None = None,
    label: int | str | Iterable[int | str] = (),
    predictions: str | Path | None = None,
    prediction_label: int | str | Iterable[int | str] = (),
    prediction_split: str | None = None,
    skip: str | Path | Iterable[str | Path | None] = (),
    unmasked: Literal["normal", "skip"] | None = None,
    fill_outlines: bool = False,
    stretch: bool = False,
    transpose_masks: bool = False,
    transpose_predictions: bool = False,
    mask_orientation: MaskOrientation | None = None,
    encoding: str = "utf-8",
) -> list[Case]:
    """List the cases of a table (CSV or .xlsx), a data set's folder or one image file. Each frame of a loop is a case.

    images, masks: patterns such as "scan_{id}.png", where the files' names and contents leave a doubt.
    column: a table's heading for each role, such as {"split": "Set"}. An empty heading means that it has none.
    label: the lesion's value or values, in masks that hold several.
    predictions: a folder or pattern of another tool's masks or probabilities, paired by name.
    prediction_label: the lesion's value or values in predictions, where they are not `label`.
    prediction_split: whose the predictions are, where the scans of several splits share their names.
    skip: further folders of predictions inside a data set's folder, which hold no scans or reference masks.
    unmasked: whether scans without a mask are "normal", with no lesion, or are left out.
    fill_outlines, stretch, transpose_masks, transpose_predictions: mend masks and predictions that were saved so.
    mask_orientation: whether masks and predictions lie on EXIF-rotated images as "displayed" or as "stored".
    encoding: the CSV's.
    """
    if mask_orientation not in (None, *get_args(MaskOrientation)):
        raise ValueError(f"mask_orientation is 'displayed' or 'stored', not {mask_orientation!r}")
    if unmasked not in (None, "normal", "skip"):
        raise ValueError(f"unmasked is 'normal' or 'skip', not {unmasked!r}")
    labels, own_labels = _labels(label), _labels(prediction_label)
    mends = Mends(fill_outlines, stretch, transpose_masks, transpose_predictions, unmasked == "normal")
    path, patterns = Path(source).absolute(), (_texts(images), _texts(masks))

    def layout() -> Layout:
        skipped = [predictions, *([skip] if isinstance(skip, str | Path) else skip)]
        return read_folder(path if path.is_dir() else path.parent, skipped, *patterns)

    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if path.is_file() and path.suffix.lower() in table.SUFFIXES:
        columns = {role.lower(): _texts(headings) for role, headings in (column or {}).items()}
        found = table.read_table(path, encoding, columns, layout, any(patterns))
    elif column:
        raise ValueError(f"--column is for a table, and {path} is none")
    elif path.is_dir():
        found = layout().cases
    elif not is_image(path):
        raise ValueError(
            f"{path} is not a CSV or .xlsx table, a folder, or an image (PNG, JPEG, DICOM, NIfTI, MP4, ...)"
        )
    elif any(patterns):
        raise ValueError(f"--images and --masks are for a folder or a table, and {path} is one image")
    else:
        found = [Case("", path)]
    if unsized := [case for case in found if case.metadata.get("spacing") and not spacing_of(case)]:
        cells = listing(dict.fromkeys(repr(case.metadata["spacing"]) for case in unsized))
        log.warning("No millimetres for %d scans, whose spacing is not one or two lengths: %s", len(unsized), cells)
    named = [
        frame
        for case, name in zip(found, _names(found), strict=True)
        if case.masks or unmasked != "skip"
        for frame in _frames(
            replace(
                case,
                name=name,
                labels=labels,
                prediction_labels=own_labels,
                mask_orientation=mask_orientation,
                mends=mends,
            )
        )
    ]
    if not named:
        raise ValueError(f"{path} holds no images" + (" with a mask" if found else ""))
    require_distinct_names(named)
    require_plausible_masks(named)
    return with_peers(named) if predictions is None else with_predictions(named, predictions, prediction_split)


def _texts(given: str | Path | Iterable[str]) -> list[str]:
    return [str(given)] if isinstance(given, str | Path) else list(map(str, given))


def _labels(given: int | str | Iterable[int | str]) -> tuple[int, ...]:
    return tuple(map(parse_label, given if isinstance(given, Iterable) and not isinstance(given, str) else [given]))


def _names(cases: list[Case]) -> list[str]:
    """Each case's own name, or its image's stem, with folders in front where stems repeat."""
    names = [case.name or printable(stem_of(case.image)) for case in cases]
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
            name = first = printable("_".join((*folder.relative_to(shared).parts, names[index])))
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
        yield from (replace(case, name=frame_name(case.name, index), frame=index) for index in range(count))

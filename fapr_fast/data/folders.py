"""Data sets as they ship: which files in a folder are scans, and which masks belong to each."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fapr_fast.data.case import SPLIT_SPELLINGS, Case, Split, listing, name_key
from fapr_fast.data.images import is_image

ARRAY_SUFFIXES = (".npz", ".npy")

_CLUTTER = {"__macosx", "@eadir", "$recycle.bin", "dicomdir"}
_ROLE_OF_WORD = {
    **dict.fromkeys(["image", "images", "img", "imgs", "original", "originals", "scan", "scans"], "image"),
    **dict.fromkeys(["mask", "masks", "label", "labels", "gt", "groundtruth", "annotation", "annotations"], "mask"),
    **dict.fromkeys(["pred", "preds", "prediction", "predictions"], "prediction"),
}
_MASK_STEM = re.compile(r"(.+)[ _.-](?:mask|gt|seg|segmentation|label)(?:[ _-]?\d+)?|(?:mask|gt|label)[ _-](.+)")
_IMAGE_STEM = re.compile(r"^(?:image|img)[ _-]|[ _-](?:image|img)$")

_Place = tuple[str, ...]  # a folder's words, less those that say what it holds: test-image and test-mask share one


class Layout(NamedTuple):
    cases: list[Case]  # not yet named
    unpaired_masks: list[Path]


def visible_files(root: Path) -> Iterator[Path]:
    """Every file under `root`, in order, without what operating systems and archivers leave behind."""

    def visible(names: list[str]) -> list[str]:
        return sorted(name for name in names if not name.startswith(".") and name.lower() not in _CLUTTER)

    def refuse(error: OSError) -> None:
        raise ValueError(f"cannot list {error.filename}: {error.strerror}")

    for folder, subfolders, files in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(folder)
        above = {step.resolve() for step in (here, *here.parents)} if subfolders else set()
        subfolders[:] = [name for name in visible(subfolders) if (here / name).resolve() not in above]
        yield from (here / name for name in visible(files))


def is_prediction(path: Path) -> bool:
    return path.suffix.lower() in ARRAY_SUFFIXES or is_image(path)


def best_prediction(paths: Iterable[Path]) -> Path:
    """The one file to read. nnU-Net saves both a mask and probabilities, which say more."""
    paths = sorted(set(paths))
    arrays = [path for path in paths if path.suffix.lower() in ARRAY_SUFFIXES]
    if len(arrays or paths) > 1 or len({path.parent for path in paths}) > 1:
        raise ValueError(f"several predictions bear one case's name: {listing(paths)}")
    return (arrays or paths)[0]


def without_channel(stem: str) -> str:
    """nnU-Net's scan `x_0000` goes with the mask `x`."""
    return stem.removesuffix("_0000")


def folder_words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W_]+", re.sub(r"ground[ _-]truth", "groundtruth", name_key(spaced)))


def _role_and_place(folder: Path) -> tuple[str, _Place]:
    role, place = "image", []
    for part in folder.parts:
        if role == "mask" and part == "0" == folder.name:  # U-KAN and UNet++ keep the one class in masks/0
            continue
        words = folder_words(part)
        roles = {_ROLE_OF_WORD[word] for word in words if word in _ROLE_OF_WORD}
        # "Dataset_BUSI_with_GT" and "images_and_masks" hold both kinds; "mask_images" holds masks.
        if roles and not {"with", "and"} & set(words):
            role = next(kind for kind in ("prediction", "mask", "image") if kind in roles)
        place += [word for word in words if word not in _ROLE_OF_WORD]
    return role, tuple(place)


def _split_of(place: _Place) -> Split | None:
    named = {SPLIT_SPELLINGS[word] for word in place if word in SPLIT_SPELLINGS}
    return named.pop() if len(named) == 1 else None


def _is_for_training(place: _Place) -> bool:
    splits = {SPLIT_SPELLINGS.get(word) for word in place}
    return ("train" in splits or "trainval" in place) and "test" not in splits


def _is_within(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())


def read_folder(root: Path, skip: Iterable[str | Path | None] = ()) -> Layout:
    """`skip` are folders of predictions, which hold no scans or reference masks whatever they are called."""
    below = [Path(folder) for folder in skip if folder is not None and not _is_within(root, Path(folder))]
    images: list[tuple[_Place, str, Path]] = []
    others: list[tuple[str, _Place, str, Path]] = []
    folders: dict[Path, tuple[str, _Place]] = {}
    for path in visible_files(root):
        if path.parent not in folders:
            role, place = _role_and_place(path.parent.relative_to(root))
            skipped = any(_is_within(path.parent, folder) for folder in below)
            folders[path.parent] = ("skipped" if skipped else role, place)
        role, place = folders[path.parent]
        if role == "skipped" or not (is_prediction(path) if role == "prediction" else is_image(path)):
            continue
        stem = name_key(path.stem)
        if role == "image" and not _MASK_STEM.fullmatch(stem):
            images.append((place, stem, path))
        else:
            others.append(("mask" if role == "image" else role, place, stem, path))

    owners: dict[tuple[_Place, str], list[Path]] = defaultdict(list)
    for place, stem, path in images:
        for key in {stem, without_channel(stem), _IMAGE_STEM.sub("", stem)}:
            owners[place, key].append(path)
    paired: dict[tuple[str, Path], list[Path]] = defaultdict(list)
    unpaired = []
    for role, place, stem, path in others:
        bare = match[1] or match[2] if (match := _MASK_STEM.fullmatch(stem)) else stem
        found = owners.get((place, stem)) or owners.get((place, bare), [])
        for image in found:
            paired[role, image].append(path)
        if role == "mask" and not found:
            unpaired.append(path)

    cases = []
    for place, _, path in images:
        prediction = best_prediction(found) if (found := paired.get(("prediction", path), [])) else None
        metadata = {"folder": path.parent.relative_to(root).as_posix()} if len(folders) > 1 else {}
        masks = tuple(paired.get(("mask", path), ()))
        split, development = _split_of(place), _is_for_training(place)
        cases.append(Case("", path, masks, split, prediction=prediction, metadata=metadata, development=development))
    if not any(case.split == "val" for case in cases):  # validation cases have to come out of a train folder
        cases = [replace(case, split=None) if case.split == "train" else case for case in cases]
    return Layout(cases, unpaired)

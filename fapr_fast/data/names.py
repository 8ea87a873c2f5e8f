"""What the words in file names say, and which file belongs to which scan by name."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from pathlib import PurePath
from typing import NamedTuple

from fapr_fast.data.case import SPLIT_SPELLINGS, Split, name_key, printable

Words = tuple[str, ...]

IMAGE_WORDS = frozenset(["image", "images", "img", "imgs", "original", "originals", "scan", "scans"])
MASK_WORDS = frozenset(["mask", "masks", "label", "labels", "gt", "groundtruth", "annotation", "annotations", "seg"])
PREDICTION_WORDS = frozenset(["pred", "preds", "prediction", "predictions", "prob", "probability"])
VIEW_WORDS = frozenset(["overlay", "overlays", "viz", "visualization", "visualisation", "preview", "superpixels"])
ROLE_WORDS = IMAGE_WORDS | MASK_WORDS | PREDICTION_WORDS | {"segmentation"}


def suffix_of(path: PurePath) -> str:
    """In lower case. `.nii.gz` is one suffix, and the last number of a DICOM identifier is none."""
    if path.name.lower().endswith(".nii.gz"):
        return ".nii.gz"
    return path.suffix.lower() if path.suffix[1:2].isalpha() else ""


def stem_of(path: PurePath) -> str:
    return path.name[: len(path.name) - len(suffix_of(path))]


def stem_words(stem: str) -> Words:
    """Runs of letters in lower case, and numbers without their leading zeros."""
    return tuple(word.lstrip("0") or "0" for word in re.findall(r"\d+|[^\W\d_]+", name_key(printable(stem))))


def phrase_words(phrase: str) -> Words:
    """The words of a folder's name or a heading, where `imagesTr` is two and `s1` is one."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", phrase)
    return tuple(re.findall(r"[^\W_]+", re.sub(r"ground[ _-]truth", "groundtruth", name_key(spaced))))


def split_in(words: Iterable[str]) -> Split | None:
    named = {SPLIT_SPELLINGS.get(word.replace("trainval", "train")) for word in words} - {None}
    return named.pop() if len(named) == 1 else None


class Name(NamedTuple):
    stem: str
    folder: Words


class Match[Owner](NamedTuple):
    distance: tuple[int, int, int]  # the unknown words that differ, the role words, then minus the letters alike
    owner: Owner
    added: Words  # what the file's stem has and the scan's lacks


def scan_names(stem: str, folder: Words) -> list[Name]:
    """nnU-Net's scan `x_0000` also goes with the mask `x`."""
    return [Name(text, folder) for text in {stem, re.sub(r"_000\d$", "_scan", stem)}]


def owners[Owner](files: Sequence[Name], scans: Sequence[tuple[Name, Owner]]) -> list[list[Match[Owner]]]:
    """For each file, the scans that it could belong to, nearest first.

    A word that only one side uses, such as `tumor` or `bus`, says what a file is; the rest say whose it is. Words may
    be added to a name, or exchanged for one that names a role. Where a name repeats, the words of the folders decide.
    """
    words_of = functools.cache(stem_words)

    def shared(part: Callable[[Name], Words]) -> set[str]:
        ours, theirs = ({word for name in side for word in part(name)} for side in (files, [name for name, _ in scans]))
        return ours & theirs - ROLE_WORDS

    in_stems, in_folders = shared(lambda name: words_of(name.stem)), shared(lambda name: name.folder)

    def parted(stem: Words, with_counters: bool = False) -> tuple[Words, Words]:
        """The words that identify a case, and the others. A counter is a number after one of those, as in `mask_1`."""
        own: list[str] = []
        others: list[str] = []
        for previous, word in pairwise(("", *stem)):
            is_counter = with_counters and previous.isalpha() and previous not in in_stems
            (own if (not is_counter if word.isdigit() else word in in_stems) else others).append(word)
        return tuple(own), tuple(others)

    def place(name: Name) -> Words:
        return tuple(dict.fromkeys(word for word in name.folder if word in in_folders))

    index: dict[Words, dict[Words, list[tuple[Name, Owner, Words]]]] = defaultdict(lambda: defaultdict(list))
    for name, owner in scans:
        key, dropped = parted(words_of(name.stem))
        index[key][place(name)].append((name, owner, dropped))

    endings = {words_of(file.stem)[-1:] for file in files}
    ending = endings.pop() if len(endings) == 1 and "".join(*endings).isalpha() else None

    def matches(file: Name) -> list[Match[Owner]]:
        stem = words_of(file.stem)
        (key, added), (short, counted) = parted(stem), parted(stem, True)
        if short and (key not in index or (short in index and stem[-2:] == counted[-2:] and counted[1:])):
            key, added = short, counted
        if key not in index and key[-1:] == ending:  # `lesion1_lesion`
            key, added = key[:-1], added + ending
        places, here = index.get(key, {}), place(file)
        if here not in places and len(places) == 1 and set(here) <= set(only := next(iter(places))):
            here = only
        found = []
        for name, owner, dropped in places.get(here, ()):
            unknown = [sum(word not in ROLE_WORDS for word in words) for words in (dropped, added)]
            if not all(unknown) and len({split_in(name.folder), split_in(file.folder)} - {None}) < 2:
                roles = len(ROLE_WORDS & (set(dropped) ^ set(added)))
                distance = sum(unknown), roles, -len(name.stem) * (name_key(name.stem) in name_key(file.stem))
                found.append(Match(distance, owner, tuple(w for w in added if w not in dropped)))
        return sorted(found, key=lambda match: match.distance)

    return [matches(file) for file in files]

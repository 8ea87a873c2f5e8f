"""What the words in file names say, and which file belongs to which scan by name."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

from fapr_fast.data.case import SPLIT_SPELLINGS, Split, name_key, printable

Words = tuple[str, ...]
Owner = TypeVar("Owner")

IMAGE_WORDS = frozenset(["image", "images", "img", "imgs", "original", "originals", "scan", "scans"])
MASK_WORDS = frozenset(["mask", "masks", "label", "labels", "gt", "groundtruth", "annotation", "annotations", "seg"])
PREDICTION_WORDS = frozenset(["pred", "preds", "prediction", "predictions", "prob", "probability"])
ROLE_WORDS = IMAGE_WORDS | MASK_WORDS | PREDICTION_WORDS | {"segmentation"}


def stem_words(stem: str) -> Words:
    """Runs of letters and runs of digits, in lower case."""
    return tuple(re.findall(r"\d+|[^\W\d_]+", name_key(printable(stem))))


def phrase_words(phrase: str) -> Words:
    """The words of a folder's name or a heading, where `imagesTr` is two and `s1` is one."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", phrase)
    return tuple(re.findall(r"[^\W_]+", re.sub(r"ground[ _-]truth", "groundtruth", name_key(spaced))))


def split_in(words: Iterable[str]) -> Split | None:
    named = {SPLIT_SPELLINGS.get(word.replace("trainval", "train")) for word in words} - {None}
    return named.pop() if len(named) == 1 else None


class Name(NamedTuple):
    stem: Words
    folder: Words = ()


class Match(NamedTuple, Generic[Owner]):
    distance: tuple[int, int]  # how many words differ: those that say nothing known, then those that name a role
    owner: Owner
    added: Words  # what the file's stem has and the scan's lacks


def scan_names(stem: str, folder: Words) -> list[Name]:
    """nnU-Net's scan `x_0000` also goes with the mask `x`."""
    return [Name(stem_words(text), folder) for text in {stem, re.sub(r"_000\d$", "_scan", stem)}]


def owners(files: Sequence[Name], scans: Sequence[tuple[Name, Owner]]) -> list[list[Match[Owner]]]:
    """For each file, the scans that it could belong to, nearest first.

    A word that only one side uses, such as `tumor` or `bus`, says what a file is; the rest say whose it is. Words may
    be added to a name, or exchanged for one that names a role. Where a name repeats, the words of the folders decide.
    """
    names = [name for name, _ in scans]
    in_stems, in_folders = (
        ({word for name in files for word in name[part]} & {word for name in names for word in name[part]}) - ROLE_WORDS
        for part in (0, 1)
    )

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
        key, dropped = parted(name.stem)
        index[key][place(name)].append((name, owner, dropped))

    def matches(file: Name) -> list[Match[Owner]]:
        (key, added), (short, counted) = parted(file.stem), parted(file.stem, True)
        if short and (key not in index or (short in index and file.stem[-2:] == counted[-2:] and counted[1:])):
            key, added = short, counted
        places, here = index.get(key, {}), place(file)
        if here not in places and len(places) == 1 and set(here) <= set(only := next(iter(places))):
            here = only
        found = []
        for name, owner, dropped in places.get(here, ()):
            unknown = [sum(word not in ROLE_WORDS for word in words) for words in (dropped, added)]
            if not all(unknown) and len({split_in(name.folder), split_in(file.folder)} - {None}) < 2:
                roles = len(ROLE_WORDS & (set(dropped) ^ set(added)))
                found.append(Match((sum(unknown), roles), owner, tuple(w for w in added if w not in dropped)))
        return sorted(found, key=lambda match: match.distance)

    return [matches(file) for file in files]

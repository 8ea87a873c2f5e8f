"""Listing a folder's files, choosing some by a pattern such as `scan_{id}.png`, and describing some by one."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path, PurePath

from fapr_fast.data.case import listing
from fapr_fast.data.names import ROLE_WORDS, stem_of

_CLUTTER = {"__macosx", "@eadir", "$recycle.bin", "dicomdir"}
_FIELD = re.compile(r"(\{id\}|\{case\}|\*)")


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


def is_pattern(path: str | Path) -> bool:
    return bool(_FIELD.search(str(path))) and not Path(path).exists()


def fixed_folder(pattern: str | Path) -> Path:
    """The part of a pattern before its first field."""
    return Path(os.path.dirname(_FIELD.split(str(pattern))[0]))  # noqa: PTH120 (Path drops the final slash)


def matching(root: Path, pattern: str) -> dict[Path, str]:
    """The files whose paths end in `pattern`, or lie in the folder that it names, each with its id or else its stem."""
    pattern = unicodedata.normalize("NFC", pattern.replace("\\", "/"))
    if (root / pattern).is_dir():
        return {path: stem_of(path) for path in visible_files(Path(os.path.normpath(root / pattern)))}
    expression = ""
    for piece in _FIELD.split(re.sub(r"^(\.\.?/)+", "", pattern)):
        field = "(?P=id)" if "?P<id>" in expression else "(?P<id>[^/]+)"
        expression += "[^/]*" if piece == "*" else field if _FIELD.fullmatch(piece) else re.escape(piece)
    ending = re.compile(f"(?:^|/){expression}$", re.IGNORECASE)
    outside = PurePath(pattern).is_absolute() or pattern.startswith("..")
    return {
        path: match.groupdict().get("id", stem_of(path))
        for path in visible_files(Path(os.path.normpath(root / fixed_folder(pattern))) if outside else root)
        if (match := ending.search(unicodedata.normalize("NFC", path.as_posix())))
    }


def alike(paths: Sequence[Path], every_word: bool = False) -> list[list[Path]]:
    """Groups, largest first, whose paths differ only in numbers and, unless `every_word`, in words that few have."""
    words = [re.findall(r"[^\W_]+|/", re.sub(r"\d+", "0", path.as_posix().lower())) for path in paths]
    counts = Counter(word for own in words for word in set(own))
    least = 0 if every_word else max(3, len(paths) // 10)  # a scan and its mask share any word
    groups = defaultdict(list)
    for path, own in zip(paths, words, strict=True):
        groups[tuple(word if counts[word] >= least or word in ROLE_WORDS else "" for word in own)].append(path)
    return sorted(groups.values(), key=len, reverse=True)


def pattern_of(paths: Iterable[Path], root: Path) -> str:
    """A pattern that files of one kind share, for a message."""
    parts = [PurePath(os.path.relpath(path, root)).parts for path in paths]
    levels = zip(*(own[-2::-1] for own in parts), strict=False)
    folders = [level[0] if len(set(level)) == 1 else "*" for level in levels][::-1]
    # A number that follows a word and is not the first counts the masks of one scan.
    stems = [stem_of(PurePath(own[-1])) for own in parts]
    uncounted = [re.sub(r"(\d.*[_ -][^\W\d_]{3,})[_ -]?\d+$", r"\1", stem) for stem in stems]
    if len({stem[len(short) :] for stem, short in zip(stems, uncounted, strict=True)}) == 1:
        uncounted = stems
    suffixes = {own[-1][len(stem) :] for own, stem in zip(parts, stems, strict=True)}
    pieces = [re.findall(r"\d+|[^\W\d_]+|.", stem) for stem in uncounted]
    if len(set(uncounted)) == 1:
        stem = re.sub(r"\d+", "{id}", uncounted[0], count=1)
        if folders[-1:] == ["*"] and "{id}" not in stem:
            folders[-1] = "{id}"
    else:
        head = _shared(pieces)
        stem = "".join(head) + "{id}" + "".join(_shared([own[len(head) :][:0:-1] for own in pieces])[::-1])
    ending = "*" * (stems != uncounted) + (suffixes.pop() if len(suffixes) == 1 else ".*")
    return "/".join([*folders, stem + ending])


def patterns_in(paths: Sequence[Path], root: Path) -> str:
    return listing((f"{pattern_of(group, root)} ({len(group)})" for group in alike(paths)), limit=6) or "none"


def _shared(sequences: list[list[str]]) -> list[str]:
    """The pieces that all begin with, less any numbers after their last word, which belong to the id."""
    shared = [same[0] for same in takewhile(lambda pieces: len(set(pieces)) == 1, zip(*sequences, strict=False))]
    words = [row for row, piece in enumerate(shared) if piece.isalpha()]
    return (
        shared[: words[-1]] + list(takewhile(lambda piece: not piece.isdigit(), shared[words[-1] :])) if words else []
    )

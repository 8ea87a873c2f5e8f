"""One scan, or one frame of a loop, and the files that belong to it."""

import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

Split = Literal["train", "val", "test"]
MaskOrientation = Literal["displayed", "stored"]

SPLITS: tuple[Split, ...] = ("train", "val", "test")
SPLIT_SPELLINGS: dict[str, Split] = {
    **dict.fromkeys(["train", "training", "tr"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "ts"], "test"),
}

_UNSAFE_IN_FILE_NAME = re.compile(r"^\.|[/\\\x00-\x1f]" + (r'|[:*?"<>|]' if os.name == "nt" else ""))


class Mends(NamedTuple):
    """What the user has said to do with masks that would otherwise be refused."""

    fill_outlines: bool = False
    stretch: bool = False
    transpose_masks: bool = False
    transpose_predictions: bool = False
    unmasked_is_normal: bool = False


@dataclass(frozen=True, slots=True)
class Case:
    name: str
    image: Path
    masks: tuple[Path, ...] = ()  # the truth is their union
    split: Split | None = None
    group: str = ""  # cases of one group share a split; by default each is alone in its own
    prediction: Path | None = None
    metadata: Mapping[str, str] = field(default_factory=dict, hash=False)
    frame: int | None = None  # None for a still image
    labels: tuple[int, ...] = ()  # the lesion's values, where masks hold several
    mask_orientation: MaskOrientation | None = None  # settles an image that EXIF turns
    prediction_labels: tuple[int, ...] = ()  # the lesion's values in predictions, where they differ from `labels`
    # From a training folder. Its split may still be drawn, but it is never held-out data.
    development: bool = False
    # The cases' predictions in the same folder, which show how the tool that wrote them encodes a lesion.
    peers: frozenset[Path] = field(default=frozenset(), compare=False, repr=False)
    # The mask that a tool saved beside its array of probabilities, for when the array is cropped or no softmax.
    predicted_mask: Path | None = field(default=None, repr=False)
    mends: Mends = field(default=Mends(), repr=False)

    def __post_init__(self) -> None:
        if not self.group:
            object.__setattr__(self, "group", self.name)

    @property
    def file_stem(self) -> str:
        return as_file_stem(self.name)

    @property
    def loop(self) -> str:
        """The name of a frame's loop. A still has none."""
        return "" if self.frame is None else re.sub(r"_frame\d+$", "", self.name)


def frame_name(loop: str, frame: int) -> str:
    return f"{loop}_frame{frame:04d}"


def as_file_stem(name: str) -> str:
    """One visible file name, which cannot point outside a folder."""
    as_on_disk = re.sub(r"\\x([89a-f][0-9a-f])", lambda byte: chr(0xDC00 + int(byte[1], 16)), name)
    return _UNSAFE_IN_FILE_NAME.sub("_", as_on_disk)


def printable(text: str) -> str:
    """Escapes the bytes of a file's name that are not UTF-8, which no report could hold."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def split_named(text: str) -> Split | None:
    return SPLIT_SPELLINGS.get(unicodedata.normalize("NFKC", text).strip().lower().rstrip("."))


def name_key(name: str) -> str:
    """Equal for names that Windows or macOS would take for the same file."""
    return unicodedata.normalize("NFC", _UNSAFE_IN_FILE_NAME.sub("_", name)).casefold()


def require_distinct_names(cases: Iterable[Case]) -> None:
    seen: dict[str, Case] = {}
    for case in cases:
        key = name_key(case.name)
        if key in seen:
            raise ValueError(
                f"{seen[key].image} and {case.image} would both be written as {case.file_stem!r}: "
                "give each its own name in a table's `case` column, or, if that names patients, add --column group=case"
            )
        seen[key] = case


def listing(items: Iterable[object], separator: str = ", ", limit: int = 5) -> str:
    """The first few items, for a one-line message."""
    texts = [str(item) for item in items]
    rest = [f"and {len(texts) - limit} more"] if len(texts) > limit else []
    return separator.join(texts[:limit] + rest)


def option(keyword: str, flag: bool = False) -> str:
    """A reading option, for a message that both the command line and Python may show."""
    return f"--{keyword.replace('_', '-')} ({keyword}={'True' if flag else ''} in read_cases)"

"""The masks of a volume, or of a whole loop, in one file that is written a frame at a time."""

import gzip
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np

from fapr_fast.data import Case, volumes
from fapr_fast.data.case import as_file_stem, require_distinct_names
from fapr_fast.data.frames import FILE_FAULTS
from fapr_fast.data.images import frame_count, reader_of
from fapr_fast.data.names import suffix_of
from fapr_fast.data.predictions import INCOMPLETE_FOLDER

# A frame's mask as bool, and perhaps its probabilities, by the subfolder that each goes to.
Maps = dict[str, np.ndarray]
Append = Callable[[np.ndarray], object]


def stacked_cases(cases: Sequence[Case], one_file: bool) -> set[str]:
    """The names of the cases that go into such files. Some of a loop's frames, without the rest, stay pictures."""
    names: set[str] = set()
    files: list[Case] = []
    for (scan, _), members in groupby(cases, lambda case: (case.image, case.loop or case.name)):
        frames = list(members)
        with suppress(*FILE_FAULTS):
            wanted = reader_of(scan) is volumes or (one_file and frames[0].loop)
            if wanted and [case.frame or 0 for case in frames] == list(range(frame_count(scan))):
                names.update(case.name for case in frames)
                files.append(replace(frames[0], name=file_name(frames[0])))
    require_distinct_names(files)
    return names


def file_name(case: Case) -> str:
    suffix = suffix_of(case.image) if reader_of(case.image) is volumes else ".tif"
    return as_file_stem(case.loop or case.name) + suffix


class Stacks(ExitStack):
    """Takes the frames in their order."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self.files: dict[str, Append] = {}
        self.blank: Maps = {}
        self.frames = self.written = 0
        self.complete = True

    def add(self, case: Case, maps: Maps | None) -> None:
        """A frame that failed has no `maps`. It is left empty, and its file set aside, lest that pass for no lesion."""
        if not case.frame:
            self.files, self.written, self.complete = {}, 0, True
        self.complete &= maps is not None
        if maps and not self.files:
            self.blank = {place: np.zeros_like(values) for place, values in maps.items()}
            self.files = {place: self._open(case, place, values) for place, values in maps.items()}
        while self.files and self.written <= (case.frame or 0):
            for place, append in self.files.items():
                append((maps if maps and self.written == (case.frame or 0) else self.blank)[place])
            self.written += 1
        if self.files and self.written == self.frames:
            self.close()
            for place in () if self.complete else self.files:
                (aside := self.folder / INCOMPLETE_FOLDER / place).mkdir(parents=True, exist_ok=True)
                (self.folder / place / file_name(case)).rename(aside / file_name(case))

    def _open(self, case: Case, place: str, values: np.ndarray) -> Append:
        path, self.frames = self.folder / place / file_name(case), frame_count(case.image)
        path.parent.mkdir(exist_ok=True)
        if reader_of(case.image) is volumes:
            return self.enter_context(_volume(path, case.image, np.dtype("u1" if values.dtype == bool else "<f4")))
        return self.enter_context(_tiff(path, big=values.dtype != bool and 2 * values.size * self.frames > 2**31))


@contextmanager
def _volume(path: Path, scan: Path, dtype: np.dtype) -> Iterator[Append]:
    header, is_nrrd = volumes.layout(scan).blank_header(dtype), path.suffix == ".nrrd"
    with path.open("wb") as file:
        file.write(header * is_nrrd)
        with file if path.suffix == ".nii" else gzip.GzipFile("", "wb", 1, file, mtime=0) as stream:
            stream.write(header * (not is_nrrd))
            yield lambda values: stream.write(values.astype(dtype).tobytes())


@contextmanager
def _tiff(path: Path, big: bool) -> Iterator[Append]:
    import tifffile  # Pillow walks all the earlier pages to add one

    with tifffile.TiffWriter(path, bigtiff=big) as file:
        yield lambda values: file.write(
            picture_values(values), compression="zlib", compressionargs={"level": 1}, maxworkers=1, metadata=None
        )


def picture_values(values: np.ndarray) -> np.ndarray:
    """A mask as 0 and 255, or probabilities in 16 bits."""
    return values * np.uint8(255) if values.dtype == bool else (values * 65535).round().astype(np.uint16)

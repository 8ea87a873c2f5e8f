"""MP4 and AVI loops, through PyAV, a frame at a time."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fapr_fast.data.frames import (
    MAX_PIXELS,
    Header,
    decoding,
    kept_open,
    once_a_file,
    require_room_for,
    require_within_limit,
)
from fapr_fast.extras import require

SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".avi"})

# FFmpeg goes by a file's contents, and would follow a playlist to other files and hosts.
_OPTIONS = {"format_whitelist": "mov,avi", "protocol_whitelist": "none", "max_pixels": str(MAX_PIXELS)}


@contextmanager
def _stream(path: Path) -> Iterator[Any]:
    av = require("av")
    faults = av.FFmpegError, OSError  # a video may stay open until exit, when the module is already emptied
    with path.open("rb") as file:
        try:
            with av.open(file, options=_OPTIONS) as container:
                stream = container.streams.best("video")
                if stream is None or stream.cctx is None:
                    raise ValueError("it is damaged, or holds no video that can be decoded")
                stream.cctx.thread_count = 1
                stream.cctx.options = {"err_detect": "explode", "max_pixels": str(MAX_PIXELS)}
                yield stream
        except faults:
            raise ValueError("it is damaged, or not an MP4 or AVI video") from None


def _frames(path: Path) -> Iterator[Any]:
    with _stream(path) as stream:
        for frame in stream.container.decode(stream):
            if frame.is_corrupt:
                raise ValueError("it has a damaged frame")
            yield frame


@once_a_file
def header(path: Path) -> Header:
    """Only decoding tells how many frames there are, and whether they are whole."""
    with _stream(path) as stream:
        require_within_limit(stream.cctx.height, stream.cctx.width)
        count, end = 0, 0
        for packet in stream.container.demux(stream):
            if packet.size and not packet.is_corrupt:
                require_room_for(count := count + 1)
                end = (packet.dts or 0) + (packet.duration or 1)
        # An MP4 lists its frames. An AVI counts ticks, which include the frames that a recorder dropped.
        is_avi = stream.container.format.name == "avi"
        if end + 2 * end // max(count, 1) < stream.frames if is_avi else count < len(stream.index_entries):
            raise ValueError(f"it is cut short after {count} frames")
        encoding = f"{stream.cctx.name} video"
    sizes = Counter((frame.height, frame.width)[:: -1 if _turns(frame) % 2 else 1] for frame in _frames(path))
    if len(sizes) != 1:
        raise ValueError("its frames differ in size" if sizes else "it holds no frame")
    return Header(*sizes.popitem(), encoding)


def _turns(frame: Any) -> int:
    return round(frame.rotation / 90)


@kept_open
class _Player:
    """A frame is found by decoding those before it."""

    def __init__(self, path: Path) -> None:
        self.path, self.place, self.frame = path, -1, None
        self.frames, self.colours = _frames(path), require("av.video.reformatter").VideoReformatter()

    def show(self, place: int) -> np.ndarray:
        if place < self.place:
            self.frames, self.place = _frames(self.path), -1
        if place > self.place:
            self.frame, self.place = next(islice(self.frames, place - self.place - 1, None)), place
        return np.rot90(self.colours.reformat(self.frame, format="rgb24").to_ndarray(), _turns(self.frame))


def stored_values(path: Path, frame: int | None) -> np.ndarray:
    """One frame as (H, W, 3), turned as a player shows it."""
    header(path)
    with decoding(path):
        return _Player(path).show(frame or 0)


def pixels(path: Path, frame: int | None) -> tuple[np.ndarray, bool]:
    """One frame of a scan, whose lowest value is never white."""
    return stored_values(path, frame), False

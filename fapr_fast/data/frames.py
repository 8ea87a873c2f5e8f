"""What every decoder shares: the header, the size limit and the error for a damaged file."""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from fapr_fast.data.case import option

MAX_PIXELS = 64_000_000
MAX_FRAMES = 100_000

Size = tuple[int, int]  # height, width
Spacing = tuple[float, float]  # millimetres between rows, and between columns

# What the loaders raise for a fault in one case's files, which need not stop the other cases.
FILE_FAULTS = (ValueError, FileNotFoundError)


class Header(NamedTuple):
    size: Size  # as displayed
    frames: int
    encoding: str
    orientation: int = 1  # EXIF's: 1 is upright
    displayed: bool = False  # the file says that it lies as its scan is displayed


def require_within_limit(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise ValueError(f"{width}x{height} is over the limit of {MAX_PIXELS // 10**6} megapixels a frame")


def require_room_for(frames: int, room: int = MAX_FRAMES) -> None:
    """Each frame becomes a case, so a header's count is not taken on trust."""
    if not 0 < frames <= min(room, MAX_FRAMES):
        raise ValueError(f"it claims {frames:,} frames: more than it can hold, or than the limit of {MAX_FRAMES:,}")


def require_same_aspect(path: Path, size: Size, target: Size, transposing: str) -> None:
    """Refuse a map that cannot be the target at another resolution, give or take a rounded pixel."""
    (height, width), (target_height, target_width) = size, target
    if abs(height * target_width - width * target_height) >= max(*size, *target):
        mend = (
            f"if its axes are swapped, add {option(transposing, True)}"
            if (width, height) == tuple(target)
            else f"if it shows the whole scan, resized without padding, add {option('stretch', True)}"
        )
        raise ValueError(
            f"{path} is {width}x{height} and its image {target_width}x{target_height}: the aspect ratios differ; {mend}"
        )


def version(path: Path) -> tuple[int, int]:
    """Changes with the file or folder, for the keys of caches."""
    status = path.stat()
    return status.st_mtime_ns + status.st_ctime_ns, status.st_size


def once_a_file[Found](inspect: Callable[[Path], Found]) -> Callable[[Path], Found]:
    """Remember what a look at a file found, or its fault, which would otherwise be met anew at each frame."""

    @functools.lru_cache(1024)
    def outcome(path: Path, _version: tuple[int, int]) -> Found | ValueError:
        try:
            with decoding(path):
                return inspect(path)
        except ValueError as fault:
            return ValueError(str(fault))  # without the traceback, which holds the decoder

    def remembered(path: Path) -> Found:
        with decoding(path):
            found = outcome(path, version(path))
        if isinstance(found, ValueError):
            raise ValueError(str(found))
        return found

    return remembered


def kept_open[Found](open_loop: Callable[..., Found]) -> Callable[..., Found]:
    """A frame is found by walking those before it, so each thread keeps its place in the last few loops."""
    this_thread = threading.local()

    def opened(path: Path, *part: int) -> Found:
        if not hasattr(this_thread, "open"):
            this_thread.open = functools.lru_cache(8)(lambda _version, *key: open_loop(*key))
        return this_thread.open(version(path), path, *part)

    return opened


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    """Turn the many exceptions that decoders raise for a damaged file into one that names it."""
    if not os.path.isfile(path):  # noqa: PTH113 (Path's own raises for a name that is too long)
        raise FileNotFoundError(f"{path} does not exist")
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split()) or type(error).__name__
        raise ValueError(f"cannot read {path}: {reason}") from error

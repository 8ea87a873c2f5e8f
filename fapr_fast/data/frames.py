"""What every decoder shares: the header, the size limit and the error for a damaged file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

MAX_PIXELS = 64_000_000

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


def require_same_aspect(path: Path, size: Size, target: Size) -> None:
    """Refuse a map that cannot be the target at another resolution, give or take a rounded pixel."""
    (height, width), (target_height, target_width) = size, target
    if abs(height * target_width - width * target_height) >= max(*size, *target):
        raise ValueError(
            f"{path} is {width}x{height} and its image {target_width}x{target_height}: the aspect ratios differ, "
            "so they cannot be aligned"
        )


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    """Turn the many exceptions that decoders raise for a damaged file into one that names it."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist")
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split()) or type(error).__name__
        raise ValueError(f"cannot read {path}: {reason}") from error

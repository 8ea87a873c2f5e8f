"""PNG, JPEG, TIFF and the like, through Pillow."""

import functools
import threading
import weakref
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from fapr_fast.data.frames import MAX_PIXELS, Header, decoding, require_within_limit

SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".gif", ".webp", ".pgm", ".ppm", ".jp2"})
LOOP_SUFFIXES = frozenset({".tif", ".tiff", ".gif"})
DEEP_MODES = ("I", "F")  # how the modes of more than 8 bits begin
DISPLAYED_NOTE = ("Comment", "Lies as its scan is displayed")  # a PNG text, in the masks that we write

_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "GIF", "WEBP", "PPM", "JPEG2000")
# Scanners put 8-, 10- and 12-bit data in 16-bit files unscaled; over 65,535 it would be nearly black.
_FULL_SCALES = (255, 1023, 4095, 65535)


_this_thread = threading.local()


def _open(path: Path) -> Image.Image:
    # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles it if it is turned sideways.
    with ExitStack() as unless_opened:
        file = unless_opened.enter_context(path.open("rb"))
        try:
            picture = Image.open(file, formats=_FORMATS)
        except Image.DecompressionBombError:
            raise ValueError(f"it is over the limit of {MAX_PIXELS // 10**6} megapixels a frame") from None
        except Image.UnidentifiedImageError:
            raise ValueError("it is damaged, or not an image") from None
        require_within_limit(picture.height, picture.width)
        weakref.finalize(picture, unless_opened.pop_all().close)
    return picture


def _open_loop(path: Path) -> Image.Image:
    """A frame is found by walking those before it, so each thread keeps its place in the last few loops."""
    if not hasattr(_this_thread, "open"):
        _this_thread.open = functools.lru_cache(4)(lambda path, _version: _open(path))
    return _this_thread.open(path, _version(path))


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_mtime_ns, status.st_size


@functools.lru_cache(64)
def _count_frames(path: Path, _version: tuple[int, int]) -> int:
    return getattr(_open(path), "n_frames", 1)


def _orientation(picture: Image.Image) -> int:
    # PNG's own getexif decodes every pixel in search of a tag after them.
    tag = Image.Image.getexif(picture).get(ExifTags.Base.Orientation, 1)
    return int(tag) if tag in range(2, 9) else 1


def header(path: Path) -> Header:
    with decoding(path):
        picture = _open(path)
        orientation = _orientation(picture)
        sideways = orientation >= 5 and picture.format != "TIFF"  # Pillow turns a TIFF's size itself
        size = picture.size if sideways else (picture.height, picture.width)
        frames = _count_frames(path, _version(path)) if path.suffix.lower() in LOOP_SUFFIXES else 1
        displayed = DISPLAYED_NOTE in picture.info.items()
        return Header(size, frames, f"{picture.format} {picture.mode}", orientation, displayed)


def decode(path: Path, frame: int | None = None) -> Image.Image:
    """One frame, turned as a viewer shows it."""
    with decoding(path):
        picture = _open(path) if frame is None else _open_loop(path)
        if frame is not None:
            picture.seek(frame)
            require_within_limit(picture.height, picture.width)
            picture = picture.copy()
        if _orientation(picture) != 1:
            ImageOps.exif_transpose(picture, in_place=True)
        picture.load()
        return picture


def pixels(path: Path, frame: int | None) -> tuple[np.ndarray, float]:
    """One frame as (H, W) or (H, W, 3), and the value of white."""
    picture = decode(path, frame)
    if not picture.mode.startswith(DEEP_MODES):
        if picture.mode == "P":
            picture = picture.convert("RGBA")
        return np.asarray(picture if picture.mode in ("L", "RGB") else picture.convert("RGB")), 255
    values = np.asarray(picture)
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= _FULL_SCALES[-1]:
        raise ValueError(f"{path} holds values from {low} to {high}: an image's lie between 0 and {_FULL_SCALES[-1]}")
    if picture.mode == "F" and high <= 1:
        return values, 1
    return values, next(scale for scale in _FULL_SCALES if high <= scale)

"""PNG, JPEG, TIFF and the like, through Pillow."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from fapr_fast.data.frames import MAX_PIXELS, Header, decoding, require_within_limit

SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".gif", ".webp", ".pgm", ".ppm", ".jp2"})
LOOP_SUFFIXES = frozenset({".tif", ".tiff", ".gif"})
DEEP_MODES = ("I", "F")  # how the modes of more than 8 bits begin

_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "GIF", "WEBP", "PPM", "JPEG2000")
# Scanners put 8-, 10- and 12-bit data in 16-bit files unscaled; over 65,535 it would be nearly black.
_FULL_SCALES = (255, 1023, 4095, 65535)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles it if it is turned sideways.
    with decoding(path), path.open("rb") as file:
        try:
            picture = Image.open(file, formats=_FORMATS)
        except Image.DecompressionBombError:
            raise ValueError(f"it is over the limit of {MAX_PIXELS // 10**6} megapixels a frame") from None
        except Image.UnidentifiedImageError:
            raise ValueError("it is damaged, or not an image") from None
        with picture:
            require_within_limit(picture.height, picture.width)
            yield picture


def _orientation(picture: Image.Image) -> int:
    # PNG's own getexif decodes every pixel in search of a tag after them.
    tag = Image.Image.getexif(picture).get(ExifTags.Base.Orientation)
    return tag if tag in range(2, 9) else 1


def header(path: Path) -> Header:
    with _opened(path) as picture:
        orientation = _orientation(picture)
        sideways = orientation >= 5 and picture.format != "TIFF"  # Pillow turns a TIFF's size itself
        size = picture.size if sideways else (picture.height, picture.width)
        frames = getattr(picture, "n_frames", 1) if path.suffix.lower() in LOOP_SUFFIXES else 1
        return Header(size, frames, f"{picture.format} {picture.mode}", orientation)


def decode(path: Path, frame: int | None = None) -> Image.Image:
    """One frame, turned as a viewer shows it."""
    with _opened(path) as picture:
        if frame:
            picture.seek(frame)
            require_within_limit(picture.height, picture.width)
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

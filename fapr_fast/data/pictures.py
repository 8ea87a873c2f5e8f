"""PNG, JPEG, TIFF and the like, through Pillow."""

import sys
import weakref
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from fapr_fast.data.frames import (
    MAX_PIXELS,
    Header,
    decoding,
    kept_open,
    once_a_file,
    require_room_for,
    require_within_limit,
)

LOOP_SUFFIXES = frozenset({".tif", ".tiff", ".gif", ".png", ".apng", ".webp"})
SUFFIXES = LOOP_SUFFIXES | {".jpg", ".jpeg", ".bmp", ".pgm", ".ppm", ".jp2"}
DISPLAYED_NOTE = ("Comment", "Lies as its scan is displayed")  # a PNG text, in the masks that we write

_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "GIF", "WEBP", "PPM", "JPEG2000")
_DEEP_COLOUR = "16-bit colour"
_OTHER_BYTE = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B" if sys.byteorder == "little" else ";16L"}


def _open(path: Path) -> ImageFile.ImageFile:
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


_open_loop = kept_open(_open)


def _orientation(picture: Image.Image) -> int:
    # PNG's own getexif decodes every pixel in search of a tag after them.
    tag = Image.Image.getexif(picture).get(ExifTags.Base.Orientation, 1)
    return int(tag) if tag in range(2, 9) else 1


@once_a_file
def header(path: Path) -> Header:
    picture = _open(path)
    orientation = _orientation(picture)
    sideways = orientation >= 5 and picture.format != "TIFF"  # Pillow turns a TIFF's size itself
    size = picture.size if sideways else (picture.height, picture.width)
    encoding, displayed = f"{picture.format} {picture.mode}", DISPLAYED_NOTE in picture.info.items()
    frames = getattr(picture, "n_frames", 1) if path.suffix.lower() in LOOP_SUFFIXES else 1
    require_room_for(frames, max(1, path.stat().st_size // 16))
    return Header(size, frames, encoding, orientation, displayed)


def white_is_zero(path: Path) -> bool:
    """Whether a TIFF says so, in which case Pillow inverts its values."""
    if path.suffix.lower() not in (".tif", ".tiff"):
        return False
    with decoding(path):
        return _open(path).getexif().get(ExifTags.Base.PhotometricInterpretation) == 0


def _raw_mode(picture: ImageFile.ImageFile) -> str:
    arguments = picture.tile[0].args if picture.tile and picture.format in ("PNG", "TIFF") else ""
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def decode(path: Path, frame: int | None = None, low_bytes: bool = False) -> Image.Image:
    """One frame, turned as a viewer shows it."""
    with decoding(path):
        file = _open(path) if frame is None or low_bytes else _open_loop(path)
        if frame is not None:
            file.seek(frame)
            require_within_limit(file.height, file.width)
        raw = _raw_mode(file)
        if low_bytes:
            other = raw[:-4] + _OTHER_BYTE[raw[-4:]]
            file.tile = [
                tile._replace(args=(other, *tile.args[1:]) if isinstance(tile.args, tuple) else other)
                for tile in file.tile
            ]
        elif raw:  # a loop's frame has no tiles once it is loaded
            file.info[_DEEP_COLOUR] = raw.startswith("RGB") and raw[-4:] in _OTHER_BYTE
        picture = file if frame is None else file.copy()
        if _orientation(picture) != 1:
            ImageOps.exif_transpose(picture, in_place=True)
        picture.load()
        return picture


def deep_values(path: Path, frame: int | None, picture: Image.Image) -> np.ndarray | None:
    """The values of a decoded picture that has more than 8 bits."""
    if picture.info.get(_DEEP_COLOUR):
        # Pillow keeps only the high bytes of 16-bit colour. Told the other byte order, it gives the low ones.
        high, low = (np.asarray(part)[..., :3] for part in (picture, decode(path, frame, low_bytes=True)))
        return high.astype(np.uint16) << 8 | low
    return np.asarray(picture) if picture.mode.startswith(("I", "F")) else None


def pixels(path: Path, frame: int | None) -> tuple[np.ndarray, bool]:
    """One frame as (H, W) or (H, W, 3), whose lowest value is never white."""
    picture = decode(path, frame)
    if (deep := deep_values(path, frame, picture)) is not None:
        return deep, False
    if picture.mode == "L":
        return np.asarray(picture), False
    bands = (picture if picture.mode in ("RGB", "RGBA") else picture.convert("RGBA")).split()[:3]
    # Whole planes are quicker to compare and scale than interleaved ones.
    return np.stack([np.asarray(band) for band in bands]).transpose(1, 2, 0), False

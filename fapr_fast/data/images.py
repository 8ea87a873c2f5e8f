"""Scans as tensors, whatever their file format."""

from pathlib import Path
from types import ModuleType

import numpy as np
import torch

from fapr_fast.data import dicom, pictures, video, volumes
from fapr_fast.data.case import Case
from fapr_fast.data.frames import Header, Size, once_a_file
from fapr_fast.data.names import suffix_of

_READER_OF = {suffix: reader for reader in (pictures, dicom, video, volumes) for suffix in reader.SUFFIXES}
SUFFIXES = frozenset(_READER_OF)

_DEEPEST, _FEWEST_GREYS = 65535, 8
_RINGING = 0.15  # of white: how far resampling overshoots black and white


def is_image(path: Path) -> bool:
    return suffix_of(path) in SUFFIXES or dicom.is_dicom(path)


def reader_of(path: Path) -> ModuleType:
    """The module whose `header` and `pixels` read this file. The second also says if the lowest value is white."""
    return _READER_OF.get(suffix_of(path)) or (dicom if dicom.is_dicom(path) else pictures)


def read_header(path: Path) -> Header:
    return reader_of(path).header(path)


def frame_count(path: Path) -> int:
    """Opens only the formats that can hold a loop."""
    return (
        1 if reader_of(path) is pictures and suffix_of(path) not in pictures.LOOP_SUFFIXES else read_header(path).frames
    )


def image_size(case: Case) -> Size:
    """Height and width, from the header alone."""
    return read_header(case.image).size


def is_grey(colours: np.ndarray) -> bool:
    return np.array_equal(colours[..., 0], colours[..., 1]) and np.array_equal(colours[..., 0], colours[..., 2])


def load_image(case: Case) -> torch.Tensor:
    """The scan as float32 in [0, 1]: (1, H, W) if it is grey, however it was saved, else (3, H, W)."""
    values, inverted = reader_of(case.image).pixels(case.image, case.frame)
    if values.ndim == 3 and is_grey(values):
        values = values[..., 0]
    planes = values[None] if values.ndim == 2 else values.transpose(2, 0, 1)
    if values.dtype == np.uint8:
        shown = np.divide(planes, 255, dtype=np.float32, order="C")
    else:
        still = case.frame is None or (values.dtype.kind == "f" and values.max() <= 1)
        black, white = _range(case.image, values) if still else _range_of_loop(case.image)
        shown = (np.subtract(planes, black, dtype=np.float32, order="C") / np.float32(white - black)).clip(0, 1)
    return torch.from_numpy(1 - shown if inverted else shown)


def _range(path: Path, values: np.ndarray) -> tuple[int, int]:
    """Black and white in a deep picture: the fewest bits, from 8 up, that hold its values.

    Scanners and converters put data of any depth in 16-bit files unscaled, whatever the header says.
    """
    low, high = values.min().item(), values.max().item()
    if values.dtype.kind == "f":
        if low >= -_RINGING and high <= 1 + _RINGING:
            return 0, 1
        if not (-_RINGING * high <= low and _FEWEST_GREYS <= high <= _DEEPEST):
            raise ValueError(
                f"{path} holds values from {low:.4g} to {high:.4g}: save the scan as it was before any normalisation, "
                f"from 0 to 1 or in greys from 0 up to {_DEEPEST}"
            )
        low, high = 0, 255 if high <= 255 * (1 + _RINGING) else high
    if high in (_DEEPEST // 2, _DEEPEST):  # text is burnt in at the file's brightest value, not at the scan's
        high = values.max(where=values < high, initial=low).item()
    if high > 255 and not any((part % 257).any() for part in (values[len(values) // 2], values)):  # 8 bits, widened
        return 0, _DEEPEST
    black = -(1 << (-low - 1).bit_length()) if low < 0 else 0
    return black, black + (1 << max(8, int(high - black).bit_length())) - 1


@once_a_file
def _range_of_loop(path: Path) -> tuple[int, int]:
    frames = (reader_of(path).pixels(path, frame)[0] for frame in range(frame_count(path)))
    blacks, whites = zip(*(_range(path, values) for values in frames), strict=True)
    return min(blacks), max(whites)

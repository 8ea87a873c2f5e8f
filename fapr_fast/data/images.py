"""Scans as tensors, whatever their file format."""

from pathlib import Path

import numpy as np
import torch

from fapr_fast.data import dicom, pictures
from fapr_fast.data.case import Case
from fapr_fast.data.frames import Header, Size


def is_image(path: Path) -> bool:
    return path.suffix.lower() in pictures.SUFFIXES or dicom.is_dicom(path)


def read_header(path: Path) -> Header:
    return dicom.header(path) if dicom.is_dicom(path) else pictures.header(path)


def frame_count(path: Path) -> int:
    """Opens only the formats that can hold a loop."""
    return read_header(path).frames if path.suffix.lower() in pictures.LOOP_SUFFIXES or dicom.is_dicom(path) else 1


def image_size(case: Case) -> Size:
    """Height and width, from the header alone."""
    return read_header(case.image).size


def is_grey(colours: np.ndarray) -> bool:
    return np.array_equal(colours[..., 0], colours[..., 1]) and np.array_equal(colours[..., 0], colours[..., 2])


def load_image(case: Case) -> torch.Tensor:
    """The scan as float32 in [0, 1]: (1, H, W) if it is grey, however it was saved, else (3, H, W)."""
    decoder = dicom.pixels if dicom.is_dicom(case.image) else pictures.pixels
    values, white = decoder(case.image, case.frame)
    if values.ndim == 3 and is_grey(values):
        values = values[..., 0]
    planes = values[None] if values.ndim == 2 else values.transpose(2, 0, 1)
    return torch.from_numpy(np.divide(planes, white, dtype=np.float32, order="C"))

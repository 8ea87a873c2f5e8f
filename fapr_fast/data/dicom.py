"""DICOM stills and cine loops, through pydicom, a frame at a time."""

from pathlib import Path
from typing import Any

import numpy as np

from fapr_fast.data.frames import Header, Spacing, decoding, once_a_file, require_room_for, require_within_limit
from fapr_fast.extras import require

SUFFIXES = frozenset({".dcm", ".dicom", ".ima"})

_PLANE, _CENTIMETRES = 1, 3  # the standard's codes for a region's format and unit


def is_dicom(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in SUFFIXES:
        return True
    # Scanners export files with no suffix, or named by a dotted identifier.
    try:
        if suffix[1:2].isalpha() or not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    except OSError:  # it may be a scan, so it is listed among those that cannot be read
        return True


def _tags(path: Path) -> Any:
    tags = require("pydicom").dcmread(path, stop_before_pixels=True)
    if "Rows" not in tags:
        raise ValueError("this DICOM file holds no image")
    require_within_limit(tags.Rows, tags.Columns)
    if (frames := int(tags.get("NumberOfFrames") or 1)) != 1:
        syntax = tags.file_meta.TransferSyntaxUID
        least_bits = 64 if syntax.is_compressed or syntax.is_deflated else tags.Rows * tags.Columns * tags.BitsAllocated
        require_room_for(frames, 8 * path.stat().st_size // least_bits)
    return tags


@once_a_file
def header(path: Path) -> Header:
    tags = _tags(path)
    encoding = f"DICOM {tags.PhotometricInterpretation} {tags.BitsStored}-bit"
    return Header((tags.Rows, tags.Columns), int(tags.get("NumberOfFrames") or 1), encoding)


@once_a_file
def spacings(path: Path) -> list[Spacing]:
    """Every spacing that the file states: its own, and those of the ultrasound regions that show a plane."""
    tags = _tags(path)
    groups = tags.get("SharedFunctionalGroupsSequence", [])
    holders = [tags, *(measures for group in groups for measures in group.get("PixelMeasuresSequence", []))]
    stated = [holder.PixelSpacing for holder in holders if holder.get("PixelSpacing")]
    for region in tags.get("SequenceOfUltrasoundRegions", []):
        units = region.get("PhysicalUnitsXDirection"), region.get("PhysicalUnitsYDirection")
        if region.get("RegionSpatialFormat", _PLANE) != _PLANE or units != (_CENTIMETRES, _CENTIMETRES):
            continue
        if region.get("RegionLocationMaxX1", 0) > tags.Columns or region.get("RegionLocationMaxY1", 0) > tags.Rows:
            return []  # the picture was shrunk or cropped after it was calibrated
        stated.append((10 * abs(region.PhysicalDeltaY), 10 * abs(region.PhysicalDeltaX)))
    return [(float(row), float(column)) for row, column in stated]


def _frame(path: Path, frame: int | None) -> tuple[np.ndarray, Any]:
    tags = _tags(path)
    # Given a path, pydicom reads this frame's bytes alone, and it has already turned YBR into RGB.
    source = require("pydicom").dcmread(path) if tags.file_meta.TransferSyntaxUID.is_deflated else path
    return require("pydicom.pixels").pixel_array(source, index=frame or 0), tags


def stored_values(path: Path, frame: int | None) -> np.ndarray:
    """One frame of a mask, whose values are labels however a viewer would show them."""
    with decoding(path):
        return _frame(path, frame)[0]


def pixels(path: Path, frame: int | None) -> tuple[np.ndarray, bool]:
    """One frame of a scan as (H, W) or (H, W, 3), and whether its lowest value is white."""
    codec = require("pydicom.pixels")
    with decoding(path):
        values, tags = _frame(path, frame)
        if tags.PhotometricInterpretation == "PALETTE COLOR":
            colours = codec.apply_color_lut(values, tags)[..., :3]
            values = colours / np.float32(255 if colours.max() <= 255 else 65535)  # some pad 8-bit entries to 16
        elif values.ndim == 2 and tags.BitsStored > 8 and tags.get("WindowWidth"):
            values = _windowed(codec.apply_modality_lut(values, tags), tags)
        return values, tags.PhotometricInterpretation == "MONOCHROME1"


def _windowed(values: np.ndarray, tags: Any) -> np.ndarray:
    # pydicom's apply_windowing maps to a range that it does not report.
    centre, width = (float(np.ravel(tag)[0]) for tag in (tags.WindowCenter, tags.WindowWidth))
    return np.clip((values - (centre - 0.5)) / max(width - 1, 1) + 0.5, 0, 1)

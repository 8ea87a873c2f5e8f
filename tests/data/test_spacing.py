from pathlib import Path

import pydicom
import pytest

from fapr_fast.data import Case, read_cases, spacing_of


@pytest.mark.parametrize(
    ("expected", "cells"),
    [
        ((0.1, 0.1), ["0.1", ".1", "0,1", "0.1 mm", "1E-1"]),
        ((0.1, 0.25), ["0.1x0.25", "0.1 0.25", "0.1\\0.25", "0,1; 0,25", "0.1,0.25", "[0.1, 0.25]"]),
        (None, ["", "0", "-0.1", "nan", "1e999", "1,2", "0.1 cm", "0.1x0.1x0.1", "fine"]),
    ],
)
def test_a_spacing_cell(expected, cells):
    for cell in cells:
        assert spacing_of(Case("x", Path("x.png"), metadata={"spacing": cell})) == expected, cell


def region(delta_x, delta_y, unit_x=3, spatial_format=1, right=63):
    tags = pydicom.Dataset()
    tags.RegionSpatialFormat, tags.RegionLocationMaxX1, tags.RegionLocationMaxY1 = spatial_format, right, 47
    tags.PhysicalUnitsXDirection, tags.PhysicalUnitsYDirection = unit_x, 3
    tags.PhysicalDeltaX, tags.PhysicalDeltaY = delta_x, delta_y
    return tags


@pytest.mark.parametrize(
    ("own", "regions", "expected"),
    [
        ([0.2, 0.1], [], (0.2, 0.1)),
        (None, [region(0.01, 0.02)], (0.2, 0.1)),
        (None, [region(0.004, 0.05, unit_x=4, spatial_format=2), region(0.01, 0.02), region(0.01, 0.02)], (0.2, 0.1)),
        (None, [region(0.01, 0.01), region(0.02, 0.02)], None),
        (None, [region(0.01, 0.01, right=127)], None),
        ([1, 1], [region(0.01, 0.01)], None),
        ([0, 0], [], None),
        (None, [], None),
    ],
)
def test_dicom_spacing(own, regions, expected, save_dicom, scan):
    (case,) = read_cases(save_dicom("x.dcm", scan(), PixelSpacing=own, SequenceOfUltrasoundRegions=regions))
    assert spacing_of(case) == (expected and pytest.approx(expected))

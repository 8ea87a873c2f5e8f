"""NIfTI headers, through nibabel."""

import gzip
from pathlib import Path

import numpy as np

from fapr_fast.data.volumes.headers import Layout
from fapr_fast.extras import require

_MILLIMETRES = {"meter": 1000, "micron": 0.001}
_FROM_RAS = np.array([[-1], [-1], [1]])
_GEOMETRY = (
    *("pixdim", "xyzt_units", "qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y"),
    *("qoffset_z", "sform_code", "srow_x", "srow_y", "srow_z"),
)
_VECTOR_AXIS = 4


def layout(path: Path) -> Layout:
    nibabel, gzipped = require("nibabel"), path.suffix.lower() == ".gz"
    with (gzip.open if gzipped else open)(path, "rb") as file:
        block = file.read(nibabel.Nifti2Header.sizeof_hdr)
    kind = next((own for own in (nibabel.Nifti1Header, nibabel.Nifti2Header) if own.may_contain_header(block)), None)
    if kind is None:
        raise ValueError("it is damaged, or not a NIfTI file")
    tags = kind(block[: kind.sizeof_hdr], check=False)
    shape, stored = tags.get_data_shape(), tags.get_data_dtype()
    sides, planar = shape[:_VECTOR_AXIS], len(shape) > _VECTOR_AXIS
    dtype, channels = (stored[0], len(stored)) if stored.names else (stored, int(np.prod(shape[_VECTOR_AXIS:])))

    lengths, unit = np.abs(tags["pixdim"][1:4]), _MILLIMETRES.get(tags.get_xyzt_units()[0], 1)
    place = np.diag([*lengths, 1])[:3]
    if tags["sform_code"] or tags["qform_code"]:
        tags["pixdim"][0] = -1 if tags["pixdim"][0] < 0 else 1  # the standard reads 0 as 1
        place = _FROM_RAS * tags.get_best_affine()[:3]

    shown = list(sides)
    while planar and shown[2:] and shown[-1] == 1:  # axes that only put the channels in their place
        shown.pop()

    def blank_header(values: np.dtype) -> bytes:
        blank = kind(endianness="<")
        blank.set_data_shape(shown)
        blank.set_data_dtype(values)
        blank.set_data_offset(kind.single_vox_offset)
        for field in _GEOMETRY:
            blank[field] = tags[field]
        return bytes(blank.binaryblock).ljust(kind.single_vox_offset, b"\0")

    offset, (slope, intercept) = max(tags.get_data_offset(), kind.single_vox_offset), tags.get_slope_inter()
    return Layout(
        f"NIfTI {dtype.name}",
        sides,
        dtype,
        channels,
        gzipped,
        0 if gzipped else offset,
        unit * place[:, :3],
        unit * place[:, 3],
        blank_header,
        skip=offset if gzipped else 0,
        planar=planar,
        scale=(slope or 1, intercept or 0),
        lengths=(unit * lengths).tolist(),
    )

"""NRRD headers, through pynrrd."""

import io
from itertools import count, takewhile
from pathlib import Path

import numpy as np

from fapr_fast.data.volumes.headers import Layout, Segment
from fapr_fast.extras import require

_LONGEST_HEADER = 1 << 20
_MILLIMETRES = {"m": 1000, "cm": 10, "um": 0.001, "micron": 0.001, "microns": 0.001}
_SIGNS = {
    **dict.fromkeys(["ras", "right-anterior-superior"], (-1, -1, 1)),
    **dict.fromkeys(["las", "left-anterior-superior"], (1, -1, 1)),
}
_FRAME_KINDS = ("domain", "space", "time", "???", "none")


def layout(path: Path) -> Layout:
    nrrd = require("nrrd")
    with path.open("rb") as file:
        text = io.BytesIO(file.read(_LONGEST_HEADER))
    if not text.getvalue().startswith(b"NRRD"):
        raise ValueError("it is damaged, or not a NRRD file")
    tags = nrrd.read_header(text)
    if lacking := {"sizes", "type", "encoding"} - tags.keys():
        raise ValueError(f"its header is damaged, and lacks `{min(lacking)}`")
    elsewhere = any(
        tags.get(field.replace(" ", gap)) for field in ("data file", "byte skip", "line skip") for gap in (" ", "")
    )
    if elsewhere or tags["encoding"] not in ("raw", "gzip", "gz"):
        raise ValueError("its values must follow its header, raw or in gzip: save it again as one .nrrd file")
    dtype = nrrd.reader._determine_datatype(tags)

    sizes, kinds = tags["sizes"].tolist(), tags.get("kinds") or ["domain"]
    spacings = np.nan_to_num(tags.get("spacings", np.ones(len(sizes))), nan=1)
    directions = np.asarray(tags.get("space directions", np.diag(spacings)), float)
    first = int(kinds[0].lower() not in _FRAME_KINDS or np.isnan(directions[0]).any())  # colours, or layers
    names = takewhile(lambda name: f"{name}_ID" in tags, (f"Segment{number}" for number in count()))
    segments = tuple(
        # Before 3D Slicer 4.11, each segment had a layer to itself.
        Segment(
            tags.get(f"{name}_Name", name), int(tags.get(f"{name}_Layer", row)), int(tags.get(f"{name}_LabelValue", 0))
        )
        for row, name in enumerate(names)
    )
    if first and kinds[0] == "list" and sizes[0] > 1 and not segments:
        raise ValueError(
            "its frames are interleaved, as in an older sequence: save it with the frames as its last axis"
        )

    unit = _MILLIMETRES.get((tags.get("space units") or tags.get("units") or [""])[-1], 1)
    to_lps = unit * np.array(_SIGNS.get(tags.get("space", "").lower(), (1, 1, 1)))
    steps = np.diag(spacings[first:]) if "space directions" not in tags else np.nan_to_num(directions[first:])
    origin = np.nan_to_num(tags.get("space origin", np.zeros(3)))

    def blank_header(values: np.dtype) -> bytes:
        fields = {
            "type": "float" if values.kind == "f" else "unsigned char",
            "dimension": len(sizes) - first,
            "sizes": nrrd.format_number_list(sizes[first:]),
            "endian": "little",
            "encoding": "gzip",
        }
        fields |= {field: tags[field] for field in ("space", "space dimension") if field in tags}
        for field, formatted, start in (
            ("kinds", " ".join, first),
            ("spacings", nrrd.format_number_list, first),
            ("units", _quoted, first),
            ("space directions", nrrd.format_optional_matrix, first),
            ("space origin", nrrd.format_vector, 0),
            ("space units", _quoted, 0),
        ):
            if field in tags:
                fields[field] = formatted(tags[field][start:])
        return "".join(["NRRD0005\n", *(f"{field}: {value}\n" for field, value in fields.items()), "\n"]).encode()

    return Layout(
        f"NRRD {dtype.name}",
        tuple(sizes[first:]),
        dtype,
        sizes[0] if first else 1,
        tags["encoding"] != "raw",
        text.tell(),
        (np.pad(steps, (0, 3))[:3, :3] * to_lps).T,
        np.pad(origin, (0, 3))[:3] * to_lps,
        blank_header,
        segments=segments,
        crop=tuple(map(int, tags.get("Segmentation_ReferenceImageExtentOffset", "").split())),
    )


def _quoted(words: list[str]) -> str:
    return " ".join(f'"{word}"' for word in words)

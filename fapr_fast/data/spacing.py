"""How many millimetres a pixel spans."""

import math
import re
import unicodedata

from fapr_fast.data import dicom, volumes
from fapr_fast.data.case import Case
from fapr_fast.data.frames import FILE_FAULTS, Spacing
from fapr_fast.data.images import reader_of

# "1,2" could be two numbers, but "0,2" and "1,25" have a decimal comma.
_LENGTH = r"(0,\d+|\d,\d\d+|(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(?:mm)?"
_CELL = re.compile(rf"[\[(]?\s*{_LENGTH}(?:(?:\s*[x\u00d7;\\]\s*|,?\s+|,(?=\d*\.))\s*{_LENGTH})?\s*[\])]?", re.I)


def spacing_of(case: Case) -> Spacing | None:
    """Millimetres from one row to the next and from one column to the next, or None where that is not certain.

    The `spacing` column outranks the file's header.
    """
    if cell := case.metadata.get("spacing", "").strip():
        match = _CELL.fullmatch(unicodedata.normalize("NFKC", cell))
        lengths = [float(text.replace(",", ".")) for text in match.groups() if text] if match else []
        stated = [(lengths[0], lengths[-1])] if lengths else []
    else:
        try:
            stated = reader.spacings(case.image) if (reader := reader_of(case.image)) in (dicom, volumes) else []
        except FILE_FAULTS:
            return None
    agreed = all(
        0 < length < math.inf and math.isclose(length, first, rel_tol=0.01)
        for spacing in stated
        for length, first in zip(spacing, stated[0], strict=True)
    )
    return stated[0] if stated and agreed else None

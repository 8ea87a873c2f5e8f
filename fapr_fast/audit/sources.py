"""What the page calls the user's files. A page gets passed on, so it holds no more of a path than tells them apart."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from fapr_fast.data.case import printable
from fapr_fast.data.files import fixed_folder, is_pattern

CHECKSUM_DIGITS = 12


def short_names(paths: Mapping[str, str | Path]) -> dict[str, str]:
    """Each path's last part, with its parents only as far as it takes to differ from the other paths."""
    whole = {key: Path(os.path.abspath(path)) for key, path in paths.items()}  # noqa: PTH100 (links keep their names)

    def name(path: Path) -> str:
        depth = len(path.parts) - len((fixed_folder(path) if is_pattern(path) else path).parts) + 1
        while any(other != path and other.parts[-depth:] == path.parts[-depth:] for other in whole.values()):
            depth += 1
        return printable("/".join(path.parts[-depth:]))

    return {key: name(path) for key, path in whole.items()}


def describe_data(source: str | Path | None) -> dict[str, str | None]:
    """So many tables are called cases.csv that a file is also named by its checksum."""
    if source is None:
        return {"name": "a list of cases", "sha256": None}
    checksum = None
    if Path(source).is_file():
        with Path(source).open("rb") as file:
            checksum = hashlib.file_digest(file, "sha256").hexdigest()[:CHECKSUM_DIGITS]
    return {"name": short_names({"data": source})["data"], "sha256": checksum}

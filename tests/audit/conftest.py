import csv

import numpy as np
import pytest
from PIL import Image

LESION = (4, 14)


@pytest.fixture(scope="session")
def write_study():
    """Writes cases.csv, before/ and after/. A mask is a range of rows, 10 pixels wide; None leaves its file out."""

    def write(folder, rows):
        table = []
        for number, row in enumerate(rows):
            row = {"truth": LESION, "before": LESION, "after": LESION, "case": f"c{number:03d}"} | row
            for kind in ("truth", "before", "after"):
                (folder / kind).mkdir(parents=True, exist_ok=True)
                if (extent := row.pop(kind)) is not None:
                    mask = np.zeros((32, 32), np.uint8)
                    mask[slice(*extent), 4:14] = 255
                    Image.fromarray(mask).save(folder / kind / f"c{number:03d}.png")
            table.append(row | dict.fromkeys(("image", "mask"), f"truth/c{number:03d}.png"))
        with (folder / "cases.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(dict.fromkeys(name for row in table for name in row)))
            writer.writeheader()
            writer.writerows(table)
        return folder / "cases.csv", folder / "before", folder / "after"

    return write

import csv

import numpy as np
from PIL import Image

from fapr_fast.check import check


def test_report_and_sheet(tmp_path, save, scan, lesion, caplog):
    for seed, name in enumerate(["=good", "normal", "lonely", "inverted"]):
        save(f"set/images/{name}.png", scan(seed))
    for name, mask in {"=good": lesion, "normal": lesion & False, "orphan": lesion, "inverted": ~lesion}.items():
        save(f"set/masks/{name}.png", mask)
    (tmp_path / "set/images/broken.png").write_bytes(b"")
    report = check(tmp_path / "set", tmp_path / "out")
    assert {"Pairing: 3 with one mask, 2 without a mask", "Empty masks: 1 (normal)"} <= set(report.facts)
    assert all(name in problem for name, problem in zip(["broken", "lonely"], report.problems, strict=True))
    assert "orphan" in caplog.text
    assert report.cautions == ["masks that cover most of the image may be inverted: inverted"]
    with (tmp_path / "out/findings.csv").open() as file:
        faulty = {row["case"]: bool(row["fault"]) for row in csv.DictReader(file)}
    assert faulty == {"'=good": False, "broken": True, "inverted": False, "lonely": True, "normal": False}
    red, green, _ = np.asarray(Image.open(tmp_path / "out/overlays.png"), int).transpose(2, 0, 1)
    assert [(green - red > 100)[:, 192 * k : 192 * (k + 1)].any() for k in range(4)] == [True, True, False, False]


def test_nothing_readable_is_still_reported(tmp_path):
    (tmp_path / "cases.csv").write_text("image,mask\na.png,b.png\n")
    assert check(tmp_path / "cases.csv", tmp_path / "out").problems == [f"{tmp_path / 'a.png'} does not exist"]

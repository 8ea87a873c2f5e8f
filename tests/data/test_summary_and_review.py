"""The table and the page beside `predict`'s masks."""

import csv
import re
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from scipy import ndimage
from scipy.spatial.distance import pdist

from fapr_fast.data import Case, read_cases, with_predictions
from fapr_fast.predict import predict, review
from fapr_fast.predict.lesions import Lesions
from fapr_fast.predict.outlines import Outline
from fapr_fast.predict.summary import Finding, Summary
from fapr_fast.repair.result import Refined


def table(folder):
    with (folder / "summary.csv").open(newline="", encoding="utf-8") as file:
        return {row.pop("case"): row for row in csv.DictReader(file)}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.names, self.tags, self.addresses, self.inside = [], [], [], None
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.inside = tag
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        if self.inside == "h2":
            self.names.append(text)


@pytest.fixture
def eraser(dark_model):
    """Removes whatever lies in the right half."""
    model = dark_model()
    left = torch.arange(64) < 32
    model.refine = lambda images, output: Refined((output.probability, output.probability * left))
    return model


def test_cleared_describes_the_written_mask(dark_model, tmp_path, save):
    """One faint pixel is left at the working size, and is lost as the map is enlarged."""
    model, speck = dark_model(size=64), torch.zeros(1, 1, 64, 64)
    speck[..., 20, 20] = 0.6
    model.refine = lambda images, output: Refined((output.probability, speck))
    pixels = np.full((128, 128), 255, np.uint8)
    pixels[20:60, 20:60] = 0
    summary = predict(model, save("in/x.png", pixels), tmp_path / "out")
    assert not np.asarray(Image.open(tmp_path / "out/x.png")).any()
    assert summary.cleared == ["x"] and table(tmp_path / "out")["x"]["cleared"] == "True"


def test_a_worked_example(eraser, tmp_path, save):
    scans = {name: np.full((48, 64), 255, np.uint8) for name in ("kept", "halved", "cleared", "blank")}
    scans["kept"][4:10, 2:22] = scans["kept"][30:33, 5:8] = 0
    scans["halved"][10:30, 22:42] = 60
    scans["cleared"][10:30, 40:60] = 0
    for name, pixels in scans.items():
        save(f"in/{name}.png", pixels)
    rows = "".join(f"{name}.png,{'0.5x0.25' * (name == 'kept')}\n" for name in scans)
    (tmp_path / "in/cases.csv").write_text("image,spacing\n" + rows)
    summary = predict(eraser, tmp_path / "in/cases.csv", tmp_path / "out")
    rows = table(tmp_path / "out")
    shown = {
        name: [row[key] for key in ("change", "cleared", "flag", "lesions", "area_px")] for name, row in rows.items()
    }
    assert shown == {
        "kept": ["0.0", "False", "", "2", "129"],
        "halved": ["0.3333", "False", "", "1", "200"],
        "cleared": ["1.0", "True", "", "0", "0"],
        "blank": ["0.0", "False", "blank frame", "0", "0"],
    }
    assert float(rows["kept"]["area_mm2"]) == 129 / 8
    assert float(rows["kept"]["longest_mm"]) == pytest.approx(np.hypot(20 * 0.25, 5 * 0.5), abs=0.15)
    assert rows["halved"]["area_mm2"] == rows["halved"]["longest_mm"] == ""
    assert "cleared 1 that the base had drawn on: cleared" in str(summary) and "(blank frame)" in str(summary)
    names = Page(tmp_path / "out/review.html").names
    confidences = [float(rows[name]["confidence"]) for name in names]
    assert names[0] == "blank" and len(names) == 4 and confidences == sorted(confidences)
    assert all(case.prediction for case in with_predictions(read_cases(tmp_path / "in/cases.csv"), tmp_path / "out"))


def test_each_frame_of_a_loop_has_its_files_spacing(dark_model, tmp_path, save_dicom, lesion):
    frames = np.stack([~lesion, ~lesion.copy()[::-1]]) * np.uint8(255)
    predict(dark_model(), save_dicom("loop.dcm", frames, PixelSpacing=[0.2, 0.1]), tmp_path / "out", stage="base")
    assert [float(row["area_mm2"]) for row in table(tmp_path / "out").values()] == [4, 4]
    assert b"Secret" not in (tmp_path / "out/review.html").read_bytes()


def test_names_stay_text_and_the_page_needs_no_other_file(dark_model, tmp_path, save, scan):
    names = ["<script>alert(1)</script>", "=1+1", '"><img src=x>', "$figures", "007"]
    path = save("x.png", scan())
    predict(dark_model(), [*(Case(name, path) for name in names), Case("lost", tmp_path / "y.png")], tmp_path / "out")
    rows, page = table(tmp_path / "out"), Page(tmp_path / "out/review.html")
    assert list(rows) == [names[0], "'=1+1", *names[2:], "lost"] and rows["lost"]["flag"] == "no mask"
    assert sorted(page.names) == sorted(names) and page.tags.count("script") == 2
    assert [address[:23] for address in page.addresses] == ["data:image/jpeg;base64,"] * len(names)


@pytest.mark.parametrize("seed", range(20))
def test_lesions_and_their_length_agree_with_scipy(seed):
    random = np.random.default_rng(seed)
    mask = ndimage.uniform_filter(random.random((24, 37)), seed % 4 + 1) > 0.52
    labels, count = ndimage.label(mask, np.ones((3, 3)))
    spacing = random.uniform(0.1, 1, 2)
    # Across the midpoints of the pixels' sides.
    sides = np.array([[0.5, 0], [-0.5, 0], [0, 0.5], [0, -0.5]])
    points = ((np.argwhere(labels == label + 1)[:, None] + sides).reshape(-1, 2) for label in range(count))
    longest = max((pdist(own * spacing).max() for own in points), default=0)
    assert Lesions(mask).count == count
    assert Lesions(mask).longest(tuple(spacing)) == pytest.approx(longest, rel=4e-4)


def test_the_drawn_outline_lies_on_the_mask():
    rows, columns = np.ogrid[:300, :500]
    mask = ((rows - 80) / 50) ** 2 + ((columns - 350) / 120) ** 2 < 1
    moves = np.array(re.findall(r"-?\d+", Outline(mask).path(512, 128)), float).reshape(-1, 2)
    drawn = Image.new("1", (500, 300))
    ImageDraw.Draw(drawn).polygon((moves.cumsum(0) * (500 / 512, 300 / 512) - 0.5).ravel().tolist(), fill=1)
    assert (np.asarray(drawn) ^ mask).sum() < 0.03 * mask.sum()


def test_a_full_page_keeps_the_least_trusted(tmp_path, lesion, monkeypatch):
    monkeypatch.setattr(review, "MAX_BYTES", 100_000)
    monkeypatch.setattr(review, "LARGE_CARDS", 2)
    page, summary, image = review.Review(300), Summary("repaired"), torch.rand(1, 256, 256)
    for number in torch.randperm(300).tolist():
        finding = Finding(str(number), number / 300, 0, True, False, "", 1, 200, None, None, None, False, "")
        summary.add(finding)
        page.add(page.card(finding, image, None, lesion))
    page.write(tmp_path / "review.html", summary)
    parsed = Page(tmp_path / "review.html")
    assert 10 < len(parsed.names) < 300 and parsed.names == [str(number) for number in range(len(parsed.names))]
    assert [len(address) > 20_000 for address in parsed.addresses] == [True] * 2
    assert (tmp_path / "review.html").stat().st_size < 110_000
    assert f"room for the {len(parsed.names)} least" in (tmp_path / "review.html").read_text()

import json

import pytest

import fapr_fast as fapr
from fapr_fast import audit
from fapr_fast.cli import main


@pytest.fixture(scope="module")
def review(write_study, tmp_path_factory):
    folder = tmp_path_factory.mktemp("review")
    cases, before, _ = write_study(folder, [{"before": (0, 0), "site": "north"}] * 4 + [{"site": "north"}] * 16)
    arguments = [cases, "--predictions", before, "--out", folder / "out", "--size", 8]
    assert main(["review", "draw", *map(str, arguments)]) == 0
    return folder / "out"


def drawn(review):
    return [entry for entry in json.loads((review / "key.json").read_text()) if entry["item"]]


def test_the_sheet_is_blinded_and_the_chances_are_known(review):
    assert [entry["probability"] for entry in drawn(review)][:5] == [1, 1, 1, 1, 0.25]
    sheet = (review / "for_reviewers/sheet.csv").read_text()
    assert not any(f"c{number:03d}," in sheet for number in range(20)) and "north" not in sheet
    items = [entry["item"] for entry in drawn(review)]
    assert [path.stem for path in sorted(review.glob("for_reviewers/*.png"))] == sorted(items) != items


def test_filled_sheets_give_weighted_estimates_and_keep_disagreements(review, tmp_path, capsys):
    entries = drawn(review)
    ratings = [f"{e['item']};{'Evidence Missed;10' if e['probability'] == 1 else 'none;0,5'}" for e in entries]
    (tmp_path / "a.csv").write_text("\n".join(["Item;Category;Harm", *ratings]), "utf-8-sig")
    (tmp_path / "b.csv").write_text(
        f"item,reviewer,category,harm\n{entries[0]['item']},b,mimic,2\n{entries[1]['item']},,,"
    )
    assert main(["review", "estimate", str(review), str(tmp_path / "a.csv"), str(tmp_path / "b.csv")]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["harm"]["estimate"] == pytest.approx((6 + 3 * 10 + (len(entries) - 4) * 0.5 / 0.25) / 20)
    shares = {name: share["estimate"] for name, share in result["categories"].items()}
    assert shares == {"evidence missed": 3.5 / 20, "mimic": 0.5 / 20}
    assert list(result["disagreements"]) == ["c000"]
    assert result["disagreements"]["c000"]["b"] == {"category": "mimic", "harm": 2, "note": ""}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("{item},none,0", "every drawn item needs a rating"),
        ("{item},blurry,0", "line 2: the category 'blurry'"),
        ("{item},none,-1", "the harm must be a number"),
        ("{item},none,0\n{item},none,1", "already"),
        ("r00000000-0001,none,0", "not an item of this review"),
    ],
)
def test_a_sheet_that_would_mislead_is_refused(review, tmp_path, rows, message):
    (tmp_path / "sheet.csv").write_text("item,category,harm\n" + rows.format(item=drawn(review)[0]["item"]))
    with pytest.raises(ValueError, match=message):
        audit.read_review(review, [tmp_path / "sheet.csv"])


def test_correct_cases_cannot_be_given_no_chance(write_study, tmp_path):
    cases, before, _ = write_study(tmp_path, [{}])
    with pytest.raises(ValueError, match="no chance may be 0"):
        audit.draw_review(fapr.read_cases(cases, predictions=before), tmp_path / "out", error_weight=float("inf"))

import math
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import fapr_fast as fapr
from fapr_fast import audit
from fapr_fast.audit.confidence import saved_confidence
from fapr_fast.data import load_image, load_prediction, with_predictions
from fapr_fast.predict import predict


def test_a_worked_example_in_which_two_cases_tie():
    found = audit.risk_coverage([0.9, 0.2, 0.6, 0.6], [False, True, True, False])
    assert found.auroc == 3.5 / 4
    assert found.curve == [(0.9, 1, 0.25, 0, 0), (0.6, 3, 0.75, 1, 1 / 3), (0.2, 4, 1, 2, 0.5)]
    assert found.keeping(0.5).cases == 3
    assert math.isnan(audit.risk_coverage([0.5, 0.6], [False, False]).auroc)


@pytest.mark.parametrize("count", [7, 100, 5000])
def test_it_agrees_with_scikit_learn_and_with_counting(count):
    random = np.random.default_rng(count)
    confidence = random.random(count).round(3)
    error = random.random(count) > confidence
    found = audit.risk_coverage(confidence, error)
    assert found.auroc == pytest.approx(roc_auc_score(error, -confidence))
    assert len(found.curve) <= 100 and found.curve[-1].cases == count
    for point in found.curve:
        kept = error[confidence >= point.least_confidence]
        assert (point.cases, point.risk) == (len(kept), pytest.approx(kept.mean()))


def test_the_page_draws_the_confidence_saved_beside_the_masks(write_study, tmp_path):
    rows = [{"split": "test"}, {"split": "test", "after": (4, 6)}, {"split": "test"}, {"split": "val"}, {}]
    source, before, after = write_study(tmp_path, rows)
    (after / "summary.csv").write_text(
        "\ufeffcase,confidence\nc003,0.1\nc002,0.3\nc001,0.4\nc000,0.9\nc004,\n", "utf-8"
    )
    found = audit.audit(source, before, after, out=tmp_path / "out")["lesions"]["confidence"]
    assert (found["masks"], found["without"]) == ("after", 1)
    assert {role: part["auroc"] for role, part in found["roles"].items()} == {
        "all": 1 / 3,
        "test": 0.5,
        "development": None,
    }
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert 'alt="Risk against coverage"' in page and "test: AUROC 0.50" in page


def test_what_predict_wrote_is_read_back_whatever_the_names(write_study, tmp_path):
    source, before, _ = write_study(tmp_path, [{}] * 5)
    names = "007", "=1+1", "NA", "a/b.c", 'é, "x"'
    cases = fapr.read_cases(source, predictions=before)
    for index, case in enumerate(cases):
        np.save(path := tmp_path / f"{index}.npy", load_prediction(case)[0].roll(index, 0).numpy())
        cases[index] = replace(case, name=names[index], prediction=path)
    model = fapr.baselines.LargestComponent(fapr.bases.open_base("predictions", size=32))
    predict(model, cases, tmp_path / "out", review=False)
    expected = [model(load_image(case)[None], load_prediction(case)[None]).confidence.item() for case in cases]
    assert saved_confidence(with_predictions(cases, tmp_path / "out")) == pytest.approx(expected, abs=1e-4)
    assert len(set(expected)) == 5


@pytest.mark.parametrize("rows", ["c000,high", "c000,70", "c000,nan", "c000,0.5\nc000,0.6"])
def test_a_damaged_table_is_named_and_a_foreign_one_is_left_alone(write_study, tmp_path, rows):
    source, before, _ = write_study(tmp_path, [{}])
    cases = fapr.read_cases(source, predictions=before)
    (before / "summary.csv").write_text(f"case,confidence\n{rows}\n")
    with pytest.raises(ValueError, match=r"confidence in .*summary\.csv"):
        saved_confidence(cases)
    (before / "summary.csv").write_text(f"name,dice\n{rows}\n")
    assert math.isnan(*saved_confidence(cases))

import csv
import json
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser

import pytest
import torch

import fapr_fast as fapr
from fapr_fast import audit, runs
from fapr_fast.audit.summary import Questions, summarise
from fapr_fast.cli import main
from fapr_fast.data import with_predictions
from fapr_fast.predict import in_split, predict

EMPTY, HALF = (0, 0), (4, 9)  # Dice 0 and 2/3
SCRIPT, FORMULA = "<script>alert(1)</script>{{ 7*7 }} $\\x$", '=HYPERLINK("x")'


def sheet(folder):
    with (folder / "cases.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def summary_of(write_study, tmp_path):
    """The figures without the page, which takes most of the time."""

    def summary(rows, **questions):
        cases, *folders = write_study(tmp_path, rows)
        before, after = (with_predictions(fapr.read_cases(cases), folder) for folder in folders)
        return summarise(audit.score_cases({"before": before, "after": after}), Questions(**questions))

    return summary


@pytest.fixture(scope="module")
def written(write_study, tmp_path_factory):
    folder = tmp_path_factory.mktemp("audit")
    rows = [
        *[{"before": EMPTY, "probe": SCRIPT}] * 11,
        {"before": EMPTY, "probe": SCRIPT, "case": SCRIPT.replace("/", "")},
        {"after": HALF, "probe": FORMULA, "case": FORMULA},
        {"before": HALF, "after": HALF, "probe": "007", "case": "007", "@note": "-2+3"},
        *[{"probe": "007", "outcome": "benign"}] * 16,
        {"truth": EMPTY, "after": EMPTY},
        {"truth": EMPTY, "before": EMPTY, "after": EMPTY},
    ]
    cases, before, after = write_study(folder, rows)
    arguments = [cases, "--before", before, "--after", after, "--out", folder / "out", "--reference", SCRIPT]
    assert main(["audit", *map(str, arguments), "--by", "Probe", "--by", "@note"]) == 0
    return folder / "out"


def test_the_three_files_hold_the_same_figures(written):
    summary, rows = json.loads((written / "summary.json").read_text("utf-8")), sheet(written)
    overall = summary["lesions"]["roles"]["all"]
    assert [overall[name] for name in ("cases", "fixed", "broken", "still_wrong", "still_right")] == [30, 12, 1, 1, 16]
    assert overall["change"]["estimate"] == pytest.approx((12 - 1 / 3) / 30)
    assert sum(float(row["dice_after"]) for row in rows[:30]) / 30 == pytest.approx(overall["after"])
    assert [(row["dice_before"], row["dice_after"]) for row in rows[30:]] == [("0.0", "1.0"), ("1.0", "1.0")]
    assert summary["verdict"]["conclusion"] == "better"
    assert summary["verdict"]["caveats"] == ["A lesion is drawn on 1 of 2 normal scans before, and 0 after."]
    assert f"<h1>{summary['verdict']['sentence']}</h1>" in (written / "report.html").read_text("utf-8")
    assert [(found["outcome"], found["value"]) for found in summary["lesions"]["findings"]] == [("before", SCRIPT)]


def test_the_page_stands_alone_and_shows_users_text_as_text(written):
    tags, sources, texts = set(), [], []
    parser = HTMLParser()
    parser.handle_data = texts.append
    parser.handle_starttag = lambda tag, attributes: (
        tags.add(tag),
        sources.extend(value for name, value in attributes if name in ("src", "href")),
    )
    parser.feed((written / "report.html").read_text("utf-8"))
    assert "script" not in tags
    assert {source[:11] for source in sources if source[0] != "#"} == {"data:image/"}
    assert {SCRIPT, FORMULA, "Most helped", "Most harmed", "Correct, drawn at random"} <= set(texts)


def test_the_spreadsheet_runs_no_formula(written):
    rows = sheet(written)
    assert (rows[12]["case"], rows[12]["probe"]) == (f"'{FORMULA}",) * 2
    assert (rows[13]["case"], rows[13]["'@note"]) == ("007", "'-2+3")
    assert (rows[14]["outcome"], rows[14]["outcome_metadata"]) == ("still right", "benign")


@pytest.mark.parametrize(
    ("rows", "conclusion"),
    [
        ([{"after": HALF}] * 12, "worse"),
        ([{"after": HALF}] * 6 + [{"before": HALF}] * 6, "unclear"),
        ([{}] * 12, "unchanged"),
        ([{"before": HALF, "group": "one patient"}] * 12, "too few"),
        ([{"before": None}] * 12 + [{}] * 12, "incomplete"),
        ([{"before": HALF, "split": "train"}] * 30 + [{"after": HALF, "split": "test"}] * 12, "worse"),
    ],
)
def test_verdicts(summary_of, rows, conclusion):
    summary = summary_of(rows)
    assert summary["verdict"]["conclusion"] == conclusion
    assert not re.search(r"\b(inf|nan)\b", json.dumps(summary, allow_nan=False))


def test_a_missing_prediction_is_named_and_stays_in_the_mean(write_study, tmp_path, capsys):
    cases, before, _ = write_study(tmp_path, [{}, {"before": None}, {"truth": EMPTY, "before": None}])
    assert main(["audit", str(cases), "--before", str(before), "--out", str(tmp_path / "out")]) == 0
    assert re.search(r"Mean Dice is 50\.0.*Missing predictions.*2 of 3", capsys.readouterr().out, re.DOTALL)
    rows = [(row["dice_before"], row["dice_after"], row["failure_mode_before"]) for row in sheet(tmp_path / "out")]
    assert rows == [("1.0", "", "correct"), ("0.0", "", "no prediction"), ("0.0", "", "no prediction")]
    assert json.loads((tmp_path / "out/summary.json").read_text())["missing"] == {"before": ["c001", "c002"]}


@pytest.mark.parametrize(("truth", "conclusion"), [(EMPTY, "no lesions"), (HALF, "unchanged")])
def test_a_single_case_gives_a_page(write_study, tmp_path, truth, conclusion):
    study = write_study(tmp_path, [{"truth": truth}])
    summary = audit.audit(*study, out=tmp_path / "out", rule=audit.ErrorRule(unit="group"))
    assert summary["verdict"]["conclusion"] == conclusion
    assert summary["verdict"]["sentence"] in (tmp_path / "out/report.html").read_text("utf-8")


def test_a_group_can_be_the_unit(summary_of):
    rows = [{"group": "a", "site": "x"}] * 3 + [{"group": "a", "before": EMPTY, "site": "y"}]
    rows += [{"group": "b", "before": HALF, "site": "x"}]
    lesions = summary_of(rows, rule=audit.ErrorRule(unit="group"), by=["site"])["lesions"]
    overall = lesions["roles"]["all"]
    assert (overall["cases"], overall["fixed"], overall["before"]) == (2, 1, pytest.approx((3 / 4 + 2 / 3) / 2))
    assert {row["value"] for row in lesions["subgroups"]["site"]} == {"x", "(mixed)"}


def test_columns_become_subgroups(summary_of):
    rows = [{"age": 20 + n if n else "unknown", "id": f"{n:03d}", "side": "LR"[n % 2], "same": 1} for n in range(21)]
    lesions = summary_of(rows)["lesions"]
    ages = {row["value"]: row["cases"] for row in lesions["subgroups"]["age"]}
    assert ages == {"Q1: 21 to 25": 5, "Q2: 26 to 30": 5, "Q3: 31 to 35": 5, "Q4: 36 to 40": 5, "unknown": 1}
    assert list(lesions["subgroups"]) == ["lesion size", "age", "side"]
    assert lesions["columns_left_out"] == ["id", "same"]


def test_a_column_adds_a_stage_to_the_pathway(summary_of):
    rows = [{"in view": "No"}, {"in view": "yes", "before": EMPTY}, {"in view": 1, "before": HALF}, {"in view": 1}]
    lesions = summary_of(rows, stages=["in view", "found", "localised", "outlined"])["lesions"]
    assert [stage["first_failures"] for stage in lesions["pathway"]["before"]["stages"]] == [1, 1, 0, 1]
    assert lesions["recovery"]["recovered"] == {"in view": 0, "found": 1, "localised": 0, "outlined": 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--before before --out before", "already exists"),
        ("--before nowhere --out out", "no folder of predictions"),
        ("--before before --after after --out out", "no case has a prediction in `after`"),
        ("--before before --out out --by scanner", "no column 'scanner'"),
        ("--before before --out out --pathway site", "must hold 1 or 0"),
        ("--before before --out out --split test", "test"),
        ("--before before --out out --threshold 70", "at most 1"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(write_study, tmp_path, monkeypatch, capsys, arguments, message):
    write_study(tmp_path, [{"after": None, "site": "north"}])
    monkeypatch.chdir(tmp_path)
    files = set(tmp_path.rglob("*"))
    assert main(["audit", "cases.csv", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert set(tmp_path.rglob("*")) == files


@pytest.mark.parametrize("accepted", [True, False])
def test_a_run_adds_its_steps_and_marks_its_cases(write_study, tmp_path, accepted):
    source, before, _ = write_study(tmp_path, [{"before": HALF}, {"group": "c000"}, {}, {"truth": EMPTY}])
    cases = fapr.read_cases(source, predictions=before)
    model = fapr.FAPR(fapr.bases.open_base("predictions", size=32), "compact")
    with torch.no_grad():  # the last stage erases everything
        model.repair.suppress.gate_head.logit.bias.fill_(50)
        model.repair.suppress.context_head.logit.bias.fill_(-50)
        model.repair.router.logits.bias.fill_(50)
    model.accepted = accepted
    runs.save(model, tmp_path / "run", [replace(cases[0], split="train")])
    predict(tmp_path / "run", cases, tmp_path / "repaired")
    summary = audit.audit(cases, after=tmp_path / "repaired", out=tmp_path / "out", run=tmp_path / "run")
    steps = {step["step"]: (step["fixed"], step["broken"]) for step in summary["lesions"]["steps"]["all"]}
    returned = {} if accepted else {"verdict of fit": (2, 0)}
    assert (
        steps == dict(zip(model.step_names(), [(0, 0), (0, 0), (0, 2)], strict=True)) | {"rollback": (0, 0)} | returned
    )
    assert summary["lesions"]["branches"]["repair"]["lost"] == {"found": 2, "localised": 0, "outlined": 0}
    assert summary["run"] == {"method": "fapr", "accepted": accepted, "differs": {"before": 0, "after": 0}}
    assert [row["development"] for row in sheet(tmp_path / "out")] == ["True", "True", "False", "False"]
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert "2 of 4 scans are development data" in page
    assert ("The run returns its base" in page) != accepted


def test_a_run_on_own_code_marks_its_cases_without_that_code_and_shows_steps_with_it(write_study, tmp_path):
    source, before, _ = write_study(tmp_path, [{}, {}])
    layers = [torch.nn.Conv2d(1 if level == 0 else 4, 4, 3, 2, 1) for level in range(3)]
    network = torch.nn.Sequential(*layers, torch.nn.Upsample(scale_factor=8), torch.nn.Conv2d(4, 1, 1))
    base, cases = fapr.attach(network, size=32), fapr.read_cases(source, predictions=before)
    runs.save(fapr.baselines.LargestComponent(base), tmp_path / "run", [replace(cases[0], split="val")])
    alone = audit.audit(cases, out=tmp_path / "alone", run=tmp_path / "run")
    assert (alone["counts"]["development_images"], alone["lesions"]["steps"]) == (1, {})
    assert "--base" in alone["verdict"]["caveats"][-1]
    whole = audit.audit(cases, out=tmp_path / "whole", run=tmp_path / "run", base=base)
    assert [step["step"] for step in whole["lesions"]["steps"]["all"]] == ["step 1"]
    assert whole["run"]["differs"] == {"before": 2, "after": 0}


@pytest.mark.parametrize(
    ("train", "test"),
    [("train/{}", "test/{}"), ("trainval-{}", "test-{}"), ("train_val/{}", "test/{}"), ("{}Tr", "{}Ts")],
)
def test_a_training_folder_is_development_data(write_study, tmp_path, train, test):
    _, before, _ = write_study(tmp_path, [{}, {}, {"before": EMPTY}])
    for mask, place in zip(sorted((tmp_path / "truth").iterdir()), (train, train, test), strict=True):
        for kind in ("images", "labels"):
            (folder := tmp_path / "set" / place.format(kind)).mkdir(parents=True, exist_ok=True)
            shutil.copy(mask, folder)
    cases = fapr.read_cases(tmp_path / "set", predictions=before)
    summary = summarise(audit.score_cases({"before": cases}), Questions())
    assert re.search(r"Dice is 0\.0 .* on 1 test lesion scan", summary["verdict"]["sentence"])
    assert summary["counts"]["development_images"] == 2
    assert [case.name for case in in_split(cases, "train", None)] == ["c000", "c001"]


def test_scans_without_a_split_beside_a_test_set_are_not_held_out(summary_of):
    assert "on 1 test lesion scan" in summary_of([{}, {}, {"split": "test"}])["verdict"]["sentence"]


@pytest.fixture(scope="module")
def recorded(write_study, tmp_path_factory):
    """Cases without splits, a base whose record says that it trained on the first two, and a run on that base."""
    folder = tmp_path_factory.mktemp("recorded")
    source, _, after = write_study(folder, [{}] * 5)
    (folder / "base").mkdir()
    fapr.bases.save_network(fapr.bases.build_network("ukan", widths=(8, 8, 8)), folder / "base", size=32)
    splits = {"c000": "train", "c001": "val", "c002": "test"}
    (folder / "base/training.json").write_text(json.dumps({"cases": splits}))
    model, fitted_on = fapr.baselines.Threshold(fapr.bases.open_base(folder / "base")), fapr.read_cases(source)[2]
    runs.save(model, folder / "older run", [replace(fitted_on, split="val")])
    runs.save(model, folder / "run", [replace(fitted_on, split="val")], base_cases={"c000": "train", "c001": "val"})
    for name, stage in ("unrepaired", "base"), ("repaired", "repaired"):
        predict(folder / "run", source, folder / name, stage=stage, review=False)
    return folder, source, folder / "unrepaired", after


@pytest.mark.parametrize(
    ("given", "population"),
    [
        ({"run": "run", "after": "repaired"}, "2 held-out"),
        ({"run": "run", "after": "after"}, "2 test"),
        ({"run": "older run", "after": "repaired"}, "4 test"),
        ({"run": "older run", "base": "base", "after": "repaired"}, "2 held-out"),
        ({"base": "base"}, "3 held-out"),
        ({"base": "base", "after": "after"}, "3 test"),
    ],
)
def test_cases_are_held_out_only_where_all_training_is_on_record(recorded, tmp_path, given, population):
    folder, source, before, _ = recorded
    summary = audit.audit(source, before, out=tmp_path / "out", **{name: folder / at for name, at in given.items()})
    assert f"on {population} lesion scans" in summary["verdict"]["sentence"]
    for file in ("report.html", "summary.json"):
        assert bool(re.search("held.out", (tmp_path / "out" / file).read_text("utf-8"))) == ("held" in population)
    assert any("not all on record" in caveat for caveat in summary["verdict"]["caveats"]) == ("test" in population)


def test_records_say_nothing_of_cases_under_other_names(recorded, tmp_path):
    folder, source, before, _ = recorded
    renamed = [replace(case, name=f"x{case.name}") for case in fapr.read_cases(source, predictions=before)]
    with pytest.raises(ValueError, match="no record of these"):
        audit.audit(renamed, out=tmp_path / "out", base=folder / "base")
    assert audit.audit(renamed, out=tmp_path / "out", run=folder / "run")["unseen"] == "test"


def test_the_reader_shows_its_vote_and_no_stage_of_the_specialists(write_study, tmp_path):
    source, before, _ = write_study(tmp_path, [{}, {"before": HALF}, {"before": None}])
    model = fapr.FAPR(fapr.bases.open_base("predictions", size=32), reader={"side": 56, "depth": 1, "width": 64})
    runs.save(model, tmp_path / "run")
    lesions = audit.audit(source, before, out=tmp_path / "out", run=tmp_path / "run")["lesions"]
    assert [step["step"] for step in lesions["steps"]["all"]] == list(model.step_names())
    assert "vote" in model.step_names()[0] and list(lesions["branches"]) == ["repair"]
    assert (lesions["confidence"]["masks"], lesions["confidence"]["without"]) == ("after", 1)


def test_hd95_is_in_millimetres_only_where_the_spacing_is_known(write_study, tmp_path, capsys):
    rows = [{"before": HALF, "spacing": "0.2 x 0.9"}, {"before": None, "spacing": "0.75 x 1"}, {"before": HALF}]
    source, before, _ = write_study(tmp_path, rows)
    system = audit.audit(source, before, out=tmp_path / "out")["lesions"]["systems"]["before"]
    assert (system["with_spacing"], system["hd95_mm"]) == (2, pytest.approx((5 * 0.2 + 40) / 2))
    assert system["hd95"] == pytest.approx((5 + 32 * 2**0.5 + 5) / 3)
    assert [row["hd95_mm_before"] for row in sheet(tmp_path / "out")][1:] == ["40.0", ""]
    assert '"HD95, mm",2,20.5,' in (tmp_path / "out/tables/metrics.csv").read_text("utf-8")
    command = ["audit", str(source), "--before", str(before), "--out", str(tmp_path / "mm"), "--metric", "hd95_mm"]
    assert main(command) == 1 and "needs a --threshold" in capsys.readouterr().err
    assert main([*command, "--threshold", "2"]) == 1 and "1 have none" in capsys.readouterr().err
    scores = audit.score_cases({"before": fapr.read_cases(source, predictions=before)[:2]}).systems["before"]
    assert audit.ErrorRule("hd95_mm", 2).errors(scores).tolist() == [False, True]

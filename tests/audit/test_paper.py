"""What makes the audit ready for a paper: a run by itself, several sets of masks, and files to reuse."""

import csv
import hashlib
import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import scipy
import torch

import fapr_fast as fapr
from fapr_fast import audit, runs
from fapr_fast.audit.cells import Number, Table
from fapr_fast.audit.comparison import compare
from fapr_fast.audit.scores import Scores
from fapr_fast.audit.sources import short_names
from fapr_fast.cli import main
from fapr_fast.predict import predict

EMPTY, HALF = (0, 0), (4, 9)  # Dice 0 and 2/3
ODD = "=$x_1$ & <b>50% #{a}"


def sheet(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def compared(write_study, tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    rows = [{"before": HALF, "site": r"[x] \input{a} ^^M ~ -- `'" + '"|\n\x0b*', "spacing": "0.5"}] * 12
    cases, before, after = write_study(folder, [*rows, *[{"site": ODD}] * 4, {"truth": EMPTY, "after": EMPTY}])
    (shutil.copytree(before, folder / ODD) / "c015.png").unlink()
    arguments = "--before", before, "--after", after, folder / ODD, cases, "--out", folder / "out"
    assert main(["audit", *map(str, arguments)]) == 0
    return folder / "out"


def test_several_folders_share_one_table_with_an_interval_for_every_metric(compared):
    rows = {(row["Metric"], row["Masks"]): row for row in sheet(compared / "tables/metrics.csv")}
    changes = {metric: float(row["Change"]) for (metric, masks), row in rows.items() if masks == "after"}
    assert changes == pytest.approx(
        {
            **{"Dice": 25, "IoU": 37.5, "Precision": 0, "Recall": 37.5, "HD95, pixels": -3.75, "HD95, mm": -2.5},
            **{"Errors, %": -75, "With a missed lesion, %": 0, "With an invented lesion, %": 0},
            "Errors on normal scans, %": -100,
        }
    )
    assert float(rows["Dice", f"'{ODD}"]["Change"]) == -100 / 16
    for row in (row for row in rows.values() if row["Cases"] != "1"):
        assert float(row["Change, low"]) < float(row["Change"]) < float(row["Change, high"])
    assert [row["dice_after_2"] for row in sheet(compared / "cases.csv")][14:16] == ["1.0", "0.0"]
    verdict = json.loads((compared / "summary.json").read_text("utf-8"))["verdict"]
    assert verdict["sentence"].startswith("For after, the masks are better")
    assert verdict["caveats"][0].startswith(f"For {ODD}, missing predictions leave")


def test_the_page_names_its_sources_but_no_path_and_its_contents_lead_somewhere(compared):
    page = (compared / "report.html").read_text("utf-8")
    checksum = hashlib.sha256((compared.parent / "cases.csv").read_bytes()).hexdigest()[:12]
    assert all(name in page for name in (f"fapr_fast {fapr.__version__}", checksum, "&lt;b&gt;50%"))
    assert not [path for path in compared.rglob("*.*") if compared.parent.name in path.read_text("utf-8")]
    assert re.findall('href="#(.*?)"', page) == re.findall('<h2 id="(.*?)"', page) != []
    assert page.index("<nav>") < page.index("data:image/jpeg") < page.index("<table")
    assert page.count("<table") == len(list(compared.glob("tables/*.csv"))) == len(list(compared.glob("tables/*.tex")))
    assert page.count("data:image/svg") == len(list(compared.glob("figures/*.svg"))) == 2


def test_users_text_stays_text_in_figures_and_tables(compared):
    assert ODD in ElementTree.parse(compared / "figures/comparison.svg").getroot().itertext()
    assert r"=\$x\_1\$ \& $<$b$>$50\% \#\{a\} & 16" in (compared / "tables/metrics.tex").read_text("utf-8")
    assert r"{[}x] \textbackslash{}input\{a\} " in (compared / "tables/subgroups.tex").read_text("utf-8")
    assert f"'{ODD}" in [row["Subgroup"] for row in sheet(compared / "tables/subgroups.csv")]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_every_table_compiles(compared, tmp_path):
    body = "\n\n".join(path.read_text("utf-8") for path in compared.glob("tables/*.tex"))
    source = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    (tmp_path / "all.tex").write_text(source, "utf-8")
    subprocess.run(["pdflatex", "-halt-on-error", "-draftmode", "all.tex"], cwd=tmp_path, check=True)


def test_a_table_keeps_the_ends_of_its_intervals_apart():
    table = Table([{"Name": "a", "Ratio": Number(-1.5, "+.1f", (-2, float("inf"))), "Count": 1200}])
    assert table.sheet().to_numpy().tolist() == [["a", -1.5, -2, float("inf"), 1200]]
    assert r"a & $-$1.5 ($-$2.0 to $\infty$) & 1,200 \\" in table.latex()


def test_paths_are_named_only_as_far_as_they_differ():
    paths = ["/home/ann/a/masks", "/home/ann/b/masks/", "/home/ann/b/masks", "/home/ann/c/../d", "/home/e/{id}_p.png"]
    assert list(short_names(dict(enumerate(paths))).values()) == ["a/masks", "b/masks", "b/masks", "d", "e/{id}_p.png"]


def test_charts_that_would_show_nothing_are_left_out(write_study, tmp_path):
    source, before, after = write_study(tmp_path, [{}] * 2)
    (after / "summary.csv").write_text("case,confidence\nc000,0.5\nc001,0.9\n")
    audit.audit(source, before, after, out=tmp_path / "out")
    assert [path.name for path in tmp_path.glob("out/figures/*")] == ["distribution.svg"]
    assert (tmp_path / "out/report.html").read_text("utf-8").count("data:image/svg") == 1
    (after / "c000.png").unlink()
    audit.audit(source, before, after, out=tmp_path / "missed")
    assert (tmp_path / "missed/figures/loss_by_harm.svg").exists()


def test_a_distance_gets_students_interval_on_many_cases_whatever_its_unit(write_study, tmp_path):
    source, before, _ = write_study(tmp_path, [{}])
    one, random = audit.score_cases({"before": fapr.read_cases(source, predictions=before)}), np.random.default_rng(0)
    table = one.systems["before"].loc[[0] * 2000].reset_index(drop=True)
    distances = {name: random.exponential(mean, 2000) for name, mean in (("before", 30), ("after", 20))}
    systems = {name: table.assign(hd95=values, hd95_mm=values / 10) for name, values in distances.items()}
    cases = pd.DataFrame({"group": table.index, "development": False, "normal": False})
    found = {row.metric: row.change for row in compare(Scores(cases, cases, systems), audit.ErrorRule(), 0)}
    expected = scipy.stats.ttest_rel(distances["after"], distances["before"]).confidence_interval()
    assert found["hd95"][1:] == pytest.approx(expected, abs=0.2)
    assert found["hd95_mm"] == pytest.approx(np.divide(found["hd95"], 10))


@pytest.mark.parametrize("accepted", [True, False])
def test_a_run_alone_gives_what_predict_would_have(write_study, tmp_path, accepted):
    source, *_ = write_study(tmp_path, [{"split": "test"}, {"split": "test", "truth": (9, 30)}, {"split": "train"}])
    torch.manual_seed(0)
    (tmp_path / "base").mkdir()
    network = fapr.bases.build_network("ukan", widths=(8, 8, 8))
    fapr.bases.save_network(network, tmp_path / "base", size=64)
    model = fapr.baselines.Threshold(fapr.bases.open_base(tmp_path / "base"))
    image = fapr.data.load_image(fapr.read_cases(source)[0])[None]
    model.cut_logit.fill_(model.eval().unrepaired(image).probability.median().logit())
    model.accepted = accepted
    runs.save(model, run := tmp_path / "my run")
    assert main(["audit", str(source), "--run", str(run), "--split", "test", "--out", str(tmp_path / "alone")]) == 0
    stages = ["base", None] if accepted else ["base", None, "repaired"]
    before, *afters = (tmp_path / f"{stage} masks" for stage in stages)
    for stage in stages:
        predict(run, source, tmp_path / f"{stage} masks", stage=stage, review=False)
    saved = audit.audit(source, before, afters, out=tmp_path / "saved", run=run, split="test")
    alone = json.loads((tmp_path / "alone/summary.json").read_text("utf-8"))
    assert alone["metrics"] == saved["metrics"]
    assert any(row["change"] and row["change"]["estimate"] for row in alone["metrics"])
    assert (alone["verdict"]["conclusion"] == "unchanged") != accepted
    pages = [(tmp_path / name / "report.html").read_text("utf-8") for name in ("alone", "saved")]
    assert re.findall('data:image/jpeg.*?"', pages[0]) == re.findall('data:image/jpeg.*?"', pages[1]) != []
    assert ">my run<" in pages[0]


def test_a_run_on_saved_predictions_repairs_those_before(write_study, tmp_path):
    source, before, _ = write_study(tmp_path, [{"before": HALF}, {"before": None}])
    runs.save(fapr.baselines.LargestComponent(fapr.bases.open_base("predictions", size=32)), tmp_path / "run")
    with pytest.raises(ValueError, match="--before"):
        audit.audit(source, out=tmp_path / "out", run=tmp_path / "run")
    summary = audit.audit(source, before, out=tmp_path / "out", run=tmp_path / "run")
    assert summary["missing"] == {"before": ["c001"], "after": ["c001"]}
    assert summary["lesions"]["systems"]["after"]["dice"] == pytest.approx(1 / 3)


def test_the_cases_are_still_required(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["audit", "--after", "masks", "--out", "out"])
    assert "required: CASES" in capsys.readouterr().err

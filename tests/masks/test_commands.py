from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from PIL import Image

import fapr_fast as fapr
from fapr_fast import demo, doctor
from fapr_fast.cli import main
from fapr_fast.ops import mask_extension
from fapr_fast.training.verdict import Report


def test_doctor_names_a_back_end_for_every_public_op(capsys):
    assert main(["doctor"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.split("\n\n")[1].splitlines()]
    assert {op: outcome for op, device, _, outcome, *_ in rows if device == "cpu"} == dict.fromkeys(
        fapr.ops.__all__, "ok"
    )


@pytest.mark.parametrize("has_integers", [True, False])
def test_doctor_shows_the_precision_of_the_processor_and_of_a_run(capsys, monkeypatch, has_integers):
    report = Report(True, 0.8, 0.9, 0, 0.2, 20, 0, 0, 1, [], routed_rate=0.45, faithful=True, agreement=0.998)
    monkeypatch.setattr(doctor.runs, "read_record", lambda folder: {"report": asdict(report)})
    monkeypatch.setattr(doctor.native, "HAS_LOW_PRECISION", has_integers)
    assert main(["doctor", "run"]) == 0
    lines = dict(line.split(": ", 1) for line in capsys.readouterr().out.split("\n\n")[0].splitlines()[1:])
    assert (f"the {doctor.native.BUILD} build" in lines["Low precision"]) == has_integers
    assert lines["Run's precision"].startswith("low" if has_integers else "FP32")
    assert lines["Run's routed share"].startswith("45% of the 20 ")


def test_doctor_reports_a_broken_extension(capsys, monkeypatch):
    def missing(backend):
        raise ImportError("libstdc++ is missing")

    monkeypatch.setattr(mask_extension, "_module", missing)
    assert main(["doctor"]) == 1
    assert "FAILED  ImportError: libstdc++ is missing" in capsys.readouterr().out


def test_doctor_notices_a_wrong_result(monkeypatch):
    monkeypatch.setattr(fapr.ops, "context", lambda mask: torch.rand(100))
    assert {finding.op for finding in doctor.examine() if finding.problem} == {"context"}


def test_demo_leaves_a_usable_run_beside_earlier_ones(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    earlier = tmp_path / "demo/1/notes.txt"
    earlier.parent.mkdir(parents=True)
    earlier.write_text("mine")
    toy = demo.Scale(10, 32, (8, 8, 8), base_epochs=1, repair_epochs=1, timing_seconds=0.01)
    outcome = demo.demo(scale=toy)

    assert sorted(path.name for path in (tmp_path / "demo").iterdir()) == ["1", "2"]
    assert earlier.read_text() == "mine"
    assert "synthetic" in str(outcome) and str(outcome).endswith(str(Path("demo/2/repaired/review.html")))
    assert (tmp_path / "demo/2/repaired/review.html").read_text().count("<figure") == outcome.cases
    with Image.open(tmp_path / "demo/2" / demo.PICTURE) as picture:
        assert min(picture.size) > 500
    held_out = [case for case in fapr.read_cases("demo/2/phantoms/cases.csv") if case.split == "test"]
    masks = fapr.load("demo/2/run")(torch.stack([fapr.data.load_image(case) for case in held_out])).mask
    truth = torch.stack([fapr.data.load_truth(case) for case in held_out])
    assert fapr.metrics.dice(masks, truth).mean().item() == pytest.approx(outcome.dice, abs=1e-3)


def test_demo_refuses_a_used_folder(tmp_path, capsys):
    (tmp_path / "scan.png").touch()
    assert main(["demo", "--out", str(tmp_path)]) == 1
    assert "already exists" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["scan.png"]

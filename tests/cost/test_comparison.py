import json

import pytest
import torch

import fapr_fast as fapr
from fapr_fast import runs
from fapr_fast.bases import UKAN, open_base
from fapr_fast.cli import main
from fapr_fast.cost import Cost, Report, compare, count_macs, measurement, worker
from fapr_fast.cost.flops import Macs
from fapr_fast.cost.footprint import TF32_SWITCHES, Latency, Memory
from fapr_fast.cost.report import Row

pytest.importorskip("fvcore")


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    """A fresh process for each row would take minutes; test_footprint.py covers it."""

    def run(module, *inputs, mode, seconds):
        tf32 = [switch.fp32_precision for switch in TF32_SWITCHES]
        return worker.run(module, inputs, mode, seconds, torch.get_num_threads(), tf32)

    monkeypatch.setattr(measurement, "measure_footprint", run)
    monkeypatch.setattr(worker.gc, "collect", lambda: 0)


def test_a_run_is_measured_on_both_routes_and_at_its_own_rate(tmp_path, capsys):
    model = fapr.FAPR(open_base("predictions", size=32), "compact")
    runs.save(model, tmp_path / "run", report={"miss_rate": 0.25})
    out = tmp_path / "cost.json"
    assert main(["cost", str(tmp_path / "run"), "--methods", "threshold", "--seconds", "0", "--json", str(out)]) == 0
    report = json.loads(out.read_text())
    table = {(line["label"], line["miss_route"]): line["figures"] for line in report["table"]}
    skipped, taken, expected = (table["fapr (fitted)", route] for route in ("skipped", "taken", "at its rate"))
    assert 1.35 < taken["added_nominal"] / skipped["added_nominal"] < 1.5  # three stages for two; the encoder is shared
    assert expected["executed"] == 0.75 * skipped["executed"] + 0.25 * taken["executed"]
    assert skipped["nominal"] - skipped["added_nominal"] == table["base", None]["nominal"] == 0
    assert 0 < skipped["added_executed"] < skipped["added_nominal"] / 2
    assert table["threshold", None]["added_nominal"] == 0
    printed = capsys.readouterr().out
    assert (
        "Routed share: 25.0%.\nPrecision: FP32." in printed
        and "same nominal count" in printed
        and "lower bound" not in printed
    )


def test_a_reader_is_measured_read_and_unread_in_its_precision():
    model = fapr.FAPR(fapr.attach(torch.nn.Conv2d(1, 1, 1), size=32), reader={"side": 28, "depth": 1, "width": 64})
    model.calibration.faithful.fill_(True)
    report = compare(model, [], miss_rate=0.6, seconds=0)
    _, skipped, taken, expected = (line.figures.added_nominal for line in report.lines())
    assert skipped == 0 < taken and expected == pytest.approx(0.6 * taken)
    assert all(text in str(report) for text in ("reader skipped", "Routed share: 60.0%.", "low for fapr (fitted)"))


def test_causal_bridge_net_is_shown_at_three_resolutions_and_counted_as_if_it_ran():
    base = fapr.attach(UKAN((16, 16, 16)), size=32)
    rows = compare(base, ["causalbridgenet"], preset="compact", seconds=0).rows
    assert [row.label for row in rows] == ["base", *(f"causalbridgenet {side}x{side}" for side in (8, 16, 32))]
    direct = count_macs(fapr.baselines.CausalBridgeNet(base, "compact"), torch.rand(1, 1, 32, 32))
    assert rows[2].cost.macs[:3] == direct[:3]
    assert rows[2].cost.parameters - rows[2].cost.trainable == rows[0].cost.parameters


def test_savings_by_a_worked_example():
    def row(method, mode, route, parameters, macs, latency, memory):
        cost = Cost(parameters, 0, Macs(macs, macs, macs, (), ()), Latency(latency, 0, 0, 1), Memory(*memory))
        return Row(method, method, mode, route, cost)

    rows = [
        *(row("base", mode, None, 1, 1, 1, (1, 1, 1)) for mode in ("default", "compiled")),
        row("fapr", "default", "skipped", 90, 10, 20, (10, 5, 5)),
        row("fapr", "default", "taken", 90, 20, 40, (10, 5, 10)),
        row("causalbridgenet", "compiled", None, 100, 110, 44, (20, 500, 80)),
    ]
    (without_routes,) = Report({"miss_rate": 0.1}, [*rows[:2], rows[2]._replace(miss_route=None), rows[4]]).savings()
    assert without_routes["parameters"] == pytest.approx(0.1)
    (saving,) = Report({"miss_rate": 0.1}, rows).savings()
    assert [saving[name] for name in ("parameters", "macs", "latency_ms", "peak_bytes")] == pytest.approx(
        [0.1, 0.9, 0.5, 0.75]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--methods", "crf"], "unknown method 'crf'"),
        (["--device", "cuda:99"], "no device 'cuda:99'"),
        (["--miss-rate", "2"], "between 0 and 1"),
        (["--batch", "0"], "batch must be at least 1"),
        (["--json", __file__], "already exists"),
        (["no-such-run"], "is not a run"),
        (["run", "--size", "64"], "keeps the size"),
    ],
)
def test_bad_options_are_refused(arguments, message, capsys):
    assert main(["cost", "--base", "predictions", *arguments]) == 1
    assert message in capsys.readouterr().err

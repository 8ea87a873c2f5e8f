import json
import signal
import subprocess
import sys

import pytest
import torch

from fapr_fast import runs
from fapr_fast.cli import main
from fapr_fast.training import loop, procedure, train_base
from fapr_fast.training.specialists import task

# Kills the process as the second checkpoint is about to replace the first.
KILLED = """
import os, pathlib, signal, sys
from fapr_fast.cli import main
replace = pathlib.Path.replace
pathlib.Path.replace = lambda self, to: (
    os.kill(os.getpid(), signal.SIGKILL) if to.name == "checkpoint.safetensors" and to.exists() else replace(self, to)
)
main(sys.argv[1:])
"""


def interrupt(monkeypatch, owner, name, after):
    original, calls = getattr(owner, name), iter(range(after))

    def limited(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(owner, name, limited)


def test_a_killed_run_resumes_to_the_same_weights(toy, table, tmp_path, capsys):
    command = [
        "fit",
        str(table),
        "--base",
        toy.spec,
        "--preset",
        "compact",
        "--epochs",
        "3",
        "--device",
        "cpu",
        "--out",
    ]
    killed = subprocess.run([sys.executable, "-c", KILLED, *command, tmp_path / "broken"], capture_output=True)
    assert killed.returncode == -signal.SIGKILL and not (tmp_path / "broken").exists()
    assert main([*command, str(tmp_path / "broken")]) == 1
    assert main([*command, str(tmp_path / "broken"), "--resume"]) == main([*command, str(tmp_path / "whole")]) == 0
    printed = capsys.readouterr()
    assert "pass --resume" in printed.err and "Resuming after epoch 1" in printed.out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["broken", "whole"]
    assert len({runs.read_record(path)["weights_sha256"] for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize(
    ("owner", "name", "after"), [(loop.Loop, "step", 1), (loop.Loop, "validate", 2), (procedure, "write_history", 0)]
)
def test_it_resumes_from_any_phase(toy, cases, quick_fit, same_weights, tmp_path, monkeypatch, owner, name, after):
    whole, resumed, settings = toy.model(), toy.model(), {"epochs": 3, "augment": True}
    quick_fit(whole, cases, **settings)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, owner, name, after)
        quick_fit(toy.model(), cases, tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()
    quick_fit(resumed, cases, tmp_path / "run", resume=True, **settings)
    assert same_weights(resumed, whole)


def test_resuming_a_finished_run_changes_nothing(toy, fitted, same_weights):
    model, record = toy.model(), (fitted.run / "run.json").read_bytes()
    assert procedure.fit(model, fitted.cases, fitted.run, epochs=4, device="cpu", resume=True) == fitted.report
    assert same_weights(model, fitted.model) and (fitted.run / "run.json").read_bytes() == record


def test_a_non_finite_loss_keeps_the_checkpoint_for_the_same_job_only(toy, cases, quick_fit, tmp_path, monkeypatch):
    checkpoint, losses, good = tmp_path / "run.checkpoint" / "checkpoint.safetensors", task.repair_losses, []

    def poisoned(*arguments):
        if checkpoint.exists():
            good.append(checkpoint.read_bytes())
        return {name: term * (torch.nan if good else 1) for name, term in losses(*arguments).items()}

    with monkeypatch.context() as patch, pytest.raises(FloatingPointError, match="epoch 1 is intact"):
        patch.setattr(task, "repair_losses", poisoned)
        quick_fit(toy.model(), cases, tmp_path / "run", epochs=2)
    assert [checkpoint.read_bytes()] == good and not (tmp_path / "run").exists()
    assert len((checkpoint.parent / "history.csv").read_text().splitlines()) == 2

    for model, these, epochs, cause in [
        (toy.model(), cases, 3, "epochs was 2 and is now 3"),
        (toy.model(), cases[1:], 2, "the cases changed"),
        (toy.model(margin=0.6), cases, 2, "the base changed"),
    ]:
        with pytest.raises(ValueError, match=cause):
            quick_fit(model, these, tmp_path / "run", epochs=epochs, resume=True)
    checkpoint.write_bytes(good[0][:100])
    with pytest.raises(ValueError, match="damaged"):
        quick_fit(toy.model(), cases, tmp_path / "run", epochs=2, resume=True)


def test_a_base_resumes_to_the_same_weights(cases, same_weights, tmp_path, monkeypatch):
    settings = {"size": 32, "options": {"widths": (16, 16, 16)}, "epochs": 3, "keep_best": False, "device": "cpu"}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, loop.Loop, "validate", 1)
        train_base(cases, out=tmp_path / "base", **settings)
    assert same_weights(
        train_base(cases, out=tmp_path / "base", resume=True, **settings), train_base(cases, **settings)
    )


def test_a_run_keeps_its_preset_and_recipe_when_the_defaults_change(toy, table, tmp_path, capsys):
    command = ["fit", str(table), "--base", toy.spec, "--epochs", "1", "--out", str(tmp_path / "run")]
    assert main([*command, "--preset", "compact", "--set", "keep_best=true"]) == 0
    record = runs.read_record(tmp_path / "run")
    for newer in "keep_best", "warmup", "confidence":
        del record["identity"][newer], record["recipe"][newer]
    (tmp_path / "run" / "run.json").write_text(json.dumps(record))
    assert main([*command, "--resume"]) == 0 and "already finished" in capsys.readouterr().out

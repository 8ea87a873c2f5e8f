import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fapr_fast as fapr
from fapr_fast import runs
from fapr_fast.repair.specialists.method import Specialists

FORMAT_1 = Path(__file__).with_name("format_1")


@pytest.fixture
def run(fitted, tmp_path):
    return shutil.copytree(fitted.run, tmp_path / "run")


def edit(run, change):
    record = json.loads((run / "run.json").read_text())
    change(record)
    (run / "run.json").write_text(json.dumps(record))


def test_a_run_gives_back_the_model_without_unpickling(toy, fitted, same_weights, monkeypatch):
    for module, name in [(pickle, "load"), (pickle, "loads"), (torch, "load")]:
        monkeypatch.setattr(module, name, None)
    model, images = fapr.load(fitted.run, toy.base()), torch.rand(2, 1, 40, 30)
    assert not model.training and same_weights(model, fitted.model)
    assert torch.equal(model(images).probability, fitted.model(images).probability)


def test_a_run_names_its_development_cases(fitted):
    expected = {case.name: case.split for case in fitted.cases if case.split != "test"}
    assert runs.development_cases(fitted.run) == expected


def test_a_stored_run_of_format_1_still_gives_its_results():
    """If this fails, users' runs have broken too: raise `runs.FORMAT` and keep reading this one."""
    example = load_file(FORMAT_1 / "example.safetensors")
    result = fapr.load(FORMAT_1)(example["images"], example["prediction"])
    torch.testing.assert_close(result.probability, example["probability"], atol=1e-4, rtol=0)
    assert result.missed.tolist() == example["missed"].tolist()
    assert result.rolled_back.tolist() == example["rolled_back"].tolist()


def test_the_users_own_base_must_be_named_again_and_be_the_same(toy, run):
    with pytest.raises(ValueError, match="name it again"):
        fapr.load(run)
    with pytest.raises(ValueError, match="fingerprint"):
        fapr.load(run, toy.base(margin=0.51))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda record: record.update(format=2), "version 2, newer than 1: upgrade"),
        (lambda record: record.update(format="1"), "damaged: run.json"),
        (lambda record: record.update(method="os.system"), "unknown method"),
        (lambda record: record.pop("settings"), "damaged: run.json: it lacks 'settings'"),
        (lambda record: record.update(cases=[]), "cases is not a dict"),
        (lambda record: record["settings"].update(miss_widths=[8, 8]), "settings and the weights disagree"),
        (lambda record: record["settings"]["architecture"].update(router_width=4), "size mismatch"),
    ],
)
def test_a_changed_record_is_refused_by_cause(toy, run, change, cause):
    edit(run, change)
    with pytest.raises(ValueError, match=cause):
        fapr.load(run, toy.base())


def test_a_setting_that_keeps_the_weights_shapes_loads_as_written(toy, run):
    edit(run, lambda record: record["settings"]["architecture"].update(band_radius=7))
    assert fapr.load(run, toy.base()).repair.architecture.band_radius == 7


@pytest.mark.parametrize("file", ["run.json", "weights.safetensors"])
@pytest.mark.parametrize("damage", ["cut", "flipped", "deleted"])
def test_a_damaged_file_is_named(toy, run, file, damage):
    content = (run / file).read_bytes()
    (run / file).unlink()
    if damage != "deleted":
        (run / file).write_bytes(content[:50] if damage == "cut" else content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises((ValueError, FileNotFoundError), match=file):
        fapr.load(run, toy.base())


def test_an_existing_run_is_never_overwritten(toy, cases, run, quick_fit):
    before = {path.name: path.read_bytes() for path in run.iterdir()}
    with pytest.raises(FileExistsError):
        quick_fit(toy.model(), cases, run)
    with pytest.raises(FileExistsError):
        runs.save(toy.model(), run)
    with pytest.raises(ValueError, match="cannot resume"):
        quick_fit(toy.model(), cases, run, resume=True)
    assert {path.name: path.read_bytes() for path in run.iterdir()} == before


def test_a_subclass_is_not_stored_as_its_parent(toy, tmp_path):
    class Custom(Specialists):
        pass

    with pytest.raises(TypeError, match="only the built-in methods"):
        runs.save(Custom(toy.base()), tmp_path / "run")
    assert not any(tmp_path.iterdir())

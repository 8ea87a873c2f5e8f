import copy
import functools
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

import fapr_fast as fapr
from fapr_fast import runs
from fapr_fast.cli import main
from fapr_fast.files import staged_folder
from fapr_fast.repair.specialists.method import Specialists
from fapr_fast.training.checkpoint import Checkpoint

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


@pytest.fixture
def released(tmp_path):
    """What format_1/make_readers.py wrote: the folder, its cases, two of their scans and the results on them."""
    shutil.unpack_archive(FORMAT_1 / "readers.zip", tmp_path)
    cases = fapr.read_cases(tmp_path / "phantoms" / "cases.csv")
    images = torch.stack([fapr.data.load_image(case) for case in cases[:2]])
    return tmp_path, cases, images, load_file(tmp_path / "expected.safetensors")


@pytest.mark.parametrize("name", ["tuned", "masks_only"])
def test_a_reader_of_format_1_gives_its_results_and_can_be_saved_again(toy, released, name):
    folder, _, images, expected = released
    base, inputs = (toy.base(), [images]) if name == "tuned" else (None, [images, (images < 0.3).float()])
    old = fapr.load(folder / name, base)
    runs.save(old, folder / "again")
    for model in old, fapr.load(folder / "again", base):
        result = model(*inputs)
        torch.testing.assert_close(torch.cat(result.states, 1), expected[name], atol=1e-4, rtol=0)
        assert result.routed.all() and not model.takes_low_precision(images)


def test_a_run_of_format_1_moves_a_larger_prediction_as_it_did(released):
    folder, _, images, _ = released
    images = F.interpolate(images, (90, 70), mode="bilinear")
    prediction = (images < 0.3).float()
    runs.save(old := fapr.load(folder / "masks_only"), folder / "again")
    for model in old, fapr.load(folder / "again"):
        result = model(images, prediction)
        before, after = (F.interpolate(result.steps[step], (90, 70), mode="bilinear") for step in (0, -1))
        added = (after - before).clamp(min=0) / (1 - before).clamp(min=1e-4)
        removed = (before - after).clamp(min=0) / before.clamp(min=1e-4)
        expected = prediction + added * (1 - prediction) - removed * prediction
        torch.testing.assert_close(result.probability, expected, atol=1e-4, rtol=0)


def test_a_checkpoint_of_format_1_resumes_to_its_results(toy, released):
    folder, cases, images, expected = released
    model = fapr.FAPR(toy.base(), reader={"side": 28, "depth": 1, "width": 64})
    fapr.fit(model, cases, folder / "unfinished", resume=True, device="cpu", progress=False)
    torch.testing.assert_close(model(images).states[-1], expected["unfinished"], atol=1e-3, rtol=0)


def test_neither_a_run_nor_its_checkpoint_holds_the_users_weights(toy, cases, quick_fit, tmp_path, monkeypatch):
    monkeypatch.setattr(Checkpoint, "publishing", lambda self: staged_folder(self.out))  # keeps the checkpoint
    monkeypatch.setattr(toy.Darkness, "forward", lambda net, x: net.margin - x + 0 * nn.Sequential(*net.down)(x).sum())
    model = toy.reader_model()
    quick_fit(model, cases, tmp_path / "run", weight_decay=10.0, keep_best=True, **toy.FROM_SCRATCH)
    files, secret = list(tmp_path.rglob("*.safetensors")), model.base.network.down[1][0].weight
    assert len(files) == 2 and model.consensus.tuned_copy.network.margin != model.base.network.margin
    for file in files:
        # This layer's gradient is zero, so whatever is stored in its shape could only come from its weights.
        alike = [tensor for tensor in load_file(file).values() if tensor.shape == secret.shape]
        assert alike and not any(tensor.any() for tensor in alike)
    opened = fapr.load(tmp_path / "run", toy.base())
    torch.testing.assert_close(opened.state_dict(), model.state_dict(), atol=0, rtol=0)


def places(node):
    for key, value in node.items() if isinstance(node, dict) else ():
        yield (key,)
        yield from ((key, *rest) for rest in places(value))


def test_a_record_that_lacks_any_key_is_refused_or_gives_the_same_masks(toy, fitted, run):
    whole, base, images = runs.read_record(run), toy.base(), torch.rand(1, 1, 32, 32)
    expected, refused = fitted.model(images).probability, 0
    for *parents, key in places(whole | dict.fromkeys(["cases", "identity", "recipe", "report"])):
        record = copy.deepcopy(whole)
        del functools.reduce(dict.get, parents, record)[key]
        (run / "run.json").write_text(json.dumps(record))
        try:
            assert torch.equal(fapr.load(run, base)(images).probability, expected)
        except ValueError as error:
            refused += "damaged" in str(error) or "fingerprint" in str(error)
    assert refused > 20


def test_a_changed_encoder_of_saved_predictions_is_refused(tmp_path):
    runs.save(fapr.FAPR(fapr.bases.PredictionsBase(32, (8, 8, 8)), "compact"), tmp_path / "run")
    save_file(fapr.bases.PredictionsBase(32, (8, 8, 8)).state_dict(), tmp_path / "run" / "base.safetensors")
    with pytest.raises(ValueError, match=r"base\.safetensors: its checksum is wrong"):
        fapr.load(tmp_path / "run")


def test_a_full_disk_or_an_unwritable_place_gives_one_line(toy, table, tmp_path, capsys, monkeypatch):
    def fit(out, *flags):
        return main(
            ["fit", str(table), "--base", toy.spec, "--preset=compact", "--epochs=1", "--out", str(out), *flags]
        )

    def full(*given):
        raise SafetensorError("No space left on device")

    assert fit(table / "run") == 1 and not capsys.readouterr().out  # inside a file, and before any work
    with monkeypatch.context() as patch:
        patch.setattr("fapr_fast.bases.networks.folder.save_file", full)
        assert fit(tmp_path / "run") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "No space left" in line and "--resume" in line and fit(tmp_path / "run", "--resume") == 0


def test_the_users_own_base_must_be_named_again_and_be_the_same(toy, run):
    with pytest.raises(ValueError, match="name it again"):
        fapr.load(run)
    with pytest.raises(ValueError, match="fingerprint"):
        fapr.load(run, toy.base(margin=0.51))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda record: record.update(format=3), "version 3, newer than 2: upgrade"),
        (lambda record: record.update(format="1"), "damaged: run.json"),
        (lambda record: record.update(method="os.system"), "unknown method"),
        (lambda record: record.pop("settings"), "damaged: run.json: it lacks 'settings'"),
        (lambda record: record["settings"]["architecture"].update(widths=[2**14] * 3), "more weights than it holds"),
        (lambda record: record.update(settings={"reader": {"side": 28_000}}), "at most 2016"),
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

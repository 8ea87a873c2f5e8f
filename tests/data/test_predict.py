import shutil
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from PIL import Image

import fapr_fast as fapr
import fapr_fast.predict
from fapr_fast import runs
from fapr_fast.data import assign_splits, load_image, load_prediction, read_cases, with_predictions
from fapr_fast.data.phantoms import write_phantoms
from fapr_fast.predict import predict


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("size", [None, 32])
def test_files_hold_what_the_model_gives_for_each_scan_alone(size, dark_model, tmp_path, save, scan):
    for seed, shape in enumerate([(48, 64), (47, 57), (48, 64), (20, 90), (48, 64)]):
        save(f"in/{seed}.png", scan(seed, shape))
    save("in/colour.png", np.dstack([scan(0), scan(1), scan(2)]))
    model = dark_model(size)
    assert predict(model, tmp_path / "in", tmp_path / "out", probabilities=True, overlays=True).written == 6
    assert model.training and max(shape[0] for shape in model.base.batches) == (5 if size else 3)
    for case in with_predictions(read_cases(tmp_path / "in"), tmp_path / "out"):
        with torch.no_grad():
            expected = model.eval()(load_image(case)[None]).probability[0]
        kept = load_prediction(tmp_path / f"out/probabilities/{case.name}.png")
        torch.testing.assert_close(kept, expected, atol=1e-4, rtol=0)
        assert np.array_equal(Image.open(case.prediction), (kept[0] >= 0.5) * 255)


def test_dice_is_scored_with_normal_scans_apart(dark_model, tmp_path, save, lesion):
    half = lesion.copy()
    half[:, 20:] = False
    for name, (dark, truth) in {"a": (lesion, lesion), "b": (half, lesion), "c": (lesion & False,) * 2}.items():
        save(f"in/{name}.png", ~dark)
        save(f"in/{name}_mask.png", truth)
    summary = predict(dark_model(), tmp_path / "in", tmp_path / "out", stage="base")
    assert summary.dice == pytest.approx({"a": 1, "b": 2 / 3, "c": 1})
    assert "Dice 83.3 on 2 scans" in str(summary) and "1 of 1 normal" in str(summary)


def test_a_rejected_repair_gives_the_base_unless_forced(dark_model, tmp_path, save, scan, caplog):
    model, path = dark_model(), save("x.png", scan())
    model.accepted = False
    model.refine = lambda images, output: fapr.repair.method.Refined((output.probability, 1 - output.probability))
    assert predict(model, path, tmp_path / "a").stage == "base" and "did not beat" in caplog.text
    assert predict(model, path, tmp_path / "b", stage="repaired").stage == "repaired" and not model.accepted
    assert np.array_equal(np.asarray(Image.open(tmp_path / "a/x.png")) > 0, scan() < 128)
    assert np.array_equal(np.asarray(Image.open(tmp_path / "b/x.png")) > 0, scan() >= 128)


def test_one_stem_in_two_folders_gives_two_outputs(run, tmp_path, save, scan, cli):
    save("in/a/x.png", scan(0, (48, 64)))
    save("in/b/x.png", scan(1, (40, 30)))
    assert cli("predict", run[0], tmp_path / "in", *run[1:], "--out", tmp_path / "out")[0] == 0
    sizes = {path.name: Image.open(path).size for path in (tmp_path / "out").iterdir()}
    assert sizes == {"a_x.png": (64, 48), "b_x.png": (30, 40)}


def test_an_input_folder_or_a_run_is_refused_as_output(run, tmp_path, save, scan, cli):
    folder = save("in/x.png", scan()).parent
    for out in (folder, run[0], folder / "x.png"):
        before = contents(out.parent)
        status, said = cli("predict", run[0], folder, *run[1:], "--out", out)
        assert status == 1 and "already exists" in said
        with pytest.raises(FileExistsError):
            predict(run[0], folder, out, base=run[2])
        assert contents(out.parent) == before


def test_a_case_name_cannot_leave_the_output_folder(dark_model, tmp_path, save, scan):
    save("in/x.png", scan())
    names = ["../up", "..\\back", f"{tmp_path}/absolute", "..", "overlays/x", ".hidden"]
    (tmp_path / "in/cases.csv").write_text("case,image\n" + "".join(f"{name},x.png\n" for name in names))
    before = contents(tmp_path)
    predict(dark_model(), tmp_path / "in/cases.csv", tmp_path / "out")
    assert [path.parent for path in contents(tmp_path).keys() - before.keys()] == [tmp_path / "out"] * len(names)
    cases = with_predictions(read_cases(tmp_path / "in/cases.csv"), tmp_path / "out")
    assert [case.name for case in cases] == names and len({case.prediction for case in cases} - {None}) == len(names)


def test_an_unreadable_image_among_500(run, tmp_path, save, scan, cli):
    first = save("in/0.png", scan(0, (16, 16)))
    for index in range(1, 500):
        shutil.copy(first, first.with_stem(str(index)))
    first.with_stem("250").write_bytes(b"not an image")
    status, said = cli("predict", run[0], first.parent, *run[1:], "--out", tmp_path / "out", "--stage", "base")
    assert status == 1 and "250.png" in said
    assert {path.stem for path in (tmp_path / "out").iterdir()} == {str(index) for index in range(500)} - {"250"}


def test_a_faulty_reference_costs_only_its_dice(dark_model, tmp_path, save, scan, lesion):
    save("in/x.png", scan())
    save("in/x_mask.png", lesion[:, :20])
    summary = predict(dark_model(), tmp_path / "in", tmp_path / "out")
    assert (summary.written, summary.dice, list(summary.unscored)) == (1, {}, ["x"])


def test_a_failing_model_leaves_nothing(dark_model, tmp_path):
    model, table = dark_model(), write_phantoms(tmp_path / "in", 6, 32)
    model.base.register_forward_hook(lambda base, *_: [None][len(base.batches) // 5])
    with pytest.raises(IndexError):
        predict(model, table, tmp_path / "out", batch_size=1)
    assert list(tmp_path.iterdir()) == [tmp_path / "in"]


def test_scans_in_memory_do_not_grow_with_the_folder(dark_model, tmp_path, save, scan, monkeypatch):
    alive, counts = weakref.WeakValueDictionary(), []

    def watched(case):
        image = alive[case.name] = load_image(case)
        counts.append(len(alive))
        return image

    monkeypatch.setattr(fapr_fast.predict, "load_image", watched)
    path = save("x.png", scan(0, (16, 16)))
    predict(dark_model(), [fapr.data.Case(str(k), path) for k in range(600)], tmp_path / "out", stage="base")
    assert len(counts) == 600 and max(counts) < 150


def test_a_split_is_given_or_remembered_from_the_run(masks_only_run, tmp_path, cli):
    table = write_phantoms(tmp_path / "set", 10, 32)
    drawn = assign_splits(read_cases(table.parent), seed=5)
    runs.save(fapr.load(masks_only_run), tmp_path / "run", drawn)
    theirs = shutil.copytree(table.parent / "masks", tmp_path / "theirs")
    options = ["--predictions", theirs, "--split", "test", "--stage", "base"]
    for out, source, cases in (("a", table, read_cases(table)), ("b", table.parent, drawn)):
        status, said = cli("predict", tmp_path / "run", source, "--out", tmp_path / out, *options)
        assert status == 0 and "Dice 100.0 on 2 scans" in said
        assert {path.stem for path in (tmp_path / out).iterdir()} == {c.name for c in cases if c.split == "test"}
    assert "none of the 10" in cli("predict", masks_only_run, table.parent, "--out", tmp_path / "c", *options)[1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [([], "--predictions"), (["--device", "abacus"], "unknown device"), (["--batch-size", "0"], "at least 1")],
)
def test_errors_are_one_line_and_leave_nothing(options, cause, masks_only_run, tmp_path, save, scan, cli):
    status, said = cli("predict", masks_only_run, save("x.png", scan()), "--out", tmp_path / "out", *options)
    assert status == 1 and cause in said and len(said.splitlines()) == 1
    assert list(tmp_path.iterdir()) == [tmp_path / "x.png"]


def test_busi_as_it_ships(run, real_data, tmp_path, cli):
    status, said = cli("predict", run[0], real_data / "busi_original", *run[1:], "--out", tmp_path / "out")
    assert status == 0 and "on 14 scans" in said and len(list((tmp_path / "out").iterdir())) == 16
    assert Image.open(tmp_path / "out/benign (1).png").size == (562, 471)


def test_prediction_and_audit_load_no_training_code():
    code = "import sys, fapr_fast.predict, fapr_fast.audit.job; assert 'fapr_fast.training' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)

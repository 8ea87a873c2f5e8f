import os
import shutil
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from PIL import Image

import fapr_fast as fapr
import fapr_fast.predict.scans
from fapr_fast import runs
from fapr_fast.data import assign_splits, load_image, load_prediction, read_cases, with_predictions
from fapr_fast.data.phantoms import write_phantoms
from fapr_fast.predict import predict
from fapr_fast.repair.result import Refined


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
    model.refine = lambda images, output: Refined((output.probability, 1 - output.probability))
    assert predict(model, path, tmp_path / "a").stage == "base" and "did not beat" in caplog.text
    assert predict(model, path, tmp_path / "b", stage="repaired").stage == "repaired" and not model.accepted
    assert np.array_equal(np.asarray(Image.open(tmp_path / "a/x.png")) > 0, scan() < 128)
    assert np.array_equal(np.asarray(Image.open(tmp_path / "b/x.png")) > 0, scan() >= 128)


def test_one_stem_in_two_folders_gives_two_outputs(run, tmp_path, save, scan, cli):
    save("in/a/x.png", scan(0, (48, 64)))
    save("in/b/x.png", scan(1, (40, 30)))
    assert cli("predict", run[0], tmp_path / "in", *run[1:], "--out", tmp_path / "out")[0] == 0
    sizes = {path.name: Image.open(path).size for path in (tmp_path / "out").glob("*.png")}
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
    assert [path.parent for path in contents(tmp_path).keys() - before.keys()] == [tmp_path / "out"] * (len(names) + 2)
    cases = with_predictions(read_cases(tmp_path / "in/cases.csv"), tmp_path / "out")
    assert [case.name for case in cases] == names and len({case.prediction for case in cases} - {None}) == len(names)


def test_an_unreadable_image_among_500(run, tmp_path, save, scan, cli):
    first = save("in/0.png", scan(0, (16, 16)))
    for index in range(1, 500):
        shutil.copy(first, first.with_stem(str(index)))
    first.with_stem("250").write_bytes(b"not an image")
    status, said = cli("predict", run[0], first.parent, *run[1:], "--out", tmp_path / "out", "--stage", "base")
    assert status == 1 and "250.png" in said
    assert {path.stem for path in (tmp_path / "out").glob("*.png")} == {str(index) for index in range(500)} - {"250"}


def test_awkward_file_names_cost_at_most_their_own_masks(run, tmp_path, save, scan, cli):
    long, latin = "\u8d85" * 90, os.fsdecode(b"l\xe9sion")
    save("in/x.png", scan())
    (tmp_path / "in/cases.csv").write_text(f"case,image\n{long},x.png\nx,x.png\n", encoding="utf-8")
    status, said = cli("predict", run[0], tmp_path / "in/cases.csv", *run[1:], "--out", tmp_path / "a", "--overlays")
    assert status == 1 and f"No mask for {long}" in said
    assert [path.name for path in (tmp_path / "a").rglob("*.png")] == ["x.png"] * 2
    save(f"other/{latin}.png", scan() * 0)
    status, said = cli("predict", run[0], tmp_path / "other", *run[1:], "--out", tmp_path / "b")
    assert status == 0 and (tmp_path / f"b/{latin}.png").exists()
    for text in said, *((tmp_path / "b" / name).read_text(encoding="utf-8") for name in ("summary.csv", "review.html")):
        assert "l\\xe9sion" in text


def test_saved_predictions_of_any_size_give_what_the_model_gives(masks_only_run, tmp_path, save, scan):
    model = fapr.load(masks_only_run)
    model.refine = lambda images, output: Refined(
        (output.probability, 0.6 * output.probability.roll(3, 3) + 0.1 * images)
    )
    for seed, shape in enumerate([(48, 64), (32, 32), (20, 90)]):
        save(f"in/{seed}.png", scan(seed, shape))
        save(f"theirs/{seed}.png", np.pad(scan(seed)[:8, :12] > 60, [(5, shape[0] - 13), (9, shape[1] - 21)]))
    cases = read_cases(tmp_path / "in", predictions=tmp_path / "theirs")
    predict(model, cases, tmp_path / "out", probabilities=True)
    predict(model, cases, tmp_path / "masks")
    for case in cases:
        expected = model(load_image(case)[None], load_prediction(case)[None]).probability[0]
        kept = load_prediction(tmp_path / f"out/probabilities/{case.name}.png")
        torch.testing.assert_close(kept, expected, atol=1e-4, rtol=0)
        assert np.array_equal(np.asarray(Image.open(tmp_path / f"masks/{case.name}.png")) > 0, expected[0] >= 0.5)


def test_options_that_cannot_apply_are_refused(run, dark_model, tmp_path, save, scan, cli):
    folder = save("in/x.png", scan()).parent
    for command in ["predict", run[0], folder], ["repair", folder], ["fit", folder]:
        status, said = cli(*command, *run[1:], "--prediction-label", "1", "--out", tmp_path / "out")
        assert status == 1 and "--prediction-label cannot apply" in said
    status, said = cli("predict", run[0], folder, *run[1:], "--predictions", folder, "--out", tmp_path / "out")
    assert status == 1 and "--predictions cannot apply" in said
    assert "--taps cannot apply" in cli("repair", folder, *run[1:], "--taps", "0", "--out", tmp_path / "out")[1]
    with pytest.raises(ValueError, match="for a run folder"):
        predict(dark_model(), folder, tmp_path / "out", precision="fp32")


def test_precision_and_route_reach_the_model(run, tmp_path, save, scan, cli, monkeypatch):
    opened, load = [], runs.load
    monkeypatch.setattr(runs, "load", lambda *args, **options: opened.append(load(*args, **options)) or opened[0])
    options = ["--precision", "fp32", "--route", "all", "--no-review", "--out", tmp_path / "out"]
    assert cli("predict", run[0], save("x.png", scan()), *run[1:], *options)[0] == 0
    assert (opened[0].precision, opened[0].route) == ("fp32", "all")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["summary.csv", "x.png"]


def test_repair_takes_saved_masks_or_a_model(run, tmp_path, save, scan, lesion, cli):
    model = fapr.FAPR(fapr.bases.open_base("predictions"), reader={"side": 56, "depth": 1, "width": 64})
    model.consensus.share.fill_(0.5)
    runs.save(model, tmp_path / "reader")
    image, theirs = save("in/x.png", scan()), save("theirs/x.png", lesion)
    command = ["repair", image.parent, "--reader", tmp_path / "reader", "--out"]
    assert "--predictions DIR, or a model with --base" in cli(*command, tmp_path / "a")[1]
    assert cli(*command, tmp_path / "a", "--predictions", theirs.parent)[0] == 0
    assert cli(*command, tmp_path / "b", *run[1:])[0] == 0
    inputs = load_image(read_cases(image)[0])[None], load_prediction(theirs)[None]
    for out, base, count in ("a", None, 2), ("b", fapr.bases.open_base(run[2]), 1):
        with torch.no_grad():
            expected = fapr.ready(base, tmp_path / "reader")(*inputs[:count]).mask[0, 0]
        assert np.array_equal(np.asarray(Image.open(tmp_path / out / "x.png")) > 0, expected)


def test_a_faulty_reference_costs_only_its_dice(dark_model, tmp_path, save, scan, lesion):
    save("in/x.png", scan())
    save("in/x_mask.png", lesion[:, :20])
    summary = predict(dark_model(), tmp_path / "in", tmp_path / "out")
    assert (summary.written, summary.dice, list(summary.unscored)) == (1, {}, ["x"])


def test_a_failing_model_leaves_nothing(dark_model, tmp_path):
    model, table = dark_model(), write_phantoms(tmp_path / "in", 6, 32)
    model.base.register_forward_hook(lambda base, *_: [None][len(base.batches) // 5])
    threads = torch.get_num_threads()
    with pytest.raises(IndexError):
        predict(model, table, tmp_path / "out", batch_size=1)
    assert list(tmp_path.iterdir()) == [tmp_path / "in"] and torch.get_num_threads() == threads


def test_scans_in_memory_do_not_grow_with_the_folder(dark_model, tmp_path, save, scan, monkeypatch):
    alive, counts = weakref.WeakValueDictionary(), []

    def watched(case):
        image = alive[case.name] = load_image(case)
        counts.append(len(alive))
        return image

    monkeypatch.setattr(fapr_fast.predict.scans, "load_image", watched)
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
        assert {path.stem for path in (tmp_path / out).glob("*.png")} == {c.name for c in cases if c.split == "test"}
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
    assert status == 0 and "on 14 scans" in said and len(list((tmp_path / "out").glob("*.png"))) == 16
    assert Image.open(tmp_path / "out/benign (1).png").size == (562, 471)


def test_prediction_starts_without_slow_imports_and_audit_without_training_code():
    code = (
        "import sys, fapr_fast.predict; assert not {'scipy.ndimage', 'scipy.spatial', 'pandas'} & set(sys.modules); "
        "import fapr_fast.audit.job; assert 'fapr_fast.training' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)

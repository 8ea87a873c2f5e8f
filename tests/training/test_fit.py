import copy
import csv
import json
from dataclasses import replace

import pytest
import torch
from PIL import Image

import fapr_fast as fapr
from fapr_fast import runs
from fapr_fast.bases import PredictionsBase
from fapr_fast.cli import main
from fapr_fast.data import load_image, load_truth
from fapr_fast.data.phantoms import write_phantoms
from fapr_fast.training import Recipe, read_settings
from fapr_fast.training.augment import augmented
from fapr_fast.training.dataset import Batch, Dataset
from fapr_fast.training.loop import Loop
from fapr_fast.training.specialists.recipe import SpecialistsRecipe
from fapr_fast.training.specialists.task import SpecialistsTask
from fapr_fast.training.splits import with_splits


def stacked(cases, split):
    chosen = [case for case in cases if case.split == split]
    return torch.stack([load_image(case) for case in chosen]), torch.stack([load_truth(case) for case in chosen])


@pytest.fixture(scope="module")
def usual(toy, cases, quick_fit):
    model = toy.model()
    quick_fit(model, cases)
    return model


def test_it_improves_a_weak_base_on_unseen_scans(fitted):
    images, truth = stacked(fitted.cases, "test")
    before, after = (
        fapr.metrics.dice(run(images).mask, truth).mean() for run in (fitted.model.unrepaired, fitted.model)
    )
    assert fitted.report.accepted and "beats the base" in fitted.report.verdict
    assert after > before + 0.05


def test_the_report_is_what_the_model_does_on_validation(fitted):
    images, truth = stacked(fitted.cases, "val")
    report, model = fitted.report, fitted.model
    assert report.dice == pytest.approx(fapr.metrics.dice(model(images).states[3], truth).mean().item(), abs=1e-3)
    assert report.base_dice == pytest.approx(
        fapr.metrics.dice(model.unrepaired(images).mask, truth).mean().item(), abs=1e-3
    )
    assert report.gain_low < report.dice - report.base_dice < report.gain_high
    assert report.dice == pytest.approx(report.history[-1]["val_dice"], abs=1e-3)


@pytest.mark.parametrize(("keep_best", "kept"), [(True, 2), (False, 3)])
def test_the_recipe_keeps_the_best_epoch_or_the_last(toy, cases, quick_fit, monkeypatch, keep_best, kept):
    model, weights = toy.model(), []

    def validate(self):
        weights.append(model.repair.router.hidden.weight.clone())
        return (0.2, 0.9, 0.5)[len(weights) - 1]

    monkeypatch.setattr(Loop, "validate", validate)
    assert quick_fit(model, cases, epochs=3, keep_best=keep_best).best_epoch == kept
    assert [torch.equal(model.repair.router.hidden.weight, weight) for weight in weights].index(True) == kept - 1


def test_the_rate_rises_during_the_warmup():
    recipe = Recipe(warmup=0.2, final_learning_rate=0)
    assert [recipe.rate_at(2, at) for at in (0, 0.1, 0.2, 0.6, 1)] == pytest.approx([0, 1, 2, 1, 0])


def test_it_leaves_eval_mode_a_frozen_base_and_metrics(fitted, toy, same_weights):
    assert not any(module.training for module in fitted.model.modules())
    assert same_weights(fitted.model.base, toy.base())
    with (fitted.run / "history.csv").open() as file:
        assert [row["epoch"] for row in csv.DictReader(file)] == ["1", "2", "3", "4"]
    with Image.open(fitted.run / "curve.png") as curve:
        assert curve.format == "PNG"
    assert not fitted.run.with_name("run.checkpoint").exists()


def test_a_repair_that_does_not_help_says_so_and_returns_the_bases_masks(toy, cases, quick_fit, tmp_path, capsys):
    quick_fit(toy.model(), cases, tmp_path / "run", learning_rate=1e-9)
    printed = capsys.readouterr().out
    assert printed.index("preprocessing") < printed.index("Base Dice") < printed.index("epoch 1/1")
    assert "does not beat the base" in printed.splitlines()[-1]
    model, (images, _) = fapr.load(tmp_path / "run", toy.base()), stacked(cases, "test")
    assert not model.accepted and torch.equal(model(images).probability, toy.base()(images).probability)


@pytest.mark.parametrize("worst_are_held_out", [False, True])
def test_only_the_specialists_are_advised_against_a_base_that_is_better_on_training(
    toy, cases, quick_fit, capsys, monkeypatch, worst_are_held_out
):
    def survey(dataset, *_):
        dice = torch.full_like(real_survey(dataset, *_), 0.9)
        dice[dataset.val if worst_are_held_out else dataset.train] -= 0.2
        return dice

    real_survey = Dataset.survey
    monkeypatch.setattr(Dataset, "survey", survey)
    quick_fit(toy.model(), cases)
    assert ("unlikely to help" in capsys.readouterr().out) == worst_are_held_out
    quick_fit(toy.reader_model(), cases, **toy.FROM_SCRATCH)
    assert "much better on the training" not in capsys.readouterr().out


def test_neither_test_cases_nor_the_cache_nor_the_callers_generator_matter(toy, cases, quick_fit, same_weights):
    first, second = toy.model(), toy.model()
    state = torch.get_rng_state()
    quick_fit(first, cases)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(5)
    quick_fit(second, [case for case in cases if case.split != "test"])
    assert same_weights(first, second)
    uncached = toy.model()
    quick_fit(uncached, cases, cache_gb=0)
    images, _ = stacked(cases, "test")
    torch.testing.assert_close(uncached(images).states, first(images).states, atol=1e-3, rtol=0)


def test_training_runs_a_frozen_base_once_for_each_scan(toy, cases, quick_fit):
    model, seen = toy.model(), []
    model.base.register_forward_hook(lambda module, inputs, output: seen.append(len(inputs[0])))
    quick_fit(model, cases, epochs=2, augment=False)
    # The verdict runs the whole model on validation, in both precisions.
    assert sum(seen) == sum({"train": 1, "val": 3, "test": 0}[case.split] for case in cases)


@pytest.mark.parametrize(
    "setting",
    [
        {"replay_below": 0},
        {"corruption": 0},
        {"corruption_strength": 2},
        {"router_learning_rate": 1e-4},
        {"tversky": 0.5, "region_emphasis": 0},
        {"preservation_weight": 0},
        {"router_epochs": 0},
        {"augment": False},
        {"precision": "bf16"},
        {"precision": "fp16", "batch_size": 1},
        {"seed": 42},
        {"warmup": 0.5},
        {"decoupled_decay": True},
        {"epoch_scans": 50},
    ],
    ids=str,
)
def test_each_setting_changes_the_result(toy, cases, usual, quick_fit, same_weights, setting):
    changed = toy.model()
    quick_fit(changed, cases, **setting)
    assert not same_weights(usual, changed) and not same_weights(changed.repair, toy.model().repair)
    assert all(weight.isfinite().all() for weight in changed.parameters())


def test_hard_cases_appear_twice(toy):
    examples = SpecialistsTask(toy.model(), SpecialistsRecipe()).examples(
        [0, 1, 3], torch.tensor([0.9, 0.69, 0.1, 0.71])
    )
    assert sorted(examples) == [0, 1, 1, 3]


def test_the_paper_preset_has_the_papers_recipe(toy):
    recipe = Recipe.of(fapr.FAPR(toy.base(), "paper", **toy.TINY).recipe())
    assert (recipe.epochs, recipe.batch_size, recipe.weight_decay, recipe.clip_norm) == (80, 16, 1e-4, 5)
    assert [recipe.rate_at(recipe.learning_rate, at) for at in (0, 0.5, 1)] == pytest.approx([8e-5, 4.05e-5, 1e-6])


def test_scans_of_mixed_sizes_and_colours_train_at_their_own_size(toy, cases, quick_fit, tmp_path):
    wide = fapr.read_cases(write_phantoms(tmp_path / "wide", 10, (24, 41), seed=7, normal_share=0.3))
    with Image.open(wide[0].image) as grey:
        Image.merge("RGB", [grey, grey, grey.point(lambda value: value // 2)]).save(wide[0].image)
    mixed = [*cases, *(replace(case, name=f"wide {case.name}", group="") for case in wide)]
    model = toy.model(size=None)
    report = quick_fit(model, mixed, batch_size=8)
    val = [case for case in mixed if case.split == "val"]
    dice = [fapr.metrics.dice(model.unrepaired(load_image(case)[None]).mask, load_truth(case)[None]) for case in val]
    assert report.base_dice == pytest.approx(torch.cat(dice).mean().item(), abs=1e-3)


def test_masks_only_use_trains_and_stores_its_encoder(toy, cases, quick_fit, same_weights, tmp_path):
    model = fapr.FAPR(PredictionsBase(32, (8, 8, 8)), **toy.TINY)
    untrained = copy.deepcopy(model.base)
    with pytest.raises(ValueError, match="no prediction for"):
        quick_fit(model, cases)
    quick_fit(model, [replace(case, prediction=cases[0].masks[0]) for case in cases], tmp_path / "run", augment=True)
    assert not same_weights(model.base, untrained) and same_weights(fapr.load(tmp_path / "run"), model)


def test_augmentation_moves_image_truth_and_prediction_together():
    truth = torch.zeros(16, 1, 40, 60)
    truth[..., 10:25, 12:30] = 1
    moved = augmented(Batch(list(range(16)), truth, truth, truth))
    assert fapr.metrics.dice(moved.images, moved.truth).min() > 0.9
    assert torch.equal(moved.prediction.round(), moved.truth) and not torch.equal(moved.truth, truth)


@pytest.mark.parametrize(
    ("settings", "error", "cause"),
    [
        ({"epocs": 3}, ValueError, "unknown setting 'epocs'"),
        ({"least_presence": 0.7}, ValueError, "least_presence needs the preset reader"),
        ({"epochs": 0}, ValueError, "epochs must be above 0"),
        ({"epochs": True}, TypeError, "epochs must be of type int"),
        ({"learning_rate": float("nan")}, ValueError, "learning_rate"),
        ({"corruption": 55}, ValueError, r"\[0, 1\]"),
        ({"corruption_strength": 101}, ValueError, "at most 100"),
        ({"confidence": 1}, ValueError, "between 0.5 and 1"),
        ({"precision": "int8"}, ValueError, "precision"),
        ({"device": "cuda:99"}, ValueError, "no device cuda:99"),
        ({"resume": True}, ValueError, "needs `out`"),
    ],
)
def test_bad_settings_are_refused_by_cause(toy, cases, quick_fit, settings, error, cause):
    with pytest.raises(error, match=cause):
        quick_fit(toy.model(), cases, **settings)


def test_training_needs_validation_cases(toy, cases, quick_fit):
    with pytest.raises(ValueError, match="no val cases"):
        quick_fit(toy.model(), [case for case in cases if case.split != "val"])


def test_flags_override_a_settings_file_and_the_run_repeats_from_its_record(toy, table, tmp_path):
    (tmp_path / "recipe.toml").write_text("epochs = 7\ncorruption = 0.25\nrouter_epochs = 1\n", encoding="utf-8-sig")
    command = ["fit", str(table), "--base", toy.spec, "--preset", "compact", "--device", "cpu", "--out"]
    flags = ["--settings", str(tmp_path / "recipe.toml"), "--epochs", "1", "--set", "rollback=false"]
    assert main([*command, str(tmp_path / "first"), *flags]) == 0
    recipe = read_settings(tmp_path / "first" / "run.json", SpecialistsRecipe)
    assert (recipe["epochs"], recipe["corruption"], recipe["rollback"]) == (1, 0.25, False)
    del command[4:6]  # the record names the preset too
    assert main([*command, str(tmp_path / "again"), "--settings", str(tmp_path / "first" / "run.json")]) == 0
    assert len({runs.read_record(tmp_path / name)["weights_sha256"] for name in ("first", "again")}) == 1


@pytest.mark.parametrize(
    "method", [["threshold", "--preset", "compact"], ["causalbridgenet", "--option", "width=8"]], ids=str
)
def test_baselines_are_fitted_and_stored(toy, table, cases, tmp_path, method):
    arguments = ["fit", str(table), "--base", toy.spec, "--out", str(tmp_path / "run"), "--epochs", "1"]
    assert main([*arguments, "--method", *method]) == 0
    model, (images, truth) = fapr.load(tmp_path / "run", toy.spec), stacked(cases, "val")
    model.accepted = True
    report = runs.read_record(tmp_path / "run")["report"]
    assert model.name == method[0]
    assert report["dice"] == pytest.approx(fapr.metrics.dice(model(images).mask, truth).mean().item(), abs=1e-3)


@pytest.mark.parametrize(
    "flags", [["--method", "magic"], ["--preset", "huge"], ["--set", "device=1"], ["--option", "x=1"]]
)
def test_a_command_line_error_is_one_line_and_writes_nothing(toy, table, tmp_path, capsys, flags):
    assert main(["fit", str(table), "--base", toy.spec, "--out", str(tmp_path / "run"), *flags]) == 1
    assert capsys.readouterr().err.count("\n") == 1 and not any(tmp_path.iterdir())


def test_train_base_writes_a_base_that_scores_as_reported(table, cases, tmp_path):
    arguments = ["train-base", str(table), "--out", str(tmp_path / "base"), "--widths", "16,16,16", "--size", "32"]
    arguments += ["--epochs", "2", "--batch-size", "11"]  # leaves one of the twelve scans over
    assert main(arguments) == main([*arguments, "--resume"]) == 0
    recipe = json.loads((tmp_path / "base" / "training.json").read_text())["recipe"]
    assert (recipe["learning_rate"], recipe["learning_rate"] * recipe["rate_factor"]) == (1e-4, 1e-2)
    with (tmp_path / "base" / "history.csv").open() as file:
        best = max(float(row["val_dice"]) for row in csv.DictReader(file))
    images, truth = stacked(cases, "val")
    probability = fapr.bases.open_base(tmp_path / "base")(images).probability
    assert fapr.metrics.dice(probability, truth).mean().item() == pytest.approx(best, abs=1e-3)


def test_train_base_refuses_a_methods_setting(table, tmp_path, capsys):
    assert main(["train-base", str(table), "--out", str(tmp_path / "base"), "--set", "tune_copy_below=0"]) == 1
    assert "tune_copy_below needs the preset reader" in capsys.readouterr().err


def test_kan_layers_learn_a_hundred_times_faster(cases):
    def after_one_step(rate):
        settings = {"epochs": 1, "batch_size": 99, "learning_rate": rate, "device": "cpu"}
        return fapr.training.train_base(cases, size=32, options={"widths": (16, 16, 16)}, **settings).model

    start, moved = after_one_step(1e-12), after_one_step(1e-4)
    # Adam's first step has the size of the learning rate.
    kan = max((a - b).abs().max() for a, b in zip(start.kan_parameters(), moved.kan_parameters(), strict=True))
    assert kan.item() == pytest.approx(1e-2, rel=0.01)
    assert (start.final.weight - moved.final.weight).abs().max().item() == pytest.approx(1e-4, rel=0.01)


def test_fit_keeps_the_splits_that_its_base_was_trained_with(cases, quick_fit, tmp_path):
    unsplit, base = [replace(case, split=None, group="") for case in cases], tmp_path / "base"
    fapr.training.train_base(unsplit[1:], out=base, size=32, options={"widths": (8, 8, 8)}, epochs=1, device="cpu")
    recorded = json.loads((base / "training.json").read_text())["cases"]
    quick_fit(fapr.baselines.Threshold(fapr.bases.open_base(base)), unsplit, tmp_path / "run", split_seed=1)
    used = runs.development_cases(tmp_path / "run")
    assert {name: used.get(name, "test") for name in recorded} == recorded
    held_out = [name for name, split in recorded.items() if split == "test"]
    assert held_out and not any(json.dumps(name) in (tmp_path / "run" / "run.json").read_text() for name in held_out)
    (base / "training.json").write_text("{")
    with pytest.raises(ValueError, match=r"training\.json is damaged"):
        fapr.bases.open_base(base)


def test_adopted_splits_keep_groups_together_and_yield_to_given_ones(cases):
    rows = [  # group, given, recorded, expected
        ("a", None, "test", "train"),
        ("a", None, "train", "train"),
        ("b", None, "test", "test"),
        ("b", None, None, "test"),
        ("c", "val", "test", "val"),
        ("c", None, "train", "val"),
    ]
    grouped = [replace(case, group=row[0], split=row[1]) for case, row in zip(cases, rows, strict=False)]
    recorded = {case.name: row[2] for case, row in zip(grouped, rows, strict=True) if row[2]}
    assert [case.split for case in with_splits(grouped, 0, recorded)] == [row[3] for row in rows]

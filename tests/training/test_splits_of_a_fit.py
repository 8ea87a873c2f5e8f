import json
from dataclasses import replace

import pytest

import fapr_fast as fapr
from fapr_fast import runs

NETWORK = {"size": 32, "options": {"widths": (8, 8, 8)}, "epochs": 1, "device": "cpu"}


@pytest.fixture(scope="module")
def base(cases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded") / "base"
    fapr.training.train_base(cases, out=folder, **NETWORK)
    return fapr.bases.open_base(folder)


@pytest.fixture
def unsplit(cases):
    return [replace(case, split=None) for case in cases]


def moved(cases, old, new):
    first = next(case for case in cases if case.split == old)
    return [replace(case, split=new) if case is first else case for case in cases]


@pytest.mark.parametrize(("old", "new"), [("train", "test"), ("train", "val"), ("val", "test")])
def test_scans_that_shaped_the_base_cannot_judge_its_repair(base, cases, quick_fit, tmp_path, old, new):
    with pytest.raises(ValueError, match=rf"contradict the base's training\.json: \w+ is {new} here and was {old}"):
        quick_fit(fapr.baselines.Threshold(base), moved(cases, old, new), tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_repair_may_train_on_what_the_base_held_out_and_its_run_keeps_the_bases_cases(
    base, cases, quick_fit, tmp_path
):
    quick_fit(fapr.baselines.Threshold(base), moved(cases, "test", "train"), tmp_path / "run")
    expected = {case.name: case.split for case in cases if case.split != "test"}
    assert runs.read_record(tmp_path / "run")["base_cases"] == expected


def test_fit_says_where_its_splits_came_from(base, unsplit, quick_fit, tmp_path, capsys):
    quick_fit(fapr.baselines.Threshold(base), unsplit)
    assert "Splits from the base's training.json: 12 train, 4 validation (groups: 4), 4 test" in capsys.readouterr().out
    renamed = [replace(case, name=f"other {case.name}") for case in unsplit]
    assert not quick_fit(fapr.baselines.Threshold(base), renamed, tmp_path / "run").undecided
    assert "Drawn splits: 6 train, 10 validation (groups: 10), 4 test" in capsys.readouterr().out
    assert runs.read_record(tmp_path / "run")["base_cases"] is None


def test_what_began_before_validation_could_grow_resumes_with_its_own_splits(toy, unsplit, quick_fit, tmp_path, capsys):
    jobs = {
        "run.json": lambda out, **settings: quick_fit(fapr.baselines.Threshold(toy.base()), unsplit, out, **settings),
        "training.json": lambda out, **settings: fapr.training.train_base(unsplit, out=out, **NETWORK, **settings),
    }
    for name, job in jobs.items():
        job(out := tmp_path / name[:3], validation_groups=0, confidence=0.975)
        record = json.loads((out / name).read_text())
        del record["identity"]["validation_groups"], record["recipe"]["validation_groups"]
        (out / name).write_text(json.dumps(record))
        job(out, resume=True)
        assert "already finished" in capsys.readouterr().out

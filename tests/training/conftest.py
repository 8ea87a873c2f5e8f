import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import fapr_fast as fapr
from fapr_fast.data.phantoms import write_phantoms

TOY = Path(__file__).with_name("toy.py")


@pytest.fixture(scope="session")
def toy():
    return SimpleNamespace(**runpy.run_path(str(TOY)), spec=f"{TOY}:base")


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("phantoms") / "few", 20, 32, seed=1)


@pytest.fixture(scope="session")
def cases(table):
    return fapr.read_cases(table)


@pytest.fixture(scope="session")
def fitted(toy, tmp_path_factory):
    """A repair that has really learned, with its cases, report and run folder."""
    folder = tmp_path_factory.mktemp("fitted")
    cases = fapr.read_cases(write_phantoms(folder / "phantoms", 100, 32, seed=2))
    model = toy.model()
    report = fapr.fit(model, cases, folder / "run", epochs=4, device="cpu", progress=False)
    return SimpleNamespace(model=model, cases=cases, report=report, run=folder / "run")


@pytest.fixture(scope="session")
def quick_fit():
    def fit(model, cases, out=None, **settings):
        router = {"router_epochs": 1} if hasattr(model, "miss_router") else {}
        return fapr.fit(model, cases, out, **{"epochs": 1, **router, "device": "cpu", **settings})

    return fit


@pytest.fixture(scope="session")
def same_weights():
    def same(first, second):
        first, second = first.state_dict(), second.state_dict()
        return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)

    return same

"""A whole one-epoch `fit` on phantoms: reading, base, miss router, specialists, validation and verdict.

Also one epoch of `train_base`.
"""

import copy
from contextlib import nullcontext

import pytest
import torch

import fapr_fast as fapr
from fapr_fast.data.phantoms import write_phantoms

IMPLEMENTATIONS = {"fapr_fast": nullcontext, "eager": fapr.reference}


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(("preset", "size", "count"), [("compact", 256, 15), ("paper", 128, 10)])
def test_fit(measure, tmp_path, implementation, preset, size, count):
    cases = fapr.read_cases(write_phantoms(tmp_path / "phantoms", count, size, seed=0))
    torch.manual_seed(0)
    untrained = fapr.FAPR(fapr.attach(fapr.bases.UKAN(), size=size), preset)

    def fit():
        # An untrained base finds every case hard, so replay would only double the work.
        with IMPLEMENTATIONS[implementation]():
            return fapr.fit(
                copy.deepcopy(untrained), cases, epochs=1, replay_below=0, augment=False, device="cpu", progress=False
            )

    report = measure(f"fit, one epoch | {preset}, {count} phantoms of {size}x{size}", implementation, lambda: fit)
    assert report.history[0]["loss"] > 0


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("arch", ["unet", "ukan"])
def test_train_base(measure, tmp_path, implementation, arch):
    cases = fapr.read_cases(write_phantoms(tmp_path / "phantoms", 20, 256, seed=0))

    def train():
        with IMPLEMENTATIONS[implementation]():
            return fapr.training.train_base(cases, arch, epochs=1, device="cpu", progress=False)

    network = measure(f"train-base, one epoch | {arch}, 20 phantoms of 256x256", implementation, lambda: train)
    assert all(weight.isfinite().all() for weight in network.parameters())

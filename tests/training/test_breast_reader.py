"""The shipped weights, on real scans that they were not trained on."""

import pytest
import torch

import fapr_fast as fapr
from fapr_fast import data, metrics
from fapr_fast.training.trial import LEAST_AGREEMENT


@pytest.fixture(scope="module")
def model():
    try:
        return fapr.ready()
    except FileNotFoundError as error:
        pytest.skip(str(error))


def held_out(table, count):
    cases = [case for case in fapr.read_cases(table) if case.split == "val"][:count]
    return [torch.stack([load(case) for case in cases]).float() for load in (data.load_image, data.load_truth)]


def test_it_mends_masks_that_take_in_a_shadow_and_keeps_true_ones(real_data, model, monkeypatch):
    images, truth = held_out(real_data / "breast256/lesions.csv", 12)
    shadowed = truth.cummax(2).values
    mended, kept = model(images, shadowed), model(images, truth)
    before, after, unharmed = (metrics.dice(mask, truth).mean() for mask in (shadowed, mended.mask, kept.mask))
    assert after > before + 0.2 and unharmed > 0.9 and not mended.flag.any()
    monkeypatch.setattr(model, "precision", "fp32")
    assert metrics.dice(model(images, truth).mask, kept.mask).mean() >= LEAST_AGREEMENT


def test_thyroid_scans_keep_their_masks_and_normal_scans_are_not_cleared(real_data, model):
    images, truth = held_out(real_data / "ddti256/lesions.csv", 6)
    result = model(images, truth)
    assert result.reasons == ["unlike the training data"] * 6 and torch.equal(result.mask, truth.bool())
    normal = [case for case in fapr.read_cases(real_data / "busi256/cases.csv") if "normal" in case.name]
    images = torch.stack([data.load_image(case) for case in normal if case.split == "val"][:6])
    assert model(images, truth).mask.flatten(1).any(1).all()

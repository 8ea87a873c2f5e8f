"""Each scan's confidence and flag, from every method."""

import math

import pytest
import torch

import fapr_fast as fapr
from fapr_fast.data import load_image, load_truth
from fapr_fast.data.phantoms import phantom
from fapr_fast.repair.confidence import WEIGHTS, evidence, mask_of, monomials, soft_dice
from fapr_fast.repair.method import Method
from fapr_fast.repair.result import Refined
from fapr_fast.training.trial import fitted_weights

USUAL = torch.tensor([usual for usual, _ in WEIGHTS.values()], dtype=torch.float64)


def discs(*centres, radius=20):
    y, x = torch.meshgrid(torch.arange(128) + 0.5, torch.arange(128) + 0.5, indexing="ij")
    return sum((x - centre) ** 2 + (y - 64) ** 2 < radius**2 for centre in centres).float()[None, None]


def test_soft_dice_by_a_worked_example():
    maps = torch.tensor([[0.9, 0.5, 0.2, 0.0], [0.4, 0.1, 0.0, 0.0]]).view(2, 1, 2, 2)
    assert soft_dice(maps).tolist() == pytest.approx([2 * 1.4 / (1.6 + 2), 0])


def test_the_quick_mask_is_exact_beside_the_threshold():
    half = torch.tensor(0.5)
    values = torch.tensor([-1e-4, 0, half.nextafter(0 * half), 0.5, half.nextafter(2 * half), 1, 1 + 1e-4])
    assert torch.equal(mask_of(values).bool(), values >= 0.5)


def test_the_evidence_of_one_disc_of_two_and_of_none():
    fringed = 0.6 * discs(96) + 0.35 * discs(96, radius=15)
    one, two, none = evidence(torch.cat([fringed, discs(24, 104), 0 * discs(64)]), monomials()).tolist()
    area = math.pi * 20**2 / 128**2
    stability, bulk = -math.log(1.01 - (15 / 20) ** 2), 0.67 * math.log(area) - math.log(0.05)
    assert one == pytest.approx([1, 0, stability, bulk, 0.25], rel=0.05)
    filled = 2 * 20**2 / (4 * math.sqrt((100 + 40**2) * 100))  # two discs' area over that of their ellipse
    binary, bulk = -math.log(1.01 - 0.7), 0.67 * math.log(2 * area) - math.log(1.05 - filled)
    assert two == pytest.approx([1, 0, binary, bulk, 0], abs=0.03)
    assert none == pytest.approx([0, 1, 0, 0, 0], abs=0.01)


def test_a_speck_between_the_points_of_the_grid_is_not_taken_for_an_empty_mask():
    speck = torch.zeros(1, 1, 256, 256)
    speck[..., 101, 101] = 0.6
    assert evidence(speck, monomials())[0, :2].tolist() == [1, 0]


def test_many_cases_move_the_weights_to_the_truth_and_none_leave_them():
    torch.manual_seed(0)
    found, truth = 3 * torch.rand(20_000, len(USUAL)), torch.tensor([2.0, -1, -0.5, 0, 1]).double()
    dice = (found.double() @ truth).sigmoid()
    torch.testing.assert_close(fitted_weights(found, dice), truth, atol=0.03, rtol=0)
    assert torch.equal(fitted_weights(found[:0], dice[:0]), USUAL)


@pytest.mark.parametrize("method", ["fapr", "threshold", "largest-component"])
def test_after_fit_the_confidence_is_the_dice_on_average(toy, fitted, quick_fit, method):
    model = fitted.model if method == "fapr" else fapr.baselines.METHODS[method](toy.base())
    if model is not fitted.model:
        quick_fit(model, fitted.cases)
    val = [case for case in fitted.cases if case.split == "val"]
    images, truth = (torch.stack([load(case) for case in val]) for load in (load_image, load_truth))
    result = model(images)
    assert result.confidence.mean().item() == pytest.approx(
        fapr.metrics.dice(result.mask, truth).mean().item(), abs=0.03
    )


class DrawsEverywhere(Method):
    def refine(self, images, output):
        return Refined((output.probability, torch.ones_like(output.probability)))


def test_a_blank_frame_is_flagged_and_keeps_the_bases_mask(toy):
    torch.manual_seed(0)
    frames = torch.tensor([[0.0] * 3, [1.0] * 3, [0.5] * 3, [0.1, 0.3, 0.9], [0.2] * 3, [0.0] * 3])
    frames = frames.view(-1, 3, 1, 1).repeat(1, 1, 128, 128)
    frames[4] += 0.015 * torch.randn(128, 128)
    frames[5, :, 4:8, 10:50] = 1  # a line of text
    scan = phantom(0, 128)[0].expand(1, 3, -1, -1)
    small = torch.nn.functional.pad(scan[..., ::3, ::3], (40, 45, 40, 45))
    model, images = DrawsEverywhere(toy.base(size=128)), torch.cat([frames, scan, 0.3 * scan, small])
    result = model(images)
    assert result.reasons == ["blank frame"] * 6 + [""] * 3
    assert torch.equal(result.mask[:6], model.unrepaired(frames).mask) and result.mask[6:].all()
    assert torch.equal(result.rolled_back, result.flag > 0) and not result.confidence[:6].any()

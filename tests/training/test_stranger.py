"""The vote that `fapr.ready` uses: on drawn opinions, and through every door."""

import pytest
import torch
import torch.nn.functional as F

import fapr_fast as fapr
from fapr_fast import metrics, runs
from fapr_fast.export import export
from fapr_fast.repair.result import Flag

SIDE = 224


def disc(row, column, radius):
    """Its depth at each pixel, which is negative outside."""
    rows, columns = torch.meshgrid(*[torch.arange(SIDE) + 0.5] * 2, indexing="ij")
    return (radius - torch.hypot(rows - row, columns - column))[None, None]


LESION, SECOND, NOTHING = disc(60, 70, 30), disc(160, 170, 12), torch.full((1, 1, SIDE, SIDE), -99.0)


def stranger(toy, base=None):
    model = fapr.FAPR(base or fapr.bases.PredictionsBase(SIDE), reader=toy.TINY_READER, stranger=True).eval()
    model.consensus.share.fill_(0.5)
    return model


@pytest.fixture
def vote(toy):
    """The repaired mask, when the base draws `drawn` and the reader sees `seen` with a logit of at most `peak`."""

    def mask(drawn, seen, peak=9.0, presence=5.0):
        model = stranger(toy)
        reader = model.consensus.reader
        reader.read = lambda _: (F.avg_pool2d(seen.clamp(-9, peak), 4), torch.zeros(1, reader.summary_width))
        reader.presence.bias.data.fill_(presence)
        return model(torch.rand(1, 1, SIDE, SIDE), (drawn >= 0).float()).mask

    return mask


def test_a_region_that_only_the_base_draws_goes_and_a_second_lesion_of_both_stays(vote):
    both = LESION.maximum(SECOND)
    assert metrics.dice(vote(both, LESION), LESION >= 0) > 0.98
    assert vote(both, both)[SECOND >= 0].float().mean() > 0.9


def test_a_faint_second_region_goes(vote):
    assert not vote(LESION, LESION.maximum(SECOND.clamp(max=4.5)))[SECOND >= 0].any()


def test_a_base_that_nearly_agrees_keeps_its_outline(vote):
    mask, larger = vote(LESION, LESION + 2), LESION + 2 >= 0
    assert metrics.dice(mask, LESION >= 0) > max(0.98, metrics.dice(mask, larger))


def test_a_reader_that_is_faint_in_the_right_place_still_trims_the_mask(vote):
    shadowed = LESION.maximum(disc(130, 70, 45))
    assert metrics.dice(vote(shadowed, LESION.clamp(max=4) - 3), LESION >= 0) > 0.9


def test_an_empty_mask_is_filled_only_where_the_reader_expects_a_lesion(vote):
    assert metrics.dice(vote(NOTHING, LESION), LESION >= 0) > 0.85
    assert not vote(NOTHING, LESION, presence=-1.0).any()


@pytest.mark.parametrize("radius", [1, 3, 30, 400])
@pytest.mark.parametrize("seen", [NOTHING, SECOND])
def test_no_mask_is_emptied(vote, radius, seen):
    assert vote(disc(60, 70, radius), seen, peak=-3.0, presence=-9.0).any()


def test_a_faint_reader_is_raised_for_the_vote_but_lowers_the_confidence(toy):
    def result(lowered):
        model = stranger(toy)
        reader, logits = model.consensus.reader, F.avg_pool2d(LESION.clamp(-5, 4), 4) - lowered
        reader.read = lambda _: (logits, torch.zeros(1, reader.summary_width))
        return model(torch.rand(1, 1, SIDE, SIDE), (LESION >= 0).float())

    sure, faint = result(0), result(3)
    torch.testing.assert_close(sure.probability, faint.probability)
    assert faint.confidence < sure.confidence - 0.1


def test_a_tint_changes_nothing(toy):
    model, grey, masks = stranger(toy), 0.2 + 0.6 * torch.rand(1, 1, SIDE, SIDE), (LESION >= 0).float()
    tinted = torch.cat([grey + 0.0114, grey, grey - 0.0299], 1)
    torch.testing.assert_close(model(tinted, masks).probability, model(grey, masks).probability, atol=1e-3, rtol=0)


def test_a_flag_keeps_the_bases_mask_and_survives_in_a_run_but_not_a_fit(toy, cases, quick_fit, tmp_path):
    model, images = stranger(toy, toy.base()), torch.rand(2, 1, 32, 32)
    model.consensus.unfamiliar.bias[1] = 1
    runs.save(model, tmp_path / "run")
    for opened in (model, fapr.load(tmp_path / "run", toy.base()), fapr.ready(toy.base(), tmp_path / "run")):
        result = opened(images)
        assert result.flag.tolist() == [Flag.UNFAMILIAR] * 2 and not result.confidence.any()
        assert torch.equal(result.probability, model.unrepaired(images).probability)
    quick_fit(model, cases, epoch_scans=0, tune_copy_below=0)
    assert not model(images).flag.any() and "stranger" not in model.settings()


def test_the_export_votes_as_the_model_does(toy, tmp_path):
    model = stranger(toy, fapr.bases.PredictionsBase(64))
    assert export(model, tmp_path / "votes.onnx") < 1e-3

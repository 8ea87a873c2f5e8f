from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import fapr_fast as fapr
from fapr_fast import audit
from fapr_fast.audit.edits import sham_regions


def box(rows, columns):
    mask = torch.zeros(1, 32, 32, dtype=torch.bool)
    mask[0, slice(*rows), slice(*columns)] = True
    return mask


CALIPER, LESION = box((20, 25), (18, 28)), box((4, 14), (4, 14))


@pytest.fixture
def cases(write_study, tmp_path):
    """Twelve scans of a 100-pixel lesion, with a bright 50-pixel caliper."""
    Image.fromarray((CALIPER | LESION)[0].numpy()).convert("L").save(tmp_path / "scan.png")
    return [replace(case, image=tmp_path / "scan.png") for case in fapr.read_cases(write_study(tmp_path, [{}] * 12)[0])]


def test_removing_a_caliper_that_fools_the_model_is_an_intervention(cases):
    effects = audit.controlled_edit(lambda images: images > 0.5, cases, lambda case: CALIPER, lambda x, at: x * ~at)
    assert list(effects) == ["all", "correct"]
    assert effects["all"].edit.estimate == pytest.approx(200 / 250 - 1)
    assert effects["all"].sham.estimate == pytest.approx(0, abs=0.01)
    assert effects["all"].evidence == "intervention"


def test_a_model_that_any_edit_upsets_shows_nothing_beyond_the_sham(cases):
    def fragile(images):
        return LESION & ~(images == 0.25).any(dim=(1, 2, 3), keepdim=True)

    effect = audit.controlled_edit(fragile, cases, lambda case: CALIPER, lambda x, at: x.masked_fill_(at, 0.25))["all"]
    assert (effect.edit.estimate, effect.sham.estimate, effect.evidence) == (1, 1, "observation")


def test_shams_match_in_size_and_in_how_much_lesion_they_cover():
    region = box((2, 6), (5, 8))
    for sham in sham_regions(region, LESION, 20, np.random.default_rng(0)):
        assert (sham.sum(), (sham & LESION).sum(), (sham & region).sum()) == (12, 6, 0)


def test_the_default_edit_fills_from_the_surroundings():
    assert torch.equal(audit.fill_from_around((CALIPER | LESION).float(), CALIPER), LESION.float())


def test_a_region_with_no_room_for_a_sham_is_refused(cases):
    with pytest.raises(ValueError, match="c000: the region is too large"):
        audit.controlled_edit(lambda images: images, cases, lambda case: box((0, 20), (0, 20)))

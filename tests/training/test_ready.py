"""Repair with no labels: `fapr.ready`, the packed weights behind it, and fits that start from a trained reader."""

import pytest
import torch
from safetensors.torch import save_file

import fapr_fast as fapr
from fapr_fast import runs
from fapr_fast.cli import main
from fapr_fast.readers import READY_MADE
from fapr_fast.repair.reader.dinov2 import DINOv2
from fapr_fast.repair.reader.packing import pack, unpack
from fapr_fast.training.reader.recipe import ReaderRecipe


@pytest.fixture
def run(toy, tmp_path):
    """A run that looks trained, with a tuned copy and with a share and a clearing of its own."""
    model = fapr.FAPR(toy.base(), reader=toy.TINY_READER, tuned_copy=True)
    model.consensus.share.fill_(0.1)
    model.consensus.least_presence.fill_(1.0)
    runs.save(model, tmp_path / "run")
    return tmp_path / "run"


def test_a_change_of_low_rank_survives_packing_in_a_fraction_of_the_space():
    start = {"matrix": torch.randn(192, 64), "bias": torch.randn(192), "frozen": torch.randn(64, 64)}
    change = 0.01 * torch.randn(192, 8) @ torch.randn(8, 64)
    new = {"filter": torch.randn(4, 4, 3, 3), "threshold": torch.tensor(0.9985), "switch": torch.tensor(True)}
    trained = start | new | {"matrix": start["matrix"] + change, "bias": start["bias"] + 0.01}
    packed = pack(trained, start, rank=8)
    restored = unpack(packed, start)
    assert sum(value.nbytes for value in packed.values()) < start["matrix"].nbytes / 10
    assert (restored.pop("matrix") - trained.pop("matrix")).norm() < 0.02 * change.norm()
    torch.testing.assert_close(restored, trained, atol=1e-4, rtol=1e-3)
    assert restored["threshold"] == trained["threshold"]


def test_the_package_holds_at_most_six_megabytes_of_weights():
    assert sum(file.stat().st_size for file in READY_MADE.values()) <= 6_000_000


def test_other_weights_than_dinov2s_are_refused(tmp_path):
    save_file(DINOv2(224, 8, 384).state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="not the weights of DINOv2"):
        fapr.ready(pretrained=tmp_path)


def test_a_runs_reader_serves_any_base_and_leaves_behind_what_suited_its_own(toy, run, same_weights):
    seed, images = torch.get_rng_state(), torch.rand(2, 1, 40, 50, generator=torch.Generator())
    for base, prediction in ((None, images.round()), (toy.base(margin=0.1), None)):
        model = fapr.ready(base, run)
        assert same_weights(model.consensus.reader, fapr.load(run, toy.base()).consensus.reader)
        assert model.consensus.tuned_copy is None and model.consensus.share == 0.5 and not model.training
        assert model(images, prediction).mask.flatten(1).any(1).all()
        assert fapr.ready(base, run, clear=True)(images, prediction).cleared.all()
    assert torch.equal(seed, torch.get_rng_state())


def test_what_is_no_trained_reader_is_refused_by_name(toy, run, tmp_path):
    runs.save(toy.model(), tmp_path / "specialists")
    runs.save(toy.reader_model(), tmp_path / "untrained")
    for reader, cause in (("specialists", "has no reader"), ("untrained", "never trained"), ("liver", r"\(breast\)")):
        with pytest.raises((ValueError, FileNotFoundError), match=cause):
            fapr.ready(reader=tmp_path / reader)
    with pytest.raises(ValueError, match="pretrained does not apply"):
        fapr.ready(reader=run, pretrained=tmp_path)


def test_a_fit_starts_from_a_trained_reader(toy, table, run, tmp_path, capsys):
    command = ["fit", str(table), "--base", toy.spec, "--reader", str(run), "--epochs", "1", "--set", "epoch_scans=0"]
    assert main([*command, "--preset", "compact", "--out", str(tmp_path / "refused")]) == 1
    assert "--reader brings its own network" in capsys.readouterr().err
    assert main([*command, "--out", str(tmp_path / "further")]) == 0
    before, after = (fapr.load(folder, toy.base()).consensus.reader for folder in (run, tmp_path / "further"))
    assert torch.equal(after.encoder.pos_embed, before.encoder.pos_embed)
    assert 0 < (after.logit.weight - before.logit.weight).abs().max() < 0.02


def test_the_side_grows_to_the_readers_own(toy):
    def sides(**settings):
        recipe = ReaderRecipe.of(toy.reader_model().recipe() | settings)
        return [recipe.side_in(epoch + 1, 224) for epoch in range(recipe.epochs)]

    assert sides() == [140, 140, 140, 140, 168, 168, 196, 224]
    assert sides(epochs=1) == [224] and sides(epochs=2, first_side=1) == [224, 224]


def test_the_first_pretrained_blocks_stay_as_they_were(toy, cases, quick_fit, tmp_path, same_weights):
    size = toy.TINY_READER | {"depth": 4}
    first, model = DINOv2(**size), fapr.FAPR(toy.base(), reader=size)
    save_file(first.state_dict(), tmp_path / "model.safetensors")
    quick_fit(model, cases, pretrained=str(tmp_path), epoch_scans=0, epochs=2, tune_copy_below=0)
    blocks = model.consensus.reader.encoder.blocks
    assert list(map(same_weights, first.blocks, blocks)) == [True, False, False, False]
    assert all(weight.requires_grad for weight in blocks.parameters())

"""Opening bases, and keeping them with a run."""

import argparse
import json

import pytest
import torch

import fapr_fast as fapr
from fapr_fast import bases, runs
from fapr_fast.cli.base_options import add_base_options, open_base_from
from fapr_fast.ops.backends import warn_once

MODEL_FILE = """
import torch
import fapr_fast as fapr
from beside import network

def attached():
    return fapr.attach(network(), size=32)
"""
NEIGHBOUR = """
import torch
from torch import nn

def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Conv2d(1, 4, 1), nn.ReLU(), nn.Conv2d(4, 1, 1))
"""


@pytest.fixture
def images():
    return torch.rand(2, 1, 64, 64)


@pytest.fixture
def smp_folder(tmp_path, with_statistics):
    import segmentation_models_pytorch as smp

    model = with_statistics(smp.Unet("tu-test_resnet", 5, None, decoder_channels=(8,) * 5)).eval()
    model.save_pretrained(tmp_path / "smp")
    return tmp_path / "smp", model


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def test_the_shared_base_gives_its_published_dice(real_data):
    base = bases.open_base(real_data / "unet_resnet18_busi")
    cases = [case for case in fapr.read_cases(real_data / "busi256/lesions.csv") if case.split == "test"]
    scores = [
        fapr.metrics.dice(base(fapr.data.load_image(case)[None]).probability >= 0.5, fapr.data.load_truth(case)[None])
        for case in cases
    ]
    assert 100 * torch.cat(scores).mean().item() == pytest.approx(80.8, abs=0.05)


def test_a_saved_smp_model_opens_with_its_encoders_normalisation_and_no_download(smp_folder, images, monkeypatch):
    import timm

    folder, model = smp_folder
    edit_config(folder, encoder_weights="imagenet")
    create, downloads = timm.create_model, []

    def create_offline(name, pretrained=False, **options):
        downloads.append(pretrained)
        return create(name, **options)

    monkeypatch.setattr(timm, "create_model", create_offline)
    torch.testing.assert_close(
        bases.open_base(folder, size=64)(images), fapr.attach(model, "symmetric", size=64)(images)
    )
    assert downloads and not any(downloads)


def test_a_run_on_a_function_holds_no_weights_even_if_that_opens_a_folder(smp_folder, tmp_path, images):
    (tmp_path / "own.py").write_text(
        f"from fapr_fast.bases import open_base\ndef make(): return open_base({str(smp_folder[0])!r}, size=64)"
    )
    base = bases.open_base(spec := f"{tmp_path / 'own.py'}:make")
    runs.save(fapr.baselines.Threshold(base), tmp_path / "run")
    assert not (tmp_path / "run/base.safetensors").exists()
    assert torch.equal(fapr.load(tmp_path / "run", spec).base(images).logits, base(images).logits)


def test_an_encoder_with_unnamed_statistics_needs_its_preprocessing_named(smp_folder, monkeypatch):
    monkeypatch.setattr("fapr_fast.bases.networks.folder.STATISTICS", {})
    with pytest.raises(ValueError, match=r"unusual statistics.*--preprocess"):
        bases.open_base(smp_folder[0], size=64)


def test_an_earlier_run_on_a_misread_sigmoid_opens_as_it_was_and_says_so(tiny, tmp_path, images):
    model = tiny(finish=lambda logits, sides: logits.sigmoid())
    misread, right = fapr.attach(model, output="logits", size=64), fapr.attach(model, size=64)
    record = bases.store_base(misread, tmp_path)
    with pytest.raises(ValueError, match="fingerprint"):
        bases.restore_base(record, tmp_path, right)
    del record["output_was_traced"]
    for given in right, model:
        warn_once.cache_clear()
        with pytest.warns(RuntimeWarning, match="fit it again"):
            assert torch.equal(bases.restore_base(record, tmp_path, given)(images).logits, misread(images).logits)
    assert right(images).probability.min() < misread(images).probability.min()


def test_an_smp_activation_is_not_applied_twice(smp_folder, images):
    folder, model = smp_folder
    edit_config(folder, activation="sigmoid")
    probability = bases.open_base(folder, size=64, preprocess="none")(images).probability
    torch.testing.assert_close(probability, model(images.repeat(1, 3, 1, 1)).sigmoid())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"checkpoint_path": "weights.pth"}, "may not set checkpoint_path"),
        ({"encoder_name": "tu-local-dir:encoder"}, "not built in"),
        ({"encoder_name": "resnet19"}, "resnet19"),
        ({"_model_class": "from_pretrained"}, "not an architecture"),
        ({"activation": "argmax"}, "neither logits nor probabilities"),
        ({"decoder_channels": [8192] * 5}, "more weights than it holds"),
        ({"classes": 2}, "another network's weights"),
    ],
)
def test_a_folder_that_asks_for_more_is_refused(smp_folder, changes, message):
    edit_config(smp_folder[0], **changes)
    with pytest.raises(ValueError, match=message):
        bases.open_base(smp_folder[0])


def test_missing_and_damaged_files_are_named(smp_folder, tmp_path):
    folder, _ = smp_folder
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        bases.open_base(folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"no model\.safetensors"):
        bases.open_base(folder)
    with pytest.raises(FileNotFoundError, match="not a folder"):
        bases.open_base(tmp_path / "nothing")


@pytest.mark.parametrize(
    ("arch", "options"),
    [
        ("ukan", {"widths": (16, 16, 16)}),
        ("unet", {"widths": (4, 4, 8, 8, 8), "preprocess": "zscore"}),
        ("unet", {"encoder": "tu-test_resnet"}),
        ("attention-unet", {"widths": (4, 8, 8, 8)}),
    ],
)
def test_a_trained_network_travels_through_its_folder_and_a_run(tmp_path, images, with_statistics, arch, options):
    network = with_statistics(bases.build_network(arch, **options)).eval()
    bases.save_network(network, tmp_path, size=64)
    base = bases.open_base(tmp_path)
    torch.testing.assert_close(base(images).logits, network(images), atol=1e-4, rtol=1e-4)
    runs.save(fapr.FAPR(base, "compact"), tmp_path / "run")
    assert fapr.load(tmp_path / "run", base=tmp_path).base.fingerprint() == base.fingerprint()
    (tmp_path / "model.safetensors").unlink()
    assert torch.equal(fapr.load(tmp_path / "run").base(images).logits, base(images).logits)


def test_a_run_refuses_another_base_by_fingerprint(tiny, tmp_path):
    model, run = tiny(), tmp_path / "run"
    runs.save(fapr.FAPR(fapr.attach(model, lambda x: 2 * x, size=32), "compact"), run)
    fapr.load(run, base=fapr.attach(model.to(memory_format=torch.channels_last), lambda x: x + x, size=32))
    for other, reason in [
        (fapr.attach(tiny(), lambda x: 2 * x, size=32), "weights differ"),
        (fapr.attach(model, lambda x: 3 * x, size=32), "preprocessing differs"),
        (fapr.attach(model, size=32), "preprocess is none"),
        (fapr.attach(model, lambda x: 2 * x, size=64), "size is"),
        (fapr.attach(tiny(4), lambda x: 2 * x, size=32), "taps"),
        ("predictions", "not saved predictions"),
    ]:
        with pytest.raises(ValueError, match=f"fingerprint.*{reason}"):
            fapr.load(run, base=other)
    with pytest.raises(ValueError, match="name it again"):
        fapr.load(run)


def test_a_bare_model_is_attached_as_the_run_recorded(tiny, tmp_path, images):
    model = tiny()
    base = fapr.attach(model, "symmetric", size=64, taps=["norms.0", "norms.1", "convs.2"])
    restored = bases.restore_base(bases.store_base(base, tmp_path), tmp_path, model)
    torch.testing.assert_close(restored(images), base(images), atol=0, rtol=0)


def test_a_function_in_a_file_gives_the_base(tmp_path):
    (tmp_path / "model.py").write_text(MODEL_FILE)
    (tmp_path / "beside.py").write_text(NEIGHBOUR)
    spec = f"{tmp_path}/model.py:attached"
    record = bases.store_base(bases.open_base(spec), tmp_path)
    assert "model.py" not in json.dumps(record)
    assert bases.restore_base(record, tmp_path, spec).size == (32, 32)
    bare = f"{tmp_path}/model.py:network"
    assert bases.open_base(bare, size=32, preprocess="none").fingerprint() == record["fingerprint"]
    with pytest.raises(ValueError, match=r"bare network.*--preprocess"):
        bases.open_base(bare, size=32)
    with pytest.raises(ValueError, match="set size in its call of attach"):
        bases.open_base(spec, size=64)
    with pytest.raises(ValueError, match="no function 'missing'"):
        bases.open_base(f"{tmp_path}/model.py:missing")


def test_masks_only_trains_its_encoder_and_keeps_it_with_the_run(tmp_path):
    model = fapr.FAPR(bases.open_base("predictions", size=None), "compact")
    images, prediction = torch.rand(2, 2, 1, 37, 50)
    result = model(images, prediction)
    assert torch.equal(result.states[0], prediction)
    result.probability.sum().backward()
    assert all(parameter.grad.any() for parameter in model.base.trainable_parameters())
    runs.save(model, tmp_path / "run")
    torch.testing.assert_close(fapr.load(tmp_path / "run").base(images, prediction), model.base(images, prediction))


def test_a_masks_only_reader_stores_no_encoder_and_its_size_is_checked(tmp_path):
    model, run = fapr.FAPR(bases.open_base("predictions", size=32)), tmp_path / "run"
    runs.save(model, run)
    assert not (run / "base.safetensors").exists()
    assert fapr.load(run).base.fingerprint() == model.base.fingerprint()
    with pytest.raises(ValueError, match=r"fingerprint.*size is \[64, 64\]"):
        fapr.load(run, bases.open_base("predictions", size=64))
    record = json.loads((run / "run.json").read_text())
    record["base"]["settings"]["widths"] = [2**20] * 5
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(ValueError, match=r"damaged.*fingerprint"):
        fapr.load(run)


def test_command_line_options(smp_folder):
    parser = argparse.ArgumentParser()
    add_base_options(parser)
    flags = ["--base", str(smp_folder[0]), "--size", "64x96", "--preprocess", "none", "--taps", "encoder"]
    base = open_base_from(parser.parse_args(flags))
    assert (base.size, len(base.channels)) == ((64, 96), 5)
    assert "preprocessing: none" in base.describe()
    assert open_base_from(parser.parse_args(["--base", "predictions", "--size", "native"])).size is None
    with pytest.raises(ValueError, match="taps cannot apply"):
        open_base_from(parser.parse_args(["--base", "predictions", "--taps", "encoder"]))

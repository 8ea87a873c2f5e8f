"""Passes that go to OpenVINO, against the network's own layers."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
import torch
from torch import nn

import fapr_fast as fapr
from fapr_fast import extras, runs
from fapr_fast.bases import runtimes
from fapr_fast.bases.fusion import fused_pass, hand_over
from fapr_fast.ops.backends import warn_once
from fapr_fast.ops.precision import low_precision

pytestmark = [
    pytest.mark.skipif(not find_spec("openvino"), reason="needs OpenVINO"),
    pytest.mark.filterwarnings("error:fapr_fast"),
]
needs_bf16 = pytest.mark.skipif(not runtimes.offers_bf16(), reason="needs a processor with bf16")


class Mixer(nn.Module):
    """Nearly all of its work is in linear layers, which are stock."""

    def __init__(self, activation=nn.GELU):
        super().__init__()
        self.embed, self.head = nn.Conv2d(3, 64, 2, 2), nn.Conv2d(64, 1, 1)
        self.mix = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 1024), activation(), nn.Linear(1024, 64))

    def forward(self, images):
        x = self.embed(images)
        return self.head(x + self.mix(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2))


class Unknown(nn.Module):
    def forward(self, x):
        return torch.special.bessel_j0(x)


@pytest.fixture(autouse=True)
def unwarned():
    warn_once.cache_clear()


@pytest.fixture
def images():
    return torch.rand(3, 3, 64, 96)


def pair(model, **options):
    return (fapr.attach(model, size=(64, 96), fuse=fuse, **options) for fuse in (True, False))


@pytest.mark.parametrize(
    ("arch", "encoder", "has_bf16", "formats"),
    [
        ("unet", "resnet18", True, []),
        ("unet", "efficientnet-b0", True, ["bf16"]),
        ("unet", "efficientnet-b0", False, []),
        ("unet", "mit_b0", True, ["fp32", "bf16"]),
    ],
)
def test_the_recording_decides_who_runs_a_network(monkeypatch, arch, encoder, has_bf16, formats):
    smp = pytest.importorskip("segmentation_models_pytorch")
    handed = []
    monkeypatch.setattr(hand_over, "processor_has_bf16", lambda: has_bf16)
    monkeypatch.setattr(hand_over, "LEAST_WORK", 0)
    monkeypatch.setattr(hand_over, "openvino_pass", lambda *args: handed.append("bf16" if args[-1] else "fp32"))
    base = fapr.attach(smp.create_model(arch, encoder, None), size=64, fuse=True)
    for low in False, True:
        with low_precision(low):
            base.mask_only(torch.rand(1, 3, 64, 64))
    assert handed == formats


def test_openvino_gives_the_mask_and_taps_on_any_thread_and_in_any_batch(images, monkeypatch):
    monkeypatch.setattr(fused_pass, "gather_steps", None)  # our kernels cannot stand in
    fast, plain = pair(Mixer(), taps=["embed", "mix.0", "mix.3"])
    fast.network.requires_grad_()  # as a tuned copy's weights do
    with torch.inference_mode():
        whole = fast(images)
    torch.testing.assert_close(whole, plain(images))
    with ThreadPoolExecutor(3) as pool:
        alone = [output.logits for output in pool.map(fast, images.split(1))]
    torch.testing.assert_close(torch.cat(alone), whole.logits)


@needs_bf16
def test_a_run_uses_bf16_only_if_its_trial_did(images, tmp_path):
    fast, plain = pair(Mixer())
    model = fapr.baselines.Threshold(fast).eval()
    model.calibration.faithful.fill_(True)
    exact, errors = plain(images).probability, []
    for tried in False, True:
        model.calibration.bf16.fill_(tried)
        runs.save(model, tmp_path / str(tried))
        errors.append((fapr.load(tmp_path / str(tried), fast)(images).steps[0] - exact).abs().max())
    assert errors[0] < 1e-5 < errors[1] < 0.02


@pytest.mark.parametrize("cause", ["openvino is not installed", "cannot take its layers", "gives other results"])
def test_without_openvino_the_pass_stays_in_fp32_and_says_why_once(images, monkeypatch, cause):
    if cause == "openvino is not installed":
        monkeypatch.setitem(sys.modules, "openvino", None)
    if cause == "gives other results":
        monkeypatch.setattr(runtimes, "_compiled", lambda *_: lambda image: [torch.ones(1, 1, 32, 48)])
    fast, plain = pair(Mixer(Unknown if cause == "cannot take its layers" else nn.GELU))
    with pytest.warns(RuntimeWarning, match=cause) as warned:
        exact = fast.mask_only(images)
        with low_precision():
            assert torch.equal(fast.mask_only(images).logits, exact.logits)
    assert len(warned) == 1
    torch.testing.assert_close(exact, plain.mask_only(images))


def test_the_runtimes_load_without_their_telemetry():
    script = """
import os, runpy, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
runpy.run_path(sys.argv[1])["require"]("openvino")
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1" and not any("openvino_telemetry" in name for name in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, extras.__file__], check=True)

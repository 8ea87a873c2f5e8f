import pytest
import torch

import fapr_fast as fapr
from fapr_fast.data import load_image

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("settings", [{}, {"precision": "bf16"}, {"precision": "fp16", "augment": True}], ids=str)
def test_fit_learns_on_the_gpu_and_hands_the_model_back(toy, fitted, tmp_path, capsys, settings):
    model = toy.model()
    report = fapr.fit(model, fitted.cases, tmp_path / "run", epochs=6, **settings)
    assert "Device: cuda" in capsys.readouterr().out and report.dice > report.base_dice
    images = load_image(fitted.cases[0])[None]
    on_gpu = fapr.load(tmp_path / "run", toy.base()).cuda()(images.cuda())
    torch.testing.assert_close(on_gpu.states[3].cpu(), model(images).states[3], atol=0.02, rtol=0)


def test_the_default_preset_fits_on_the_gpu_and_agrees_with_the_cpu(toy, fitted, tmp_path, capsys):
    report = fapr.fit(toy.reader_model(), fitted.cases, tmp_path / "run", epochs=4, pretrained="", epoch_scans=0)
    assert "Device: cuda" in capsys.readouterr().out and report.history[-1]["loss"] < report.history[0]["loss"]
    model, images = fapr.load(tmp_path / "run", toy.base(), route="all"), load_image(fitted.cases[0])[None]
    on_cpu = model(images).states[3]
    torch.testing.assert_close(model.cuda()(images.cuda()).states[3].cpu(), on_cpu, atol=0.05, rtol=0)

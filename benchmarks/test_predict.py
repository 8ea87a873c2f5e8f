"""`predict` on a folder, beside a plain loop that reads, runs and writes one scan after another."""

import itertools

import numpy as np
import pytest
import torch
from PIL import Image

import fapr_fast as fapr
from fapr_fast.data.phantoms import write_phantoms
from fapr_fast.predict import predict

SCANS, NATIVE_SIZE = 12, (471, 562)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("phantoms") / "set", SCANS, NATIVE_SIZE).parent / "images"


def plain_loop(model, folder, out):
    out.mkdir()
    with fapr.reference(), torch.no_grad():
        for path in sorted(folder.iterdir()):
            image = torch.from_numpy(np.asarray(Image.open(path), np.float32) / 255)
            mask = model(image[None, None]).mask[0, 0]
            Image.fromarray(mask.numpy() * np.uint8(255)).save(out / path.name)


@pytest.mark.parametrize("implementation", ["fapr_fast", "plain loop"])
def test_predict(measure, implementation, folder, tmp_path):
    smp = pytest.importorskip("segmentation_models_pytorch")
    group = f"predict | {SCANS} scans of {NATIVE_SIZE[1]}x{NATIVE_SIZE[0]}, ResNet-18 U-Net, compact"
    torch.manual_seed(0)
    model = fapr.FAPR(fapr.attach(smp.Unet("resnet18", encoder_weights=None), size=256), "compact").eval()
    outs = (tmp_path / str(attempt) for attempt in itertools.count())
    write_masks = predict if implementation == "fapr_fast" else plain_loop
    measure(group, implementation, lambda: lambda: write_masks(model, folder, next(outs)))
    assert len(list((tmp_path / "0").glob("*.png"))) == SCANS

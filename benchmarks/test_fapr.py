"""U-KAN with FAPR, from image to mask, beside the plain equivalent under each compiler."""

import pytest
import torch
from torch import nn

import fapr_fast as fapr
from benchmarks.peers import PEERS
from benchmarks.test_repair import assert_close, floor_of, without_gradients
from benchmarks.workloads import PlainRepair, open_repair
from fapr_fast.bases import UKAN
from fapr_fast.data.phantoms import phantom

WORKLOADS = [("paper", 1), ("compact", 1)]


class PlainFAPR(nn.Module):
    """No input checks, and no branch on the router's answer: it is computed, and the miss stage skipped."""

    def __init__(self, model):
        super().__init__()
        self.network, self.router, self.repair = model.base.network, model.miss_router, PlainRepair(model.repair)

    def forward(self, images):
        logits, pyramid = self.network.logits_and_pyramid(images.expand(-1, 3, -1, -1))
        before = logits.sigmoid()
        probability = self.repair(before, *pyramid)[0]
        return probability >= 0.5, probability, self.router(images, before)


def settled_ukan(images):
    """Untrained, but with BatchNorm statistics that keep its activations at a trained network's scale."""
    network = UKAN()
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        network(images[:1].expand(-1, 3, -1, -1))
    return network.eval()


@pytest.mark.parametrize("implementation", ["fapr_fast", *PEERS])
@pytest.mark.parametrize(("preset", "batch"), WORKLOADS)
def test_image_to_mask(measure, preset, batch, implementation):
    torch.manual_seed(0)
    images = torch.stack([phantom(seed, 256)[0] for seed in range(batch)])
    model = fapr.FAPR(fapr.attach(settled_ukan(images)), preset)
    model.repair = open_repair(model.base.channels, preset)
    ours, plain = without_gradients(model.eval(), images), PlainFAPR(model).eval()

    def build():
        return PEERS[implementation](plain, [images]) if implementation in PEERS else ours

    group = f"U-KAN with FAPR, image to mask | {preset}, {batch}x256x256"
    result = measure(group, implementation, build, floor_seconds=floor_of(plain, [images]))
    # Ours answers to the plain module, and each peer to ours.
    expected = ours() if implementation in PEERS else PEERS["eager"](plain, [images])()
    assert_close(result[1], expected[1], 1e-4)

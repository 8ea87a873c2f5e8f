"""A ResNet-18 U-Net as a base: its mask and pyramid, beside the bare network under each compiler."""

import pytest
import segmentation_models_pytorch as smp
import torch

import fapr_fast as fapr
from benchmarks.peers import PEERS


@pytest.mark.parametrize("implementation", ["fapr_fast", "fapr_fast not fused", *PEERS])
def test_unet(measure, implementation):
    torch.manual_seed(0)
    network, images = smp.Unet("resnet18", encoder_weights=None).eval(), torch.rand(1, 3, 256, 256)

    def build():
        if implementation in PEERS:
            return PEERS[implementation](network, [images])
        base = fapr.attach(network, fuse=implementation == "fapr_fast")
        return lambda: base(images).logits

    result = measure("ResNet-18 U-Net as a base | 1x256x256", implementation, build)
    logits, expected = torch.as_tensor(result[0]).flatten(), PEERS["eager"](network, [images])()
    assert (logits - expected.flatten()).norm() < 1e-4 * expected.norm()

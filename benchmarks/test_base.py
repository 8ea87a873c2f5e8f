"""Networks as bases: the mask of each, beside the bare network under each compiler."""

import pytest
import segmentation_models_pytorch as smp
import torch

import fapr_fast as fapr
from benchmarks.peers import PEERS
from fapr_fast.ops.precision import low_precision

OTHERS = {
    "SegFormer-B0": ("segformer", "mit_b0"),
    "ResNet-50 U-Net": ("unet", "resnet50"),
    "EfficientNet-B0 U-Net": ("unet", "efficientnet-b0"),
}


def error(result, network, images):
    logits, expected = torch.as_tensor(result[0]).flatten(), PEERS["eager"](network, [images])().flatten()
    return (logits - expected).norm() / expected.norm()


@pytest.mark.parametrize("implementation", ["fapr_fast", "fapr_fast not fused", *PEERS])
def test_unet(measure, implementation):
    torch.manual_seed(0)
    network, images = smp.Unet("resnet18", encoder_weights=None).eval(), torch.rand(1, 3, 256, 256)

    def build():
        if implementation in PEERS:
            return PEERS[implementation](network, [images])
        base = fapr.attach(network, fuse=implementation == "fapr_fast")
        return lambda: base(images).logits

    assert error(measure("ResNet-18 U-Net as a base | 1x256x256", implementation, build), network, images) < 1e-4


@pytest.mark.parametrize("implementation", ["fapr_fast", "ONNX Runtime", "OpenVINO"])
@pytest.mark.parametrize("low", [False, True], ids=["fp32", "low"])
@pytest.mark.parametrize("name", OTHERS)
def test_other_base(measure, name, low, implementation):
    """In low precision OpenVINO runs bf16. ONNX Runtime has none on this kind of processor, and stays in FP32."""
    torch.manual_seed(0)
    network, images = smp.create_model(*OTHERS[name], None).eval(), torch.rand(1, 3, 256, 256).bfloat16().float()

    def build():
        if implementation in PEERS:
            return PEERS[implementation](
                network, [images.bfloat16() if low and implementation == "OpenVINO" else images]
            )

        @low_precision(low)
        def run():
            return base.mask_only(images).logits

        return run

    base = fapr.attach(network, fuse=True)
    result = measure(f"Other bases | {name}, {'low precision' if low else 'FP32'}", implementation, build)
    assert error(result, network, images) < (0.2 if low else 1e-4)  # random weights amplify rounding

"""Networks as bases: the mask of each, beside the bare network under each compiler."""

import statistics
import time
import timeit
from functools import partial

import pytest
import segmentation_models_pytorch as smp
import torch

import fapr_fast as fapr
from benchmarks.peers import PEERS, onnx_model, onnx_session, openvino_request
from fapr_fast.bases.runtimes import offers_bf16
from fapr_fast.ops.precision import low_precision

OTHERS = {
    "SegFormer-B0": ("segformer", "mit_b0"),
    "ResNet-50 U-Net": ("unet", "resnet50"),
    "EfficientNet-B0 U-Net": ("unet", "efficientnet-b0"),
    "ResNet-34 DeepLabV3+": ("deeplabv3plus", "resnet34"),
    "MobileNetV2 FPN": ("fpn", "mobilenet_v2"),
}
CALLS, ROUNDS = 3, 7


def error(result, network, images):
    logits, expected = torch.as_tensor(result[0]).flatten(), PEERS["eager"](network, [images])().flatten()
    return (logits - expected).norm() / expected.norm()


def with_real_statistics(network, images):
    """Or else the maps of random weights would shrink from layer to layer."""
    with torch.no_grad():
        torch.optim.swa_utils.update_bn([torch.cat([images, torch.rand_like(images)])], network)
    return network.eval()


def implementations(network, images, file):
    import openvino as ov

    base, session, arrays = fapr.attach(network, fuse=True), onnx_session(file), [images.numpy()]
    requests = (openvino_request(ov.Core().read_model(file), precision) for precision in (None, "f32"))
    default, exact = (partial(request.infer, arrays, True, True) for request in requests)

    def ours(low):
        with low_precision(low, bf16=offers_bf16()):  # as in a run that was fitted on this machine
            return base.mask_only(images).logits

    return {
        "fapr_fast": partial(ours, True),
        "OpenVINO": default,
        "fapr_fast FP32": partial(ours, False),
        "OpenVINO FP32": exact,
        "ONNX Runtime FP32": partial(session.run, None, {session.get_inputs()[0].name: arrays[0]}),
    }


@pytest.mark.parametrize("name", OTHERS)
def test_other_base(benchmark, cache, name):
    """The implementations take turns. `milliseconds` has the median of each, and the benchmark's own time is a sum."""
    torch.manual_seed(0)
    images = torch.rand(1, 3, 256, 256)
    network = with_real_statistics(smp.create_model(*OTHERS[name], None), images)
    if not (file := cache.mkdir("other-bases") / f"{name}.onnx").exists():
        file.write_bytes(onnx_model(network, [images]))
    functions = implementations(network, images, str(file))
    errors = {peer: error(function(), network, images).item() for peer, function in functions.items()}
    assert all(value < (1e-3 if peer.endswith("FP32") else 0.5) for peer, value in errors.items()), errors
    times = {peer: [] for peer in functions}

    def one_turn_each():
        for peer, function in functions.items():
            time.sleep(0.05)  # the last implementation's threads stop spinning
            function()
            times[peer].append(round(1e3 * timeit.timeit(function, number=CALLS) / CALLS, 2))

    benchmark.group = f"Other bases | {name}"
    benchmark.pedantic(one_turn_each, rounds=ROUNDS)
    medians = {peer: statistics.median(rounds) for peer, rounds in times.items()}
    benchmark.extra_info.update(milliseconds=medians, rounds=times, error=errors)

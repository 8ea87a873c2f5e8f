"""Checkpoints, ONNX files and Hugging Face folders, against the models that wrote them."""

import argparse
import collections
import functools
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import fapr_fast as fapr
from fapr_fast import runs
from fapr_fast.bases import UKAN, open_base, runtimes
from fapr_fast.bases.networks import onnx_file, tensor_file
from fapr_fast.cli import main
from fapr_fast.export import export
from fapr_fast.ops.precision import low_precision

smp = pytest.importorskip("segmentation_models_pytorch")
ENCODER = "tu-test_resnet"
UNET = {"arch": "unet", "encoder": ENCODER, "preprocess": "none", "size": 64}


@pytest.fixture
def images():
    return torch.rand(3, 3, 64, 64)


@pytest.fixture
def unet(with_statistics):
    return with_statistics(smp.Unet(ENCODER, 5, None, decoder_channels=(8,) * 5)).eval()


def saved(folder, content, name="best.pth", **options):
    torch.save(content, folder / name, **options)
    return folder / name


def under(prefix, network):
    return {prefix + name: weight for name, weight in network.state_dict().items()}


def assert_gives(base, images, logits):
    torch.testing.assert_close(base(images).probability, logits.sigmoid(), atol=1e-5, rtol=0)


def assert_stands_alone(base, source, images):
    runs.save(fapr.baselines.Threshold(base), run := source.parent / "run")
    assert fapr.load(run, source).base.fingerprint() == base.fingerprint()
    shutil.rmtree(source) if source.is_dir() else source.unlink()
    assert torch.equal(fapr.load(run).base(images).logits, base(images).logits)


class AttributeDict(dict):
    pass


class lower_case:
    pass


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def lightning(network):
    settings = AttributeDict(args=argparse.Namespace(data=Path("scans")), loss=torch.nn.BCELoss(), act=F.gelu)
    settings |= {"optimizer": functools.partial(torch.optim.Adam, lr=0.1), "other": lower_case()}
    return {
        "state_dict": under("model._orig_mod.", network) | {"mean": torch.zeros(3), "model.total_ops": torch.ones(1)},
        "recent": collections.deque([0.7, 0.8]),
        "hyper_parameters": settings,
        "callbacks": {"best": np.float64(0.8), "history": collections.defaultdict(list, dice=[np.ones(2)])},
        "optimizer_states": [torch.optim.Adam(network.parameters()).state_dict()],
    }


@pytest.mark.parametrize("kind", ["plain", "data parallel", "lightning", "old format", "safetensors", "half"])
def test_a_checkpoint_gives_its_network_however_it_was_saved(tmp_path, unet, images, kind):
    content = {"epoch": 3, "net": under("module.", unet)} if kind == "data parallel" else unet.state_dict()
    if kind == "half":
        path = saved(tmp_path, (unet.half().state_dict(), 0.8))
        unet.float()
    elif kind == "lightning":
        path = saved(tmp_path, lightning(unet), "epoch=3.ckpt")
    elif kind == "safetensors":
        save_file(content, path := tmp_path / "best.safetensors")
    else:
        path = saved(tmp_path, content, _use_new_zipfile_serialization=kind != "old format")
    assert_gives(open_base(path, **UNET), images, unet(images))


@pytest.mark.parametrize(
    ("arch", "options"),
    [
        ("Unet++", {"decoder_channels": (32, 16, 16), "encoder_depth": 3, "decoder_attention_type": "scse"}),
        ("fpn", {"in_channels": 1, "classes": 2, "aux_params": {"classes": 3}}),
    ],
)
def test_the_shapes_give_the_settings_and_the_run_stands_alone(tmp_path, images, arch, options):
    network = smp.create_model(arch.replace("++", "plusplus"), ENCODER, None, **options).eval()
    base = open_base(path := saved(tmp_path, network.state_dict()), **UNET | {"arch": arch})
    if arch == "fpn":
        scores = network(images := images[:, :1])[0]
    assert_gives(base, images, scores[:, 1:] - scores[:, :1] if arch == "fpn" else network(images))
    assert len(base.channels) >= 3
    assert_stands_alone(base, path, images)


def test_a_ukan_checkpoint(tmp_path, images):
    network, images = UKAN((8, 16, 24), in_channels=1).eval(), images[:, :1]
    base = open_base(path := saved(tmp_path, under("module.", network)), arch="U-KAN", preprocess="none", size=64)
    assert_gives(base, images, network(images))
    assert_stands_alone(base, path, images)


def test_one_of_several_networks_has_to_be_chosen(tmp_path, unet, images):
    other = smp.Unet(ENCODER, 5, None, decoder_channels=(4,) * 5)
    path = saved(tmp_path, {"model": other.eval().state_dict(), "ema": {"model": unet.state_dict()}})
    with pytest.raises(ValueError, match=r"under ema\.model, model: choose one"):
        open_base(path, **UNET)
    assert_gives(open_base(f"{path}:ema", **UNET), images, unet(images))
    assert_gives(open_base(f"{path}:model", **UNET), images, other(images))


def test_layers_beside_the_network_are_not_dropped_unasked(tmp_path, unet, images):
    path = saved(tmp_path, under("net.", unet) | under("stem.", torch.nn.Conv2d(3, 3, 1)))
    with pytest.raises(ValueError, match=r"also holds stem\.weight.*best\.pth:net$"):
        open_base(path, **UNET)
    assert_gives(open_base(f"{path}:net", **UNET), images, unet(images))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"arch": None}, "--arch unet --encoder"),
        ({"encoder": None}, "--arch unet --encoder"),
        ({"arch": "linknet"}, "does not hold the weights of linknet on tu-test_resnet: it lacks decoder"),
        ({"encoder": "resnet18"}, "is one of timm's, whose names begin with tu-"),
        ({"encoder": "ResNet-18"}, "did you mean resnet18"),
        ({"arch": "vnet"}, "not an architecture"),
        ({"arch": "ukan", "encoder": None}, "another kind of network"),
        ({"preprocess": None}, "does not record its preprocessing.*--preprocess"),
    ],
)
def test_what_a_checkpoint_cannot_say_is_asked_for(tmp_path, unet, changes, message):
    with pytest.raises(ValueError, match=message):
        open_base(saved(tmp_path, unet.state_dict()), **{k: v for k, v in (UNET | changes).items() if v})


def test_no_code_in_a_checkpoint_runs(tmp_path, unet):
    content = {"state_dict": unet.state_dict(), "note": Touches(tmp_path / "ran")}
    for options in {}, {"_use_new_zipfile_serialization": False}:
        with pytest.raises(ValueError, match=r"io\.open") as refusal:
            open_base(saved(tmp_path, content, **options), **UNET)
        assert "weights_only" not in str(refusal.value)
    assert not (tmp_path / "ran").exists()
    for content in unet, {"model": unet, "best": torch.ones(1)}:
        with pytest.raises(ValueError, match=r"whole model.*state_dict"):
            open_base(saved(tmp_path, content), **UNET)


def test_damaged_and_oversized_checkpoints_are_refused(tmp_path, unet, monkeypatch):
    whole = (path := saved(tmp_path, unet.state_dict())).read_bytes()
    middle = len(whole) // 2
    for broken in b"", b"<html>", whole[:middle], whole[:middle] + b"\xff" * 2000 + whole[middle + 2000 :]:
        path.write_bytes(broken)
        with pytest.raises(ValueError, match=r"best\.pth is damaged"):
            open_base(path, **UNET)
    unet.segmentation_head[0].bias.data.fill_(torch.nan)
    with pytest.raises(ValueError, match="not finite"):
        open_base(saved(tmp_path, unet.state_dict()), **UNET)
    monkeypatch.setattr(tensor_file, "MAX_BYTES", 10_000)
    with zipfile.ZipFile(packed := tmp_path / "packed.pth", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("packed/data.pkl", bytes(20_000))
    for file in path, packed:
        with pytest.raises(ValueError, match="the limit is"):
            open_base(file, **UNET)


def onnx_convolution(path, shape, last=(), outside=False):
    """A file with a 3x3 convolution of 3 channels, and that convolution in PyTorch."""
    onnx, conv = pytest.importorskip("onnx"), torch.nn.Conv2d(3, 1, 3, padding=1, bias=False).requires_grad_(False)
    steps = [("Conv", ["weight"], {"pads": [1] * 4}), *((name, [], {}) for name in last)]
    if shape[-1] == 3:
        steps = [("Transpose", [], {"perm": [0, 3, 1, 2]}), *steps, ("Transpose", [], {"perm": [0, 2, 3, 1]})]
    helper = onnx.helper
    nodes = [helper.make_node(op, [f"x{n}", *more], [f"x{n + 1}"], **keys) for n, (op, more, keys) in enumerate(steps)]
    ends = ([helper.make_tensor_value_info(f"x{n}", 1, sides)] for n, sides in ((0, shape), (len(steps), None)))
    graph = helper.make_graph(nodes, "base", *ends, [onnx.numpy_helper.from_array(conv.weight.numpy(), "weight")])
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, path, save_as_external_data=outside, location="weights.data", size_threshold=0)
    return conv


@pytest.mark.parametrize(
    ("shape", "options", "size"),
    [
        ([1, 3, 48, 64], {}, (48, 64)),
        ([4, 3, 48, 64], {"last": ["Sigmoid", "Clip"], "outside": True}, (48, 64)),
        (["batch", 48, 64, 3], {"last": ["Sigmoid"]}, (48, 64)),
        (["batch", 3, "height", "width"], {}, (256, 256)),
    ],
)
def test_an_onnx_file_gives_its_size_layout_and_output(tmp_path, shape, options, size):
    conv, images = onnx_convolution(path := tmp_path / "model.onnx", shape, **options), torch.rand(3, 3, *size)
    base = open_base(path, preprocess="symmetric")
    assert base.size == size
    assert_gives(base, images, conv(2 * images - 1))
    with low_precision():
        error = (base(images).probability - conv(2 * images - 1).sigmoid()).abs().max()
    assert error < 0.02 and (error > 1e-5) == runtimes.offers_bf16()
    assert_stands_alone(base, path, images)


class Finished(torch.nn.Conv2d):
    def __init__(self, finish):
        super().__init__(3, 2, 1)
        self.finish = finish

    def forward(self, images):
        return self.finish(super().forward(images))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("finish", "refusal"),
    [
        (lambda scores: (scores.argmax(1), scores.softmax(1)), None),
        (lambda scores: scores.log_softmax(1).permute(0, 2, 3, 1), None),
        (lambda scores: (scores.softmax(1)[:, 1] + 3 * scores.softmax(1)[:, 1]) / 4, None),
        (lambda scores: 255 * scores.softmax(1), "it is no probability"),
        (lambda scores: 1 - scores.softmax(1)[:, 0], "may be logits or a probability"),
        (lambda scores: scores.argmax(1), "classes, not scores"),
    ],
)
def test_the_end_of_an_onnx_file_is_read_or_asked_for(tmp_path, images, finish, refusal):
    pytest.importorskip("onnx")
    torch.onnx.export(model := Finished(finish), (images[:2],), path := tmp_path / "model.onnx", dynamo=False)
    if refusal:
        with pytest.raises(ValueError, match=refusal):
            open_base(path, preprocess="none")
    else:
        scores = F.conv2d(images, model.weight, model.bias)
        assert_gives(open_base(path, preprocess="none"), images, scores[:, 1:] - scores[:, :1])


def test_an_export_holds_its_onnx_base(tmp_path, images):
    conv = onnx_convolution(tmp_path / "model.onnx", [1, 64, 64, 3], ["Sigmoid"])
    export(fapr.baselines.Threshold(open_base(tmp_path / "model.onnx", preprocess="none")), tmp_path / "run.onnx")
    (answer,) = runtimes.onnx_session((tmp_path / "run.onnx").read_bytes()).run(
        ["probability"], {"images": images.numpy()}
    )
    torch.testing.assert_close(torch.from_numpy(answer), conv(images).sigmoid())


def test_what_an_onnx_base_cannot_do_is_refused(tmp_path, monkeypatch):
    onnx_convolution(path := tmp_path / "model.onnx", [1, 3, 64, 64], outside=True)
    base = open_base(path, preprocess="imagenet")
    with pytest.raises(ValueError, match="reads the base's features"):
        fapr.FAPR(base, preset="compact")
    runs.save(fapr.baselines.Threshold(base), tmp_path / "run")
    with pytest.raises(ValueError, match="not fitted on a checkpoint"):
        fapr.load(tmp_path / "run", saved(tmp_path, {}))
    with pytest.raises(ValueError, match="--arch and --encoder cannot apply"):
        open_base(path, **UNET)
    for options, message in ({"size": 96}, "64x64 alone"), ({"size": None}, "64x64 alone"), ({"taps": ["a"]}, "--taps"):
        with pytest.raises(ValueError, match=message):
            open_base(path, preprocess="none", **options)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="the limit is"):
        patch.setattr(onnx_file, "MAX_BYTES", path.stat().st_size)
        open_base(path, preprocess="none")
    (tmp_path / "weights.data").unlink()
    for broken in path.read_bytes(), path.read_bytes()[:50], b"":
        path.write_bytes(broken)
        with pytest.raises(ValueError, match=r"model\.onnx is damaged"):
            open_base(path, preprocess="none")


@pytest.fixture
def segformer(tmp_path, with_statistics):
    transformers = pytest.importorskip("transformers")
    sizes = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 8}
    config = transformers.SegformerConfig(**sizes, id2label={0: "lesion", 1: "background"}, initializer_range=0.3)
    model = with_statistics(transformers.SegformerForSemanticSegmentation(config)).eval()
    model.save_pretrained(tmp_path / "segformer")
    processor = {
        "do_normalize": True,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "size": {"height": 64, "width": 96},
    }
    (tmp_path / "segformer/preprocessor_config.json").write_text(json.dumps(processor))
    return tmp_path / "segformer", model


def test_a_hugging_face_folder_gives_its_preprocessing_size_and_label(segformer):
    (folder, model), images = segformer, torch.rand(2, 3, 64, 96)
    base, scores = open_base(folder), F.interpolate(model(2 * images - 1).logits, (64, 96), mode="bilinear")
    assert base.size == (64, 96) and len(base.channels) >= 3
    assert_gives(base, images, scores[:, :1] - scores[:, 1:])
    (folder / "preprocessor_config.json").unlink()
    with pytest.raises(ValueError, match="--preprocess"):
        open_base(folder)
    assert_stands_alone(base, folder, images)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"auto_map": {"AutoModel": "own.Model"}}, "may not set auto_map"),
        ({"backbone_config": {"model_type": "timm_backbone"}}, "may not set timm_backbone"),
        ({"model_type": "mask2former"}, "no semantic segmentation model"),
        ({"decoder_hidden_size": 16}, "does not fit"),
        ({"depths": [2] * 4}, "does not fit"),
    ],
)
def test_a_hugging_face_folder_that_is_not_whole_in_itself_is_refused(segformer, changes, message):
    config = segformer[0] / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(ValueError, match=message):
        open_base(segformer[0])


def test_the_command_line_names_a_checkpoint(tmp_path, unet, capsys):
    options = ["--base", str(saved(tmp_path, unet.state_dict())), "--arch", "fpn", "--encoder", ENCODER]
    assert main(["fit", "cases.csv", *options, "--preprocess", "none", "--out", str(tmp_path / "run")])
    assert f"does not hold the weights of fpn on {ENCODER}" in capsys.readouterr().err

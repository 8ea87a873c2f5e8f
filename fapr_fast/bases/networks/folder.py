"""The networks that a folder can describe: ours from `train-base`, and those that `save_pretrained` writes."""

import difflib
import inspect
import json
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from fapr_fast.bases.base import SizeOption, working_size
from fapr_fast.bases.networks.hugging_face import MODEL_TYPE, PROCESSOR, hugging_face_network, implied_options
from fapr_fast.bases.networks.onnx_file import ONNX, OnnxNetwork
from fapr_fast.bases.networks.tensor_file import read_tensors
from fapr_fast.bases.networks.ukan import UKAN
from fapr_fast.bases.preprocessing import STATISTICS, resolve_preprocess, with_channels
from fapr_fast.data.case import SPLIT_SPELLINGS, Split
from fapr_fast.extras import require
from fapr_fast.files import staged_file
from fapr_fast.ops.checks import check_count

ARCHITECTURES = ("ukan", "unet", "attention-unet")
CONFIG, WEIGHTS = "config.json", "model.safetensors"
PICKLED_WEIGHTS = "pytorch_model.bin"  # from earlier versions of transformers
TRAINING_RECORD = "training.json"
FORMAT = 1
DISCARDED_WEIGHTS = 2**27  # timm builds a whole classifier, and then drops the layers that an encoder does not need
SMP_CLASS = "_model_class"
# Other keywords would reach timm, where some name a pickle to load or a file to download.
SMP_ENCODER_OPTIONS = {"img_size", "dynamic_img_size", "drop_path_rate", "drop_rate", "decoder_use_batchnorm"}
SMP_ACTIVATIONS = (None, "identity", "logsoftmax", "sigmoid", "softmax", "softmax2d")


class Network(nn.Module):
    """A base in training: images in [0, 1], with 1 or 3 channels, to (N, 1, H, W) logits."""

    def __init__(self, model: nn.Module, config: dict[str, Any]) -> None:
        super().__init__()
        self.model = model
        self.config = config
        self.preprocess = resolve_preprocess(config["preprocess"])

    def forward(self, images: Tensor) -> Tensor:
        return self.model(self.preprocess(with_channels(images, 3)))


def build_network(
    arch: str,
    widths: Sequence[int] | None = None,
    encoder: str | None = None,
    pretrained: bool = False,
    preprocess: str = "imagenet",
) -> Network:
    """A new network to train.

    `unet` is segmentation_models_pytorch's on `encoder` (ResNet-18 by default), which `pretrained` downloads.
    With five `widths` it is MONAI's plain U-Net instead. `attention-unet` is MONAI's.
    """
    if arch not in ARCHITECTURES:
        raise ValueError(f"unknown architecture {arch!r}: choose from {', '.join(ARCHITECTURES)}")
    for width in widths or ():
        check_count("a width", width, 1)
    if arch == "unet" and widths is None:
        encoder = encoder or "resnet18"
    elif encoder is not None or pretrained:
        raise ValueError("only the architecture unet, without widths, takes an encoder or pretrained weights")
    config = {"format": FORMAT, "arch": arch, "widths": widths, "encoder": encoder, "preprocess": preprocess}
    if encoder is not None:
        weights = (True if encoder.startswith("tu-") else "imagenet") if pretrained else None
        model = _smp_model({SMP_CLASS: "Unet", "encoder_name": encoder}, weights)
    elif arch == "ukan":
        model = UKAN() if widths is None else UKAN(widths)
    elif arch == "unet":
        model = _plain_unet(widths or ())
    else:
        channels = widths or (32, 64, 128, 256, 512)
        model = require("monai.networks.nets").AttentionUnet(2, 3, 1, channels, (2,) * (len(channels) - 1))
    return Network(model, config)


def _plain_unet(widths: Sequence[int]) -> nn.Module:
    if len(widths) != 5:
        raise ValueError(f"a plain U-Net takes five widths, got {tuple(widths)}")
    return require("monai.networks.nets").BasicUNet(2, 3, 1, (*widths, widths[0]), act="relu", norm="batch")


def _smp_model(config: Mapping[str, Any], encoder_weights: str | bool | None = None) -> nn.Module:
    classes = require("segmentation_models_pytorch").MODEL_ARCHITECTURES_MAPPING
    if (model_class := classes.get(str(config[SMP_CLASS]).lower())) is None:
        raise ValueError(f"{config[SMP_CLASS]!r} is not an architecture of segmentation_models_pytorch")
    options = {key: value for key, value in config.items() if not key.startswith("_")}
    known = inspect.signature(model_class.__init__).parameters.keys() - {"kwargs"}
    if unknown := sorted(options.keys() - known - SMP_ENCODER_OPTIONS):
        raise ValueError(f"a base's folder may not set {', '.join(unknown)}: load it in a file.py:function instead")
    # timm reads a name such as hf-hub:owner/model as an address.
    if not re.fullmatch(r"[\w.-]+", encoder := str(options.get("encoder_name", "default"))):
        raise ValueError(f"the encoder {encoder!r} is not built in: load the model in a file.py:function instead")
    try:
        return model_class(**options | {"encoder_weights": encoder_weights})
    except (KeyError, RuntimeError) as error:
        raise ValueError(f"cannot build {config[SMP_CLASS]} on the encoder {encoder!r}{_nearest(encoder)}") from error


def _nearest(encoder: str) -> str:
    names = require("segmentation_models_pytorch").encoders.get_encoder_names()
    close = [] if encoder in names else difflib.get_close_matches(encoder.lower(), names, 1, 0.8)
    return f": did you mean {close[0]}?" if close else ""


def save_network(network: Network, folder: str | Path, size: SizeOption = 256) -> None:
    """Write what `open_base` reads into an existing folder. `size` is the one that the network was trained at."""
    config = network.config | {"size": working_size(size)}
    (Path(folder) / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    save_weights(network.model, Path(folder) / WEIGHTS)


def open_folder(folder: Path) -> tuple[nn.Module, dict[str, Any], dict[str, Any]]:
    """The network, its config, and what the folder says or implies about attaching it."""
    config = _read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    pickled = MODEL_TYPE in config and (folder / PICKLED_WEIGHTS).is_file() and not (folder / WEIGHTS).is_file()
    weights = folder / (PICKLED_WEIGHTS if pickled else WEIGHTS)
    for name in (CONFIG, weights.name):
        if not (folder / name).is_file():
            raise FileNotFoundError(
                f"{folder} has no {name}: a base's folder comes from `fapr train-base` or from `save_pretrained`"
            )
    if not (SMP_CLASS in config or MODEL_TYPE in config or config.get("format") == FORMAT):
        raise ValueError(
            f"{folder / CONFIG} is neither segmentation_models_pytorch's, transformers' nor this version's `train-base`"
        )
    network = load_network(config, weights)
    if MODEL_TYPE not in config:
        return network, config, _attach_options(config, network)
    processor = _read_json(folder / PROCESSOR) if (folder / PROCESSOR).is_file() else {}
    try:
        return network, config, implied_options(config, processor)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{folder / PROCESSOR} is damaged: {error!r}") from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def read_splits(folder: Path) -> dict[str, Split]:
    """The split that `train-base` gave each case. Other folders name none."""
    if not (path := folder / TRAINING_RECORD).is_file():
        return {}
    try:
        return {name: SPLIT_SPELLINGS[split] for name, split in json.loads(path.read_bytes())["cases"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None


def _attach_options(config: Mapping[str, Any], network: nn.Module) -> dict[str, Any]:
    if SMP_CLASS not in config:
        return {key: config[key] for key in ("preprocess", "size") if key in config}
    if (activation := config.get("activation")) not in SMP_ACTIVATIONS:
        raise ValueError(f"the model's activation {activation!r} gives neither logits nor probabilities")
    name = _encoder_preprocess(config, network)
    return {"preprocess": name} if name else {}


def _encoder_preprocess(config: Mapping[str, Any], network: nn.Module) -> str | None:
    """What the encoder was pretrained with. smp's own function would download the answer."""
    if timm_settings := getattr(getattr(network.encoder, "model", None), "pretrained_cfg", None):
        return STATISTICS.get((tuple(timm_settings["mean"]), tuple(timm_settings["std"])))
    encoder = str(config.get("encoder_name"))
    if (
        encoder.startswith(("inception", "xception", "timm-tf_efficientnet_lite"))
        or config.get("encoder_weights") == "advprop"
    ):
        return "symmetric"
    return "imagenet"  # or, for DPN, within 3% of it


def load_network(config: Mapping[str, Any], weights: Path) -> nn.Module:
    """The bare, frozen network. Nothing is downloaded, and nothing but tensors is unpickled."""
    with no_larger_than(weights):
        if config.get("arch") == ONNX:
            model: nn.Module = OnnxNetwork.from_state_dict(read_tensors(weights))
        elif MODEL_TYPE in config:
            model = hugging_face_network(config, read_tensors(weights))
        else:
            load_weights(model := empty_network(config), weights)
    return model.eval().requires_grad_(False)


def empty_network(config: Mapping[str, Any]) -> nn.Module:
    # The random initial weights are overwritten, so they should not move a seeded run's generator.
    with torch.random.fork_rng(devices=[]):
        if SMP_CLASS in config:
            return _smp_model(config)
        if "classes" in config:  # from a checkpoint
            return UKAN(config["widths"], config["in_channels"], config["classes"])
        return build_network(str(config.get("arch")), config.get("widths"), config.get("encoder")).model


@contextmanager
def no_larger_than(weights: Path) -> Iterator[None]:
    """Stop building a network that this file cannot hold, before its memory is touched."""
    room, thread = weights.stat().st_size + DISCARDED_WEIGHTS, threading.get_ident()

    def count(module: nn.Module, name: str, weight: Tensor | None) -> None:
        nonlocal room
        if weight is not None and threading.get_ident() == thread and (room := room - weight.numel()) < 0:
            raise ValueError(f"the settings beside {weights} are damaged: they ask for more weights than it holds")

    with nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def save_weights(module: nn.Module, path: Path) -> None:
    with staged_file(path) as scratch:
        write_tensors(module.state_dict(), scratch)


def write_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    # Copies, because safetensors refuses tensors that are strided or share memory.
    copies = {name: value.to("cpu", copy=True).contiguous() for name, value in tensors.items()}
    try:
        save_file(copies, path, metadata)
    except SafetensorError as error:  # how it reports a full disk
        raise OSError(f"could not write weights: {error}") from None


def load_weights(module: nn.Module, path: Path) -> None:
    try:
        module.load_state_dict(load_file(path))
    except (SafetensorError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise ValueError(f"{path} is damaged, or holds another network's weights: {cause}") from None

"""A state dict or a training checkpoint as a network. The user names the architecture, and the shapes give the rest."""

import re
from collections.abc import Sequence
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fapr_fast.bases.networks.folder import FORMAT, SMP_CLASS, empty_network, no_larger_than
from fapr_fast.bases.networks.tensor_file import ADVICE, read_tensors
from fapr_fast.bases.networks.ukan import UKAN

SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".tar", ".safetensors")
SMP_HEAD, UKAN_HEAD = "segmentation_head.", "final.weight"
LIGHTNING = "state_dict."
TIMM_ENCODER = "encoder.model."
# An auxiliary classifier has no part in the mask, and thop leaves its counts in a model that it has profiled.
UNUSED = re.compile(r"^classification_head\.|\btotal_(ops|params)$")
Weights = dict[str, Tensor]


def open_checkpoint(path: Path, key: str, arch: str | None, encoder: str | None) -> tuple[nn.Module, dict[str, Any]]:
    """The network under `key`, if the file holds several, and the config that builds it again."""
    arch = arch and arch.lower().replace("++", "plusplus").replace("+", "plus").replace("-", "").replace("_", "")
    if arch is None or (arch == "ukan") != (encoder is None):
        raise ValueError(
            f'{path} holds weights alone, so name their network: arch="unet", encoder="resnet34" (--arch unet '
            "--encoder resnet34) or any other pair of segmentation_models_pytorch, or --arch ukan with no encoder"
        )
    weights = _one_network(path, key, UKAN_HEAD if arch == "ukan" else SMP_HEAD)
    network = None
    try:
        with no_larger_than(path):
            network, config = _ukan(weights) if encoder is None else _smp(weights, arch, encoder)
        network.load_state_dict(weights)
    except (RuntimeError, IndexError, KeyError) as error:
        cause = _mismatch(weights, network.state_dict()) if network else " ".join(str(error).split())[:300]
        named = arch if encoder is None else f"{arch} on {encoder}"
        raise ValueError(
            f"{path} does not hold the weights of {named}: {cause}. Check --arch and --encoder; "
            "a network with other settings needs its save_pretrained folder, or a file.py:function"
        ) from None
    if not all(weight.isfinite().all() for weight in network.state_dict().values()):
        raise ValueError(f"{path} holds weights that are not finite, as after a training that diverged")
    return network.eval().requires_grad_(False), config


def _mismatch(held: Weights, needed: Weights) -> str:
    is_timm, needs_timm = (any(name.startswith(TIMM_ENCODER) for name in names) for names in (held, needed))
    if is_timm != needs_timm:
        return f"its encoder is {'' if is_timm else 'not '}one of timm's, whose names begin with tu-"
    for name in needed | held:
        if name not in held or name not in needed:
            return f"it {'also has' if name in held else 'lacks'} {name}"
        if held[name].shape != needed[name].shape:
            return f"its {name} has the shape {tuple(held[name].shape)}, not {tuple(needed[name].shape)}"
    return "its tensors are of another kind"


def _one_network(path: Path, key: str, head: str) -> dict[str, Tensor]:
    """A network's weights lie beside its head's, under whatever names its wrappers added."""
    tensors = {name.replace("_orig_mod.", ""): tensor for name, tensor in read_tensors(path).items()}
    found = sorted({name.partition(head)[0] for name in tensors if f".{head}" in f".{name}"})
    if not found:
        raise ValueError(
            f"{path} has no {head.rstrip('.')}, so it holds another kind of network than --arch names, "
            f"or a whole model, which is never unpickled: {ADVICE}"
        )
    prefix = _chosen(path, key, found)
    others = [name for name, each in tensors.items() if name.endswith("weight") and each.dim() > 1]
    if not key and (others := [name for name in others if not name.startswith(tuple(found))]):
        raise ValueError(
            f"{path} also holds {others[0]}, which the network may need. If it does, open the model in a "
            f"file.py:function; if not, name the network alone, as {path}:{prefix.rstrip('.')}"
        )
    weights = {name.removeprefix(prefix): each for name, each in tensors.items() if name.startswith(prefix)}
    return {name: weight for name, weight in weights.items() if not UNUSED.search(name)}


def _chosen(path: Path, key: str, prefixes: Sequence[str]) -> str:
    """The prefix that is the key or, failing that, has it as a part."""
    if f"{key}." in prefixes:
        return f"{key}."
    chosen = [prefix for prefix in prefixes if not key or f".{key}." in f".{prefix}"]
    chosen = [prefix for prefix in chosen if prefix.startswith(LIGHTNING)] or chosen
    if len(chosen) == 1:
        return chosen[0]
    names = [prefix.rstrip(".") for prefix in prefixes]
    if len(names) == 1:
        raise ValueError(f"{path} holds one network, and not under {key}: leave out :{key}")
    raise ValueError(f"{path} holds networks under {', '.join(names)}: choose one, as in {path}:{names[-1]}")


def _ukan(weights: Weights) -> tuple[nn.Module, dict[str, Any]]:
    with torch.random.fork_rng(devices=[]):
        network = UKAN.from_state_dict(weights)
    sizes = {"widths": network.widths, "in_channels": network.in_channels, "classes": network.final.out_channels}
    return network, {"format": FORMAT, "arch": "ukan", **sizes}


def _smp(weights: Weights, arch: str, encoder: str) -> tuple[nn.Module, dict[str, Any]]:
    kernels = [name for name, weight in weights.items() if name.startswith(SMP_HEAD) and weight.dim() == 4]
    config = {SMP_CLASS: arch, "encoder_name": encoder, "classes": len(weights[max(kernels, default="")])}
    if arch in ("unet", "unetplusplus"):
        config |= _unet_decoder(weights, "{}" if arch == "unet" else "x_0_{}")
    network = empty_network(config)
    first = next(name for name, weight in network.named_parameters() if name.endswith("weight") and weight.dim() == 4)
    if first in weights and weights[first].shape[1] == 1:
        network = empty_network(config := config | {"in_channels": 1})
    return network, config


def _unet_decoder(weights: Weights, block: str) -> dict[str, Any]:
    names = (f"decoder.blocks.{block.format(level)}.conv1.0.weight" for level in count())
    if not (widths := [len(weights[name]) for name in takewhile(weights.__contains__, names)]):
        return {}
    attention = "scse" if any(name.startswith("decoder.") and ".cSE." in name for name in weights) else None
    return {"encoder_depth": len(widths), "decoder_channels": widths, "decoder_attention_type": attention}

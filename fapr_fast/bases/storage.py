"""Opening the base that a command names, and keeping it with a run."""

import copy
import importlib.util
import json
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from fapr_fast.bases.attached import AttachedBase, attach
from fapr_fast.bases.base import Base
from fapr_fast.bases.discovery.wiring import Wiring, probe_inputs
from fapr_fast.bases.networks.checkpoint import SUFFIXES, open_checkpoint
from fapr_fast.bases.networks.folder import (
    SMP_CLASS,
    load_network,
    load_weights,
    open_folder,
    read_splits,
    save_weights,
)
from fapr_fast.bases.networks.onnx_file import OnnxNetwork, check_onnx_options, open_onnx
from fapr_fast.bases.predictions import PredictionsBase
from fapr_fast.bases.preprocessing import PREPROCESSING, resolve_preprocess
from fapr_fast.bases.snapshot import frozen_copy
from fapr_fast.data.case import Split
from fapr_fast.ops.backends import warn_once

PREDICTIONS = "predictions"
WEIGHTS = "base.safetensors"
USER_PREFIX = "fapr_user_"
SPLITS = "_splits"  # joins a folder's config while it is open, and stays out of runs


@torch.inference_mode(False)
def open_base(spec: str | Path, *, arch: str | None = None, encoder: str | None = None, **options: Any) -> Base:
    """Open a folder, a checkpoint, an ONNX file, a `file.py:function` or "predictions".

    `arch` and `encoder` name a checkpoint's network. `options` are those of `attach`.
    """
    if (arch or encoder) and not _checkpoint(spec):
        raise ValueError(f"{spec} is not a checkpoint ({', '.join(SUFFIXES)}), so --arch and --encoder cannot apply")
    if spec == PREDICTIONS:
        if extra := sorted(options.keys() - {"size", "widths"}):
            raise ValueError(f"saved predictions have no model, so {', '.join(extra)} cannot apply")
        return PredictionsBase(**options)
    network, config, implied = _open_model(spec, arch, encoder)
    if isinstance(network, Base):
        if options:
            raise ValueError(f"{spec} returns an attached base, so set {', '.join(options)} in its call of attach")
        if isinstance(network, AttachedBase):  # a run holds no model that came from code, even if that opened a file
            network = copy.copy(network)
            network.config = {SPLITS: recorded_splits(network)}
        return network
    if isinstance(network, OnnxNetwork):
        check_onnx_options(spec, implied, options)
    defaults: dict[str, Any] = {**implied, "fuse": True} if config else {}
    if "preprocess" not in defaults | options:
        cause = "has no or unusual statistics" if Path(spec).is_dir() else "does not record its preprocessing"
        cause = cause if config else "returns a bare network, not attach(model, ...)"
        raise ValueError(
            f"{spec} {cause}, so the input that it was trained on is unknown: "
            f"name one of {', '.join(PREPROCESSING)} with preprocess= (--preprocess). "
            "If you are unsure, give your best guess: `fit` tries the others, and names one that is clearly better"
        )
    base = attach(network, **defaults | options)
    base.config = config
    return base


def _checkpoint(spec: str | Path) -> tuple[Path, str] | None:
    """The file, and the key that `best.pth:ema` gives."""
    file, _, key = str(spec).rpartition(":")
    readings = (Path(spec), ""), (Path(file), key)
    return next(((path, key) for path, key in readings if path.suffix.lower() in SUFFIXES and not path.is_dir()), None)


def _open_model(
    spec: str | Path, arch: str | None, encoder: str | None
) -> tuple[nn.Module, dict[str, Any] | None, dict[str, Any]]:
    """The network, the config that builds it again unless it is a user's code, and its options for `attach`."""
    if (path := Path(spec)).is_dir():
        network, config, implied = open_folder(path)
        return network, config | {SPLITS: read_splits(path) if "format" in config else {}}, implied
    if path.is_file() and path.suffix.lower() == ".onnx":
        return open_onnx(path)
    if (checkpoint := _checkpoint(spec)) and checkpoint[0].is_file():
        return *open_checkpoint(*checkpoint, arch, encoder), {}
    file, _, function = str(spec).rpartition(":")
    if not file.endswith(".py"):
        error = ValueError if path.exists() else FileNotFoundError
        raise error(
            f"the base {spec} {'' if path.exists() else 'does not exist: it '}is not a folder, a checkpoint "
            f"({', '.join(SUFFIXES)}), an .onnx file, a file.py:function or the word {PREDICTIONS}"
        )
    made = _call(Path(file), function)
    if not isinstance(made, nn.Module):
        raise TypeError(f"{spec} must return fapr_fast.attach(model), got {type(made).__name__}")
    return made, None, {}


def recorded_splits(base: Base) -> Mapping[str, Split]:
    """The split of each case that the base's folder was trained with."""
    return base.config.get(SPLITS, {}) if isinstance(base, AttachedBase) and base.config else {}


def user_modules() -> list[ModuleType]:
    """The files opened as `file.py:function`. No other process can import them by name."""
    return [module for name, module in list(sys.modules.items()) if name.startswith(USER_PREFIX)]


def _call(file: Path, function: str) -> Any:
    spec = importlib.util.spec_from_file_location(USER_PREFIX + file.stem, file.resolve())
    if not file.is_file() or spec is None or spec.loader is None:
        raise FileNotFoundError(f"the base's file {file} does not exist")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # As when Python runs the file, it can import its neighbours.
    sys.path.insert(0, neighbours := str(file.resolve().parent))
    try:
        spec.loader.exec_module(module)
        if not callable(getattr(module, function, None)):
            raise ValueError(f"{file} has no function {function!r}")
        return getattr(module, function)()
    finally:
        sys.path.remove(neighbours)


def store_base(base: Base, folder: str | Path, with_features: bool = True) -> dict[str, Any]:
    """Write what can be rebuilt without the user's code into `folder`, and return the record for `restore_base`."""
    record: dict[str, Any] = {"kind": PREDICTIONS, "fingerprint": base.fingerprint(), "settings": base.settings()}
    if isinstance(base, AttachedBase):
        config = {key: value for key, value in (base.config or {}).items() if key != SPLITS} or None
        stands_alone = config is not None and base.settings()["preprocess"] != "custom"
        record |= {"kind": "folder" if stands_alone else "code", "config": config, "response": _response(base)}
        record["output_was_traced"] = True  # version 0.1 took every output for logits, unless it was told
        if stands_alone:
            save_weights(base.network, Path(folder) / WEIGHTS)
    elif with_features:
        save_weights(base, Path(folder) / WEIGHTS)
    else:
        record["has_encoder"] = False
    return json.loads(json.dumps(record))


def _response(base: AttachedBase) -> list[float]:
    """What the preprocessing makes of a fixed image. A function has no other identity that survives an edit."""
    inputs = probe_inputs(base.network, base.preprocess, base.wiring.image_channels, base.size or (64, 64))
    return inputs[0, :, :2, :2].flatten().tolist()


@torch.inference_mode(False)
def restore_base(record: Mapping[str, Any], folder: str | Path, base: nn.Module | str | Path | None = None) -> Base:
    """The base that `store_base` recorded. A `base` that is given must be that same one."""
    try:
        kind, settings, fingerprint = record["kind"], record["settings"], record["fingerprint"]
        if kind == PREDICTIONS:
            return _restore_predictions(record, Path(folder), base)
        wiring, config, response = Wiring.from_json(settings["wiring"]), record["config"], record["response"]
    except (KeyError, TypeError) as error:
        raise ValueError(f"the record of the base in {folder} is damaged: {error!r}") from None
    if base is None and kind != "folder":
        raise ValueError(f"{folder} was fitted on your own model: name it again with base= (--base file.py:function)")
    if base == PREDICTIONS or isinstance(base, PredictionsBase):
        raise _another_base("the run repairs a model's masks, not saved predictions")
    if base is None:
        network = load_network(config, Path(folder) / WEIGHTS)
    elif isinstance(base, nn.Module):
        network, config = base, None
    else:
        named = config or {}
        arch, encoder = named.get(SMP_CLASS, named.get("arch")), named.get("encoder_name", named.get("encoder"))
        if _checkpoint(base) and not (encoder or arch == "ukan"):
            raise _another_base("the run was not fitted on a checkpoint")
        network, config, _ = _open_model(base, arch, encoder)
    restored = network if isinstance(network, AttachedBase) else _rewired(network, config, settings, wiring)
    may_be_misread = kind == "code" and wiring.head.kind == "logits" and not record.get("output_was_traced")
    if may_be_misread and restored.wiring.head.kind == "probability":
        restored = copy.copy(restored)  # the network is shared, and the caller's base stays as it is
        restored.wiring = replace(restored.wiring, head=replace(restored.wiring.head, kind="logits"))
    if restored.fingerprint() != fingerprint:
        raise _another_base(_difference(restored, settings))
    if not torch.allclose(torch.tensor(_response(restored)), torch.tensor(response), rtol=1e-3, atol=1e-4):
        raise _another_base("its preprocessing differs")
    if may_be_misread and restored.ends_in_probability():
        warn_once(
            f"{folder} was fitted with the model's probabilities taken for logits, so the gain that it reported is "
            "false and its masks may be worse than the model's own: fit it again"
        )
    return restored


def _restore_predictions(record: Mapping[str, Any], folder: Path, given: nn.Module | str | Path | None) -> Base:
    if not (given is None or given == PREDICTIONS or isinstance(given, PredictionsBase)):
        raise _another_base("the run repairs saved predictions, and takes no model")
    with torch.device("meta"):  # an edited record may ask for any width
        recorded = PredictionsBase(**record["settings"])
    if recorded.fingerprint() != record["fingerprint"]:
        raise ValueError(f"the record of the base in {folder} is damaged: its settings do not match its fingerprint")
    if isinstance(given, Base) and given.size != recorded.size:
        raise _another_base(_difference(given, record["settings"]))
    with torch.random.fork_rng(devices=[]):
        base = PredictionsBase(**record["settings"])
    if record.get("has_encoder", True):
        load_weights(base, folder / WEIGHTS)
    return base


def _rewired(network: nn.Module, config: Any, settings: Mapping[str, Any], wiring: Wiring) -> AttachedBase:
    if settings["preprocess"] == "custom":
        raise ValueError("the run has a preprocessing function of its own: pass attach(model, preprocess=...)")
    # A network without a config is the user's, and must not get our hooks.
    network = network if config else frozen_copy(network)
    try:
        base = AttachedBase(
            network, resolve_preprocess(settings["preprocess"]), settings["size"], wiring, fuse=bool(config)
        )
    except AttributeError as error:
        raise _another_base(str(error)) from None
    base.config = config
    return base


def _difference(base: Base, settings: Mapping[str, Any]) -> str:
    given = json.loads(json.dumps(base.settings()))
    for key in ("size", "preprocess"):
        if given.get(key) != settings[key]:
            return f"its {key} is {given.get(key)}, but the run's was {settings[key]}"
    return "its weights differ" if given == settings else "its layers, taps or output differ"


def _another_base(reason: str) -> ValueError:
    return ValueError(f"the base's fingerprint is not the one that the run was fitted on: {reason}")

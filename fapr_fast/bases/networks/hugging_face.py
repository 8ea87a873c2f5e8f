"""The semantic segmentation models of transformers, from a folder and with no network."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fapr_fast.bases.preprocessing import STATISTICS
from fapr_fast.extras import require

MODEL_TYPE = "model_type"
PROCESSOR = "preprocessor_config.json"
# Each would have transformers download a part of the model, load another file or run the folder's code.
OUTSIDE_OPTIONS = {"auto_map", "backbone", "backbone_kwargs", "quantization_config", "transformers_weights"}


def hugging_face_network(config: Mapping[str, Any], weights: dict[str, Tensor]) -> nn.Module:
    transformers, options = require("transformers"), _built_in(config)
    kind = options.pop(MODEL_TYPE)
    classes = require("transformers.models.auto.modeling_auto").MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES
    if kind not in classes:
        raise ValueError(
            f"transformers has no semantic segmentation model of the type {kind!r}, only {', '.join(classes)}: "
            "open another in a file.py:function"
        )
    try:
        with _quiet(transformers.logging):
            # Unlike `load_state_dict`, this knows the names that earlier versions gave the weights.
            network, report = getattr(transformers, classes[kind]).from_pretrained(
                None,
                config=transformers.AutoConfig.for_model(kind, **options),
                state_dict=weights,
                dtype=torch.float32,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
    except Exception as error:  # a config may be wrong in any way
        raise ValueError(f"cannot build the {kind} model: {' '.join(str(error).split())[:300]}") from error
    # transformers would fill these with random numbers.
    if odd := [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]:
        raise ValueError(f"the weights are not those of this {kind} segmentation model: {min(odd)} does not fit")
    return network


def _built_in(config: Mapping[str, Any]) -> dict[str, Any]:
    outside = [key for key in sorted(OUTSIDE_OPTIONS) if config.get(key)]
    if outside or str(config.get(MODEL_TYPE)).startswith("timm"):
        named = ", ".join(outside) or config[MODEL_TYPE]
        raise ValueError(f"a base's folder may not set {named}: load it in a file.py:function instead")
    # An implementation may be the address of a kernel to download.
    kept = {key: value for key, value in config.items() if not key.startswith("_") and "implementation" not in key}
    return {key: _built_in(value) if isinstance(value, dict) else value for key, value in kept.items()}


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    verbosity, has_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bar:
            logging.enable_progress_bar()


def implied_options(config: Mapping[str, Any], processor: Mapping[str, Any]) -> dict[str, Any]:
    """What the names of the classes and the image processor say about attaching the model."""
    options: dict[str, Any] = {"output": "logits"}
    labels = config.get("id2label") or {}
    if len(labels) == 2 and str(labels.get("1")).lower() == "background":
        options["label"] = 0
    size = processor.get("crop_size" if processor.get("do_center_crop") else "size")
    if isinstance(size, dict):
        size = (size["height"], size["width"]) if "height" in size else size.get("shortest_edge")
    if size and processor.get("do_resize", True):
        options["size"] = size
    if name := _preprocess(processor):
        options["preprocess"] = name
    return options


def _preprocess(processor: Mapping[str, Any]) -> str | None:
    rescales = processor.get("do_rescale", True) and abs(255 * processor.get("rescale_factor", 1 / 255) - 1) < 1e-3
    if not rescales or processor.get("do_flip_channel_order") or "do_normalize" not in processor:
        return None
    if not processor["do_normalize"]:
        return "none"
    statistics = processor.get("image_mean", 0), processor.get("image_std", 0)
    mean, deviation = (tuple(round(x, 3) for x in torch.tensor(each).expand(3).tolist()) for each in statistics)
    return STATISTICS.get((mean, deviation))

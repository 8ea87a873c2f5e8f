"""The options that name a base and say how to attach it."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fapr_fast.bases import Base

# Each option's name in `open_base`. One that is not given is left out, so that the base's own default holds.
ATTACH_NAMES = {
    "arch": "arch",
    "encoder": "encoder",
    "preprocess": "preprocess",
    "size": "size",
    "taps": "taps",
    "base_label": "label",
    "base_output": "output",
}


def parse_size(text: str) -> tuple[int, int] | None:
    if text == "native":
        return None
    height, _, width = text.lower().partition("x")
    if not height.isdecimal() or not (width or height).isdecimal():
        raise argparse.ArgumentTypeError(f"expected 256, 256x320 or native, got {text!r}")
    return int(height), int(width or height)


def add_base_options(parser: argparse.ArgumentParser, required: bool = True) -> None:
    group = parser.add_argument_group("base", argument_default=argparse.SUPPRESS)
    group.add_argument(
        "--base",
        required=required,
        default=None,
        help="the model: a .pth, .ckpt or .onnx file, a folder from train-base or save_pretrained, "
        "or file.py:function; or the word predictions",
    )
    group.add_argument(
        "--arch", help="a checkpoint's network: ukan, or one of segmentation_models_pytorch's, such as unet or fpn"
    )
    group.add_argument("--encoder", help="that network's encoder, such as resnet34")
    group.add_argument(
        "--preprocess",
        metavar="NAME",
        help="the input that the model was trained on: imagenet, none, symmetric, 255, zscore or ukan "
        "(default: what its folder implies; a file needs it)",
    )
    group.add_argument("--size", type=parse_size, help="working size: 256 (default), HEIGHTxWIDTH or native")
    group.add_argument(
        "--taps", nargs="+", metavar="MODULE", help="where the presets compact and paper read features (default: found)"
    )
    group.add_argument("--base-label", type=int, metavar="K", help="the lesion's channel in a multi-class base")
    group.add_argument(
        "--base-output",
        choices=("logits", "probability"),
        help="what the model returns (default: read from its layers)",
    )


def refuse_unused_predictions(args: argparse.Namespace, base: str) -> None:
    for name in ("predictions", "prediction_label", "transpose_predictions"):
        if getattr(args, name, None):
            raise ValueError(f"{base} is a model that makes its own masks, so --{name.replace('_', '-')} cannot apply")


def refuse_unused_taps(args: argparse.Namespace) -> None:
    if "taps" in args:
        raise ValueError("this method reads no features from inside the model, so --taps cannot apply")


def open_base_from(args: argparse.Namespace) -> "Base":
    from fapr_fast.bases.storage import PREDICTIONS, open_base

    if args.base != PREDICTIONS:
        refuse_unused_predictions(args, f"the base {args.base}")
    return open_base(args.base, **{name: getattr(args, flag) for flag, name in ATTACH_NAMES.items() if flag in args})

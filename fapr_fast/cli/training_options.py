"""The options of both commands that train."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fapr_fast.training import Recipe

_FLAGS = {"epochs": int, "batch_size": int, "learning_rate": float, "seed": int, "precision": str}


def assignment(text: str) -> tuple[str, Any]:
    """NAME=VALUE, where the value is JSON or else a word."""
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    try:
        return name.replace("-", "_"), json.loads(value)
    except json.JSONDecodeError:
        return name.replace("-", "_"), value


def add_training_options(parser: argparse.ArgumentParser) -> None:
    options = parser.add_argument_group("training (flags override --settings, which overrides the defaults)")
    for name, kind in _FLAGS.items():
        metavar = {int: "N", float: "RATE", str: "{auto,fp32,bf16,fp16}"}[kind]
        options.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=metavar)
    options.add_argument("--settings", type=Path, metavar="FILE", help="a TOML or JSON file, or an earlier run.json")
    options.add_argument(
        "--set", type=assignment, action="append", default=[], metavar="NAME=VALUE", help="any other setting"
    )
    options.add_argument("--device", default="auto", help="auto (a GPU if there is one), cpu, cuda or cuda:N")
    options.add_argument("--resume", action="store_true", help="continue the same command after an interruption")


def settings_from(args: argparse.Namespace, kind: "type[Recipe]") -> dict[str, Any]:
    """Of an earlier run's settings, only those that a recipe of this `kind` has."""
    from fapr_fast.training import read_settings

    flags = {name: getattr(args, name) for name in _FLAGS if getattr(args, name) is not None}
    return (read_settings(args.settings, kind) if args.settings else {}) | dict(args.set) | flags

"""The `fapr` command. Each module here parses one subcommand's arguments, and imports its job only to run it."""

import argparse
import atexit
import gc
import importlib
import io
import sys
from collections.abc import Iterable, Sequence
from typing import NoReturn

from fapr_fast import __version__

# The commands, in the order of `--help`, each with the examples that end its own.
EXAMPLES = {
    "repair": ["scans/ --predictions masks/ --out repaired", "scans/ --base my_unet/ --out repaired"],
    "demo": ["--out tour"],
    "doctor": ["", "run"],
    "check": ["cases.csv --out checked"],
    "train-base": ["cases.csv --arch unet --encoder resnet18 --pretrained --out my_unet"],
    "fit": [
        "cases.csv --base my_unet/ --out run",
        "cases.csv --base best.pth --arch unet --encoder resnet34 --preprocess imagenet --out run",
        "cases.csv --base predictions --predictions masks/ --out run",
    ],
    "predict": ["run scans/ --out repaired", "run cases.csv --split test --stage base --out unrepaired"],
    "audit": ["cases.csv --run run --split test --out audit", "cases.csv --before old/ --after a/ b/ --out audit"],
    "review": ["draw cases.csv --predictions repaired/ --out sample", "estimate sample"],
    "cost": ["run --json cost.json"],
    "export": ["run --out model.onnx"],
}
# What bad input, a missing extra or a diverged run raises. Anything else is a bug, and keeps its traceback.
USER_ERRORS = (ValueError, TypeError, OSError, ImportError, FloatingPointError)


class Parser(argparse.ArgumentParser):
    examples = ""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")

    def show_examples(self, commands: Iterable[str]) -> None:
        self.examples = "\nexample:\n" + "".join(f"  fapr {command}".rstrip() + "\n" for command in commands)

    def format_help(self) -> str:
        # An epilog would be wrapped, and could not be pasted.
        return super().format_help() + self.examples


def build_parser() -> Parser:
    parser = Parser(prog="fapr", description="Repair the masks of a frozen segmentation model.")
    parser.add_argument("--version", action="version", version=f"fapr {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for command, examples in EXAMPLES.items():
        importlib.import_module(f"{__name__}.{command.replace('-', '_')}").add_parser(subparsers)
        subparsers.choices[command].show_examples(f"{command} {example}" for example in examples)
    parser.show_examples(f"{command} {EXAMPLES[command][0]}" for command in ("repair", "fit", "predict"))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    atexit.register(gc.freeze)  # or else Python spends a second on torch's objects as it exits
    if isinstance(sys.stdout, io.TextIOWrapper):  # a case's name may have letters that the terminal lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    args = build_parser().parse_args(argv)
    try:
        return args.run(args) or 0
    except USER_ERRORS as error:
        print(f"fapr {args.command}: error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"fapr {args.command}: interrupted", file=sys.stderr)
        return 130

"""`fapr demo`."""

import argparse
from pathlib import Path


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "train a small base and a repair on synthetic scans, then draw and time them"
    parser = subparsers.add_parser("demo", help=summary, description=summary)
    parser.add_argument("--out", type=Path, metavar="DIR", help="a new folder (default: demo/1, then demo/2, ...)")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from fapr_fast.demo import demo

    print(demo(args.out))

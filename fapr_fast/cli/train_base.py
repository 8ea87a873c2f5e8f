"""`fapr train-base`."""

import argparse
from pathlib import Path

from fapr_fast.cli.reading import add_reading_options, cases_from
from fapr_fast.cli.training_options import add_training_options, settings_from


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "train a segmentation model to use as a base"
    parser = subparsers.add_parser("train-base", help=summary, description=summary)
    parser.add_argument("cases", metavar="CASES", help="a CSV or a data set's folder")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the new base folder")
    parser.add_argument("--arch", default="ukan", help="ukan (default), unet or attention-unet")
    parser.add_argument("--size", type=int, default=256, help="the working size (default: %(default)s)")
    parser.add_argument("--widths", type=widths, metavar="N,N,...", help="channel counts, finest first")
    parser.add_argument("--encoder", help="for unet: a segmentation_models_pytorch encoder, such as resnet18")
    parser.add_argument("--pretrained", action="store_true", help="download the encoder's ImageNet weights")
    add_training_options(parser)
    add_reading_options(parser)
    parser.set_defaults(run=run)


def widths(text: str) -> list[int]:
    return [int(width) for width in text.split(",")]


def run(args: argparse.Namespace) -> None:
    from fapr_fast.training import Recipe, train_base

    Recipe.of(settings := settings_from(args, Recipe))  # refuses a bad setting before any slow work
    cases = cases_from(args.cases, args)
    options = {name: getattr(args, name) for name in ("widths", "encoder", "pretrained") if getattr(args, name)}
    train_base(
        cases, args.arch, args.out, size=args.size, options=options, resume=args.resume, device=args.device, **settings
    )

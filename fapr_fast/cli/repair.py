"""`fapr repair`."""

import argparse
from pathlib import Path

from fapr_fast.cli.base_options import add_base_options, open_base_from, refuse_unused_taps
from fapr_fast.cli.predict import add_writing_options, write_masks
from fapr_fast.cli.reading import cases_from


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "repair saved masks, or a model's, with a ready-made reader: no labels and no training"
    parser = subparsers.add_parser("repair", help=summary, description=summary)
    reader = parser.add_argument_group("reader")
    reader.add_argument(
        "--reader", default="breast", metavar="NAME|RUN", help="breast (default), or a run whose reader to use"
    )
    reader.add_argument("--clear", action="store_true", help="let it empty the mask of a scan where it sees no lesion")
    reader.add_argument("--pretrained", type=Path, metavar="FOLDER", help="a copy of DINOv2, in place of the download")
    add_base_options(parser, required=False)
    add_writing_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    import torch

    from fapr_fast import ready
    from fapr_fast.bases.storage import PREDICTIONS
    from fapr_fast.devices import choose_device
    from fapr_fast.files import require_new_folder

    refuse_unused_taps(args)
    require_new_folder(args.out)
    device, cases = choose_device(args.device, torch.device("cpu")), cases_from(args.scans, args)
    if args.base is None and not args.predictions and not any(case.prediction for case in cases):
        raise ValueError("say whose masks to repair: a folder of them with --predictions DIR, or a model with --base")
    args.base = args.base or PREDICTIONS
    source = {"pretrained": args.pretrained} if args.pretrained else {}
    model = ready(open_base_from(args), args.reader, clear=args.clear, precision=args.precision, **source)
    model.route = args.route
    if args.base != PREDICTIONS:  # with no labels to check it by, the user must see how the model is read
        print(model.base)
    return write_masks(model.to(device), cases, args)

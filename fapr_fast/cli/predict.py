"""`fapr predict`, and the options that `fapr repair` shares with it."""

import argparse
from pathlib import Path
from typing import Any

from fapr_fast.cli.base_options import refuse_unused_predictions
from fapr_fast.cli.reading import add_reading_options, cases_from


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "write a mask for each scan with a fitted run, and a page that shows which to distrust"
    parser = subparsers.add_parser("predict", help=summary, description=summary)
    parser.add_argument("run_folder", type=Path, metavar="RUN", help="a folder from `fapr fit`")
    parser.add_argument("--base", help="file.py:function, where the run was fitted on your own code")
    parser.add_argument(
        "--stage",
        choices=("base", "repaired"),
        help="whose masks to write (default: repaired, unless `fapr fit` found the base no worse)",
    )
    add_writing_options(parser)
    parser.set_defaults(run=run)


def add_writing_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scans", metavar="IMAGES", help="a CSV, a folder or one file")
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="a new folder for <case>.png, summary.csv and review.html",
    )
    parser.add_argument("--split", help="only the cases of train, val or test")
    parser.add_argument("--probabilities", action="store_true", help="also write 16-bit PNGs to DIR/probabilities")
    parser.add_argument("--overlays", action="store_true", help="also draw the outlines on each scan in DIR/overlays")
    parser.add_argument(
        "--no-review",
        dest="review",
        action="store_false",
        help="leave out review.html, which holds pictures of the scans",
    )
    parser.add_argument("--one-file", action="store_true", help="write each loop's masks as the pages of one TIFF")
    parser.add_argument(
        "--each-frame", dest="steady", action="store_false", help="repair a loop's frames without regard to each other"
    )
    speed = parser.add_argument_group("speed")
    speed.add_argument(
        "--precision", choices=("auto", "fp32"), default="auto", help="fp32 never uses the faster low precision"
    )
    speed.add_argument(
        "--route", choices=("auto", "all"), default="auto", help="all also repairs the scans that the base is sure of"
    )
    speed.add_argument("--device", default="auto", help="auto (default), cpu, cuda or cuda:N")
    speed.add_argument("--batch-size", type=int, metavar="N", help="scans a call (default: by size and device)")
    add_reading_options(parser, predictions=True)


def run(args: argparse.Namespace) -> int:
    from fapr_fast import runs
    from fapr_fast.bases.storage import PREDICTIONS

    if runs.read_record(args.run_folder)["base"].get("kind") != PREDICTIONS:
        refuse_unused_predictions(args, f"the base of {args.run_folder}")
    options = {name: getattr(args, name) for name in ("base", "stage", "precision", "route", "device")}
    return write_masks(args.run_folder, cases_from(args.scans, args), args, **options)


def write_masks(model: Any, cases: Any, args: argparse.Namespace, **options: Any) -> int:
    from fapr_fast.predict import predict

    shared = "split", "probabilities", "overlays", "review", "one_file", "steady", "batch_size"
    options |= {name: getattr(args, name) for name in shared}
    summary = predict(model, cases, args.out, progress=True, **options)
    print(summary)
    return 1 if summary.failed or summary.unscored else 0

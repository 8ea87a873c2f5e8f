"""`fapr predict`."""

import argparse
from pathlib import Path

from fapr_fast.cli.reading import add_reading_options, cases_from


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "write a mask for each scan, at the scan's own size"
    parser = subparsers.add_parser("predict", help=summary, description=summary)
    parser.add_argument("run_folder", type=Path, metavar="RUN", help="a folder from `fapr fit`")
    parser.add_argument("images", metavar="IMAGES", help="a CSV, a folder or one file")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder for <case>.png")
    parser.add_argument("--base", help="file.py:function, where the run was fitted on your own code")
    parser.add_argument("--split", help="only the cases of train, val or test")
    parser.add_argument(
        "--stage",
        choices=("base", "repaired"),
        help="whose masks to write (default: repaired, unless `fapr fit` found the base no worse)",
    )
    parser.add_argument("--probabilities", action="store_true", help="also write 16-bit PNGs to DIR/probabilities")
    parser.add_argument("--overlays", action="store_true", help="also draw the outlines on each scan in DIR/overlays")
    parser.add_argument("--device", default="auto", help="auto (default), cpu, cuda or cuda:N")
    parser.add_argument("--batch-size", type=int, metavar="N", help="scans a call (default: by size and device)")
    add_reading_options(parser, predictions=True)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from fapr_fast.predict import predict

    summary = predict(
        args.run_folder,
        cases_from(args.images, args),
        args.out,
        base=args.base,
        split=args.split,
        stage=args.stage,
        probabilities=args.probabilities,
        overlays=args.overlays,
        device=args.device,
        batch_size=args.batch_size,
        progress=True,
    )
    print(summary)
    return 1 if summary.failed or summary.unscored else 0

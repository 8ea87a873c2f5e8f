"""`fapr check`."""

import argparse
from pathlib import Path

from fapr_fast.cli.reading import add_reading_options, cases_from


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "read every case, and report pairing, encodings, empty masks and leaks across splits"
    parser = subparsers.add_parser("check", help=summary, description=summary)
    parser.add_argument("cases", metavar="CASES", help="a table or a data set's folder")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="a new folder for a sheet of overlays and a CSV with a row a case"
    )
    parser.add_argument("--split", choices=("train", "val", "test"), help="whose the predictions are")
    add_reading_options(parser, predictions=True)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from fapr_fast.check import check

    cases = cases_from(args.cases, args)
    report = check(
        args.cases, args.out, cases=cases, predictions=None if args.split else args.predictions, progress=True
    )
    print(report)
    print(f"Wrote {args.out / 'overlays.png'}." if args.out else "For a sheet of overlays, add --out DIR.")
    return 1 if report.problems else 0

"""fapr review draw, fapr review estimate"""

import argparse
import json
from pathlib import Path

from fapr_fast.cli.audit import add_case_options, rule_from
from fapr_fast.cli.reading import cases_from


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser("review", help="draw a blinded review sheet, or read one back")
    steps = parser.add_subparsers(required=True, metavar="STEP")

    draw = steps.add_parser("draw", help="draw cases with known chances, and write a blinded sheet")
    add_case_options(draw)
    draw.add_argument("--predictions", type=Path, metavar="DIR", help="default: the `prediction` column")
    draw.add_argument("--size", type=int, default=50, help="cases to draw, on average (default: %(default)s)")
    draw.add_argument("--error-weight", type=float, default=4, help="how much likelier an error is drawn (default: 4)")
    draw.set_defaults(run=run_draw)

    estimate = steps.add_parser("estimate", help="print weighted estimates and disagreements, as JSON")
    estimate.add_argument("review", type=Path, metavar="DIR", help="the folder from `draw`")
    estimate.add_argument("sheets", type=Path, nargs="*", metavar="SHEET", help="default: the sheet in that folder")
    estimate.add_argument("--encoding", default="utf-8", help="the sheets' text encoding (default: %(default)s)")
    estimate.add_argument("--seed", type=int, default=0)
    estimate.set_defaults(run=run_estimate)


def run_draw(args: argparse.Namespace) -> None:
    from fapr_fast.audit.review import FOR_REVIEWERS, KEY, draw_review
    from fapr_fast.predict import in_split

    cases = cases_from(args.cases, args)
    cases = in_split(cases, args.split, None) if args.split else cases
    drawn = draw_review(cases, args.out, args.size, args.error_weight, rule_from(args), args.seed)
    print(f"Drew {drawn} of {len(cases)} cases. Send {args.out / FOR_REVIEWERS}, and keep {args.out / KEY} back.")


def run_estimate(args: argparse.Namespace) -> None:
    from fapr_fast.audit.review import read_review
    from fapr_fast.audit.summary import plain

    print(json.dumps(plain(read_review(args.review, args.sheets, args.seed, args.encoding)), indent=1))

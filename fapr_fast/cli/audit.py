"""fapr audit"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from fapr_fast.cli.reading import add_reading_options, cases_from

if TYPE_CHECKING:
    from fapr_fast.audit import ErrorRule


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser("audit", help="show which cases a repair fixed and which it broke")
    add_case_options(parser).required = False  # `--after DIR CASES` takes it, and `run` takes it back
    parser.add_argument(
        "--before", type=Path, metavar="DIR", help="predictions (default: the `prediction` column, or the run's base)"
    )
    parser.add_argument(
        "--after",
        type=Path,
        action="append",
        nargs="+",
        default=[],
        metavar="DIR",
        help="one or more sets of predictions to compare with them (default: the run's)",
    )
    parser.add_argument(
        "--run",
        type=Path,
        dest="run_folder",
        metavar="RUN",
        help="a folder from `fapr fit`: makes the masks that are not given, shows its steps and marks its cases",
    )
    parser.add_argument("--base", help="the run's base if it is your own code, or a folder from train-base")
    parser.add_argument(
        "--by", action="extend", nargs="+", default=[], metavar="COLUMN", help="subgroups (default: all that suit)"
    )
    parser.add_argument("--cohort", metavar="COLUMN", help="names the cohorts in which a finding can be replicated")
    parser.add_argument(
        "--pathway",
        nargs="+",
        default=["found", "localised", "outlined"],
        metavar="STAGE",
        help="in order: any of found, localised, outlined and yes-or-no columns",
    )
    parser.add_argument("--unit", choices=("image", "group"), default="image", help="what counts as one case")
    parser.add_argument("--reference", metavar="TEXT", help="how the true masks were made, for the page")
    parser.set_defaults(run=run, refuse=parser.error)


def add_case_options(parser: argparse.ArgumentParser) -> argparse.Action:
    cases = parser.add_argument("cases", type=Path, metavar="CASES", help="a CSV or a data set's folder")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument("--split", choices=("train", "val", "test"), help="only these cases")
    parser.add_argument(
        "--metric", choices=("dice", "iou", "precision", "recall", "hd95", "hd95_mm"), help="default: dice"
    )
    parser.add_argument("--threshold", type=float, help="an error is below this, or above for hd95 (default: 0.7)")
    parser.add_argument("--seed", type=int, default=0)
    add_reading_options(parser)
    return cases


def rule_from(args: argparse.Namespace) -> "ErrorRule":
    from fapr_fast.audit import ErrorRule

    given = {name: getattr(args, name, None) for name in ("metric", "threshold", "unit", "reference")}
    if args.metric == "hd95_mm" and args.threshold is None:
        raise ValueError("--metric hd95_mm needs a --threshold in millimetres")
    return ErrorRule(**{name: value for name, value in given.items() if value is not None})


def run(args: argparse.Namespace) -> None:
    source = args.cases or next((folders.pop() for folders in args.after[::-1] if len(folders) > 1), None)
    if source is None:
        return args.refuse("the following arguments are required: CASES")
    from fapr_fast.audit import audit

    afters = [folder for folders in args.after for folder in folders]
    summary = audit(
        cases_from(source, args, skip=(args.before, *afters)),
        args.before,
        afters,
        out=args.out,
        run=args.run_folder,
        base=args.base,
        split=args.split,
        rule=rule_from(args),
        by=args.by,
        cohort=args.cohort,
        stages=args.pathway,
        seed=args.seed,
        source=source,
        progress=True,
    )
    print(summary["verdict"]["sentence"], *summary["verdict"]["caveats"], args.out / "report.html", sep="\n")

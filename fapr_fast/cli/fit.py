"""`fapr fit`."""

import argparse
import inspect
from pathlib import Path

from fapr_fast.cli.base_options import add_base_options, open_base_from, refuse_unused_taps
from fapr_fast.cli.reading import add_reading_options, cases_from
from fapr_fast.cli.training_options import add_training_options, assignment, settings_from


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "train a repair for a frozen base, and judge it on validation"
    parser = subparsers.add_parser("fit", help=summary, description=summary)
    parser.add_argument("cases", metavar="CASES", help="a CSV or a data set's folder")
    parser.add_argument("--out", type=Path, required=True, metavar="RUN", help="the new run folder")
    parser.add_argument(
        "--method",
        default="fapr",
        help="fapr (default), causalbridgenet, segrefiner, threshold, largest-component or flip-average",
    )
    parser.add_argument("--preset", help="networks and recipe: reader (FAPR's default), compact or paper")
    parser.add_argument("--reader", metavar="breast|RUN", help="start from the ready-made reader, or from a run's")
    parser.add_argument(
        "--option",
        type=assignment,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an argument of the method's constructor, such as ablation=reversed",
    )
    add_base_options(parser)
    add_training_options(parser)
    add_reading_options(parser, predictions=True)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    import torch

    from fapr_fast.readers import ready
    from fapr_fast.runs import method_named
    from fapr_fast.training import Recipe, fit
    from fapr_fast.training.procedure import task_for
    from fapr_fast.training.reader.recipe import ReaderRecipe

    method, options = method_named(args.method), dict(args.option)
    if "preset" in inspect.signature(method).parameters and (preset := args.preset or _earlier_preset(args)):
        options.setdefault("preset", preset)
    torch.manual_seed(Recipe(seed=settings_from(args, Recipe).get("seed", Recipe.seed)).seed)
    if args.reader is None:
        model = method(open_base_from(args), **options)
    elif args.method != "fapr" or options not in ({}, {"preset": "reader"}):
        raise ValueError("--reader brings its own network, so it takes no other --method, --preset or --option")
    else:
        pretrained = ReaderRecipe.of(settings_from(args, ReaderRecipe)).pretrained
        model = ready(open_base_from(args), args.reader, pretrained=pretrained)
    kind = task_for(model).recipe_kind
    kind.of(settings := settings_from(args, kind))  # refuses a bad setting before the cases are read
    if not (model.reads_features or args.resume):  # an unfinished run's fingerprint may include its taps
        refuse_unused_taps(args)
    fit(model, cases_from(args.cases, args), args.out, resume=args.resume, device=args.device, **settings)


def _earlier_preset(args: argparse.Namespace) -> str | None:
    """FAPR's preset in the run that is resumed, or in the one whose settings are used again."""
    from fapr_fast.runs import RECORD
    from fapr_fast.training.checkpoint import Checkpoint
    from fapr_fast.training.recipe import read_preset

    if args.method != "fapr":
        return None
    resumed = Checkpoint(args.out, RECORD, resume=True).stored().get("preset") if args.resume else None
    return resumed or (read_preset(args.settings) if args.settings else None)

"""`fapr cost`."""

import argparse
import json
from pathlib import Path
from typing import Any

from fapr_fast.cli.base_options import ATTACH_NAMES, add_base_options, open_base_from


def add_parser(subparsers: Any) -> None:
    summary = "parameters, FLOPs, latency and peak memory, beside the baselines"
    parser = subparsers.add_parser("cost", help=summary, description=summary)
    parser.add_argument("folder", nargs="?", metavar="RUN", help="a fitted run (default: FAPR on U-KAN, untrained)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure to this new file")
    parser.add_argument("--methods", nargs="*", metavar="M", help="as for fit's --method (default: all)")
    parser.add_argument(
        "--modes",
        nargs="+",
        choices=("default", "plain", "compiled"),
        default=["default"],
        help="with the fused ops (default), with plain PyTorch, or through torch.compile",
    )
    parser.add_argument("--preset", default="paper", help="the size of the untrained methods (default: paper)")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--device", default="cpu", help="cpu (default) or cuda")
    parser.add_argument("--miss-rate", type=float, help="the share of scans that are routed (default: the run's)")
    parser.add_argument("--seconds", type=float, default=2.0, help="how long to time each model (default: 2)")
    add_base_options(parser, required=False)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from fapr_fast import runs
    from fapr_fast.bases import UKAN, attach
    from fapr_fast.cost import compare
    from fapr_fast.files import staged_file

    if args.json and args.json.exists():
        raise FileExistsError(f"{args.json} already exists: choose another output")
    attaching = {name: getattr(args, flag) for flag, name in ATTACH_NAMES.items() if flag in args}
    subject: Any
    miss_rate = args.miss_rate
    if args.folder:
        if attaching:
            raise ValueError(f"a run keeps the {' and '.join(attaching)} that it was fitted with")
        subject = runs.load(args.folder, base=args.base)
        if miss_rate is None and subject.optional_route:
            miss_rate = runs.read_record(args.folder).get("report", {}).get(subject.optional_route.reported_as)
    elif not args.base and attaching.keys() & {"arch", "encoder"}:
        raise ValueError("--arch and --encoder describe a checkpoint: name it with --base")
    else:
        subject = open_base_from(args) if args.base else attach(UKAN(), **attaching)
    options = {name: getattr(args, name) for name in ("methods", "modes", "preset", "batch", "device")}
    report = compare(subject, **options, miss_rate=miss_rate, seconds=args.seconds)
    print(report)
    if args.json:
        with staged_file(args.json, replace=False) as scratch:
            scratch.write_text(json.dumps(report.as_dict(), indent=1) + "\n")

"""`fapr export`"""

import argparse
from pathlib import Path
from typing import Any

from fapr_fast.cli.base_options import parse_size


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("export", help="write the base and the repair as one ONNX file")
    parser.add_argument("run_folder", metavar="RUN", type=Path, help="a folder from `fapr fit`")
    parser.add_argument("--out", type=Path, required=True, help="the new .onnx file")
    parser.add_argument("--base", help="file.py:function, if the run was fitted on your own model")
    parser.add_argument("--size", type=parse_size, help="HEIGHTxWIDTH of the images, for a run at native size")
    parser.add_argument("--stage", choices=["repaired"], help="export the repair even if fit did not accept it")
    parser.add_argument("--confidence", action="store_true", help="add each scan's confidence as a fifth output")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from fapr_fast.export import export
    from fapr_fast.runs import load

    model = load(args.run_folder, base=args.base)
    model.accepted = model.accepted or args.stage == "repaired"
    difference = export(model, args.out, args.size, confidence=args.confidence)
    print(f"Wrote {args.out}. ONNX Runtime's probabilities were within {difference:.1e} of PyTorch's.")
    if not model.accepted:
        print("fit did not accept this repair, so the file returns the base's masks; --stage repaired overrides that.")

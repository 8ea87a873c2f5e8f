"""The options of every command that reads cases."""

import argparse
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fapr_fast.data import Case

_MENDS = {
    "fill_outlines": "fill masks and predictions that are only a line around the lesion",
    "stretch": "stretch masks and predictions of another aspect ratio over their scans",
    "transpose_masks": "swap the rows and columns of the reference masks",
    "transpose_predictions": "swap the rows and columns of the predictions",
}


def _role_and_heading(text: str) -> tuple[str, str]:
    role, equals, heading = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not ROLE=HEADING, such as split=Set")
    return role.strip(), heading.strip()


def add_reading_options(parser: argparse.ArgumentParser, *, predictions: bool = False) -> None:
    options = parser.add_argument_group("reading cases")
    for name, example in (("images", "scan_{id}.png"), ("masks", "masks/{id}_lesion.png")):
        options.add_argument(
            f"--{name}",
            dest=f"{name[:-1]}_patterns",
            action="append",
            default=[],
            metavar="PATTERN",
            help=f"which files are the {name}, such as '{example}', where that is in doubt; may be repeated",
        )
    options.add_argument(
        "--column",
        type=_role_and_heading,
        action="append",
        default=[],
        metavar="ROLE=HEADING",
        help="a table's column for image, mask, prediction, case, split, group or spacing, such as split=Set",
    )
    options.add_argument(
        "--unmasked", choices=("normal", "skip"), help="scans without a mask have no lesion, or are left out"
    )
    for name, meaning in _MENDS.items():
        options.add_argument(f"--{name.replace('_', '-')}", action="store_true", help=meaning)
    options.add_argument(
        "--label",
        type=lambda text: text.split(","),
        default=(),
        metavar="N[,N]",
        help="the lesion's value in masks that hold several: a number, or a colour such as '#ff0000'",
    )
    options.add_argument(
        "--prediction-label",
        type=lambda text: text.split(","),
        default=(),
        metavar="N[,N]",
        help="the lesion's value in predictions, where it is not --label",
    )
    options.add_argument(
        "--mask-orientation",
        choices=("displayed", "stored"),
        help="how masks and predictions lie on images that have an EXIF rotation, where their sizes do not tell",
    )
    options.add_argument("--encoding", default="utf-8", help="the CSV's text encoding (default: %(default)s)")
    if predictions:
        options.add_argument(
            "--predictions", type=Path, metavar="DIR", help="predicted masks or probabilities, for masks-only use"
        )


def cases_from(source: str | Path, args: argparse.Namespace, skip: Iterable[Path | None] = ()) -> list["Case"]:
    from PIL import Image

    from fapr_fast.data import read_cases

    # Our own, lower limit refuses these files in one line.
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    return read_cases(
        source,
        images=args.image_patterns,
        masks=args.mask_patterns,
        column={role: [heading for own, heading in args.column if own == role] for role, _ in args.column},
        unmasked=args.unmasked,
        **{name: getattr(args, name) for name in _MENDS},
        prediction_split=getattr(args, "split", None),
        label=args.label,
        predictions=getattr(args, "predictions", None),
        prediction_label=args.prediction_label,
        skip=skip,
        mask_orientation=args.mask_orientation,
        encoding=args.encoding,
    )

"""The options of every command that reads cases."""

import argparse
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fapr_fast.data import Case


def add_reading_options(parser: argparse.ArgumentParser, *, predictions: bool = False) -> None:
    options = parser.add_argument_group("reading cases")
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
        label=args.label,
        predictions=getattr(args, "predictions", None),
        prediction_label=args.prediction_label,
        skip=skip,
        mask_orientation=args.mask_orientation,
        encoding=args.encoding,
    )

"""Cases, the files behind them, and their splits."""

from fapr_fast.data import phantoms
from fapr_fast.data.case import SPLITS, Case, Split
from fapr_fast.data.drawing import overlay
from fapr_fast.data.images import image_size, load_image
from fapr_fast.data.masks import load_truth
from fapr_fast.data.predictions import with_predictions
from fapr_fast.data.probability import load_prediction
from fapr_fast.data.sources import read_cases
from fapr_fast.data.spacing import spacing_of
from fapr_fast.data.splits import assign_splits, require_trainable
from fapr_fast.data.table import spreadsheet_text

__all__ = [
    "SPLITS",
    "Case",
    "Split",
    "assign_splits",
    "image_size",
    "load_image",
    "load_prediction",
    "load_truth",
    "overlay",
    "phantoms",
    "read_cases",
    "require_trainable",
    "spacing_of",
    "spreadsheet_text",
    "with_predictions",
]

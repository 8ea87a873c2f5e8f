"""Training: `fit` for a repair or a baseline, `train_base` for a segmentation model."""

from fapr_fast.training.base_network import train_base
from fapr_fast.training.procedure import fit
from fapr_fast.training.recipe import Recipe, read_settings
from fapr_fast.training.verdict import Report

__all__ = ["Recipe", "Report", "fit", "read_settings", "train_base"]

"""The repair network."""

from fapr_fast.repair.specialists.architecture import PRESETS, Architecture
from fapr_fast.repair.specialists.losses import LossSettings, corrupt_priors, gross_miss, repair_losses
from fapr_fast.repair.specialists.repair import Repair, RepairResult, Step

__all__ = [
    "PRESETS",
    "Architecture",
    "LossSettings",
    "Repair",
    "RepairResult",
    "Step",
    "corrupt_priors",
    "gross_miss",
    "repair_losses",
]

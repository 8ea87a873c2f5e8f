"""The repair network."""

from fapr_fast.repair.specialists.architecture import PRESETS, Architecture
from fapr_fast.repair.specialists.repair import Repair, RepairResult, Step

__all__ = ["PRESETS", "Architecture", "Repair", "RepairResult", "Step"]

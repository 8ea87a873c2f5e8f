"""The repair network."""

from fapr_fast.repair.architecture import PRESETS, Architecture
from fapr_fast.repair.repair import Repair, RepairResult, Step

__all__ = ["PRESETS", "Architecture", "Repair", "RepairResult", "Step"]

"""Frozen segmentors: anything that gives a probability map and a feature pyramid."""

from fapr_fast.bases.attached import AttachedBase, attach
from fapr_fast.bases.base import Base, BaseOutput
from fapr_fast.bases.networks.folder import ARCHITECTURES, Network, build_network, save_network
from fapr_fast.bases.networks.ukan import UKAN
from fapr_fast.bases.predictions import PredictionsBase
from fapr_fast.bases.storage import open_base, restore_base, store_base

__all__ = [
    "ARCHITECTURES",
    "UKAN",
    "AttachedBase",
    "Base",
    "BaseOutput",
    "Network",
    "PredictionsBase",
    "attach",
    "build_network",
    "open_base",
    "restore_base",
    "save_network",
    "store_base",
]

"""Fast failure-aware repair of a frozen segmentation model's masks."""

import importlib
from typing import TYPE_CHECKING, Any

from fapr_fast import ops
from fapr_fast.ops.backends import reference
from fapr_fast.repair import Architecture, Repair

if TYPE_CHECKING:
    from fapr_fast import audit, baselines, bases, cost, data, metrics
    from fapr_fast.bases import attach
    from fapr_fast.data import read_cases
    from fapr_fast.readers import ready
    from fapr_fast.repair.fapr import FAPR
    from fapr_fast.runs import load
    from fapr_fast.training import fit

__version__ = "0.1.0"
__all__ = [
    "FAPR",
    "Architecture",
    "Repair",
    "attach",
    "audit",
    "baselines",
    "bases",
    "cost",
    "data",
    "fit",
    "load",
    "metrics",
    "ops",
    "read_cases",
    "ready",
    "reference",
]

_HOME_OF = {
    "FAPR": "repair.fapr",
    "attach": "bases",
    "fit": "training",
    "load": "runs",
    "read_cases": "data",
    "ready": "readers",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that someone who wants one op does not wait for the rest.
    if name in _HOME_OF:
        return getattr(importlib.import_module(f"{__name__}.{_HOME_OF[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""Finding what an installation brings, in a checkout too."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

_ROOT = Path(__file__).parents[2]
if importlib.util.find_spec("fapr_kernels") is None and (_ROOT / "kernels" / "fapr_kernels").is_dir():
    sys.path.append(str(_ROOT / "kernels"))


def extension(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"fapr_fast.{name}")
    except ModuleNotFoundError:
        commands = "`python setup.py build_ext --inplace` or `pip install -e .`"
        raise ImportError(f"fapr_fast's C++ code is not built: run {commands} in {_ROOT}") from None

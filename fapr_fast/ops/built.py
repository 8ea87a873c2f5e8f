"""Finding what an installation brings, in a checkout too."""

import ctypes
import importlib.metadata
import importlib.util
import json
import sys
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import torch

_ROOT = Path(__file__).parents[2]
_IS_CHECKOUT = (_ROOT / "kernels" / "fapr_kernels").is_dir()
if _IS_CHECKOUT and importlib.util.find_spec("fapr_kernels") is None:
    sys.path.append(str(_ROOT / "kernels"))

NO_EXTENSION = (
    "the C++ code could not be built when fapr_fast was installed "
    "(to see why, install it again with FAPR_REQUIRE_BUILD=1 and --no-cache-dir)"
)


def _was_installed() -> bool:
    """Whether pip has tried to build this copy: it is no checkout, or one that is installed in editable mode."""
    records = (found.read_text("direct_url.json") for found in importlib.metadata.distributions(name="fapr_fast"))
    origins = [json.loads(record) for record in records if record]
    editable = [origin["url"] for origin in origins if origin.get("dir_info", {}).get("editable")]
    return not _IS_CHECKOUT or _ROOT.as_uri() in editable


LACKS_EXTENSION = importlib.util.find_spec("fapr_fast._masks_cpu") is None and _was_installed()


class _Missing(ModuleType):
    """Stands in for a module that is not built, so that only the call of a kernel fails."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # which tools probe for
            raise AttributeError(name)
        commands = "`python setup.py build_ext --inplace` or `pip install -e .`"
        unbuilt = f"fapr_fast's C++ code is not built: run {commands} in {_ROOT}"
        raise ImportError(NO_EXTENSION if LACKS_EXTENSION else unbuilt)


def extension(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"fapr_fast.{name}")
    except ModuleNotFoundError:
        return _Missing(name)


def pool_functions() -> list[int]:
    """For csrc/pool.h, the addresses of PyTorch's `torch_parallel_for`, and of its `omp_set_num_threads` or 0."""
    if sys.platform == "win32":  # which, unlike other systems, does not search a library's dependencies
        core, intel = ctypes.CDLL("torch_cpu.dll"), Path(torch.__file__).parent / "lib" / "libiomp5md.dll"
        openmp = ctypes.CDLL(str(intel)) if intel.exists() else core
    else:
        core = openmp = ctypes.CDLL(torch._C.__file__)
    functions = core.torch_parallel_for, getattr(openmp, "omp_set_num_threads", 0)
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]

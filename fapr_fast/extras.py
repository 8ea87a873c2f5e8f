"""Optional dependencies, each named with the extra that installs it."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import ModuleType

EXTRA_OF = {
    "av": "video",
    "diffusers": "segrefiner",
    "fvcore": "cost",
    "jinja2": "audit",
    "monai": "models",
    "nibabel": "volumes",
    "nrrd": "volumes",
    "onnx": "onnx",
    "onnxruntime": "onnx",
    "onnxscript": "export",
    "openvino": "openvino",
    "pandas": "audit",
    "psutil": "cost",
    "pydicom": "dicom",
    "segmentation_models_pytorch": "models",
    "tabulate": "cost",
    "transformers": "transformers",
}


def require(module: str) -> ModuleType:
    """Import an optional module, or say how to install it."""
    package = module.partition(".")[0]
    try:
        with _without_telemetry() if package in ("onnxruntime", "openvino") else nullcontext():
            return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        command = f'pip install ".[{EXTRA_OF[package]}]"'
        raise ImportError(f"{package} is not installed: run {command} in the fapr_fast checkout") from None


@contextmanager
def _without_telemetry() -> Iterator[None]:
    """Both runtimes would report their use over the network, from the moment that they are imported."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    loaded = "openvino_telemetry" in sys.modules
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if not loaded:
            sys.modules.pop("openvino_telemetry", None)

"""Optional dependencies, each named with the extra that installs it."""

import importlib
from types import ModuleType

EXTRA_OF = {
    "diffusers": "segrefiner",
    "fvcore": "cost",
    "jinja2": "audit",
    "monai": "models",
    "onnx": "export",
    "onnxruntime": "export",
    "onnxscript": "export",
    "pandas": "audit",
    "pydicom": "dicom",
    "segmentation_models_pytorch": "models",
    "tabulate": "cost",
}


def require(module: str) -> ModuleType:
    """Import an optional module, or say how to install it."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        command = f'pip install ".[{EXTRA_OF[package]}]"'
        raise ImportError(f"{package} is not installed: run {command} in the fapr_fast checkout") from None

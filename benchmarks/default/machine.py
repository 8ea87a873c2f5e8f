import importlib.metadata

import cpuinfo
import torch

from fapr_fast.ops.frozen.native import BUILD

LIBRARIES = ("torch", "onnxruntime", "openvino", "nncf")


def describe_machine():
    cpu, versions = cpuinfo.get_cpu_info(), (f"{name} {importlib.metadata.version(name)}" for name in LIBRARIES)
    return (
        f"{cpu['brand_raw']} (family {cpu['family']}, model {cpu['model']}), {torch.get_num_threads()} threads, "
        f"`{BUILD}` build; {', '.join(versions)}"
    )

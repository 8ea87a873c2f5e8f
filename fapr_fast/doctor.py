"""Which back end runs each op on this machine, why, and whether it gives the right answer."""

import importlib.util
import platform
import warnings
from typing import NamedTuple

import torch

from fapr_fast import ops
from fapr_fast.ops import backends, mask_extension, trials

_ROW = "{:17} {:7} {:11} {:7} {}"
HEADER = _ROW.format("op", "device", "back end", "check", "why")
_MASK_OPS = ("corrupt", "descriptors", "largest_component", "plan")


class Finding(NamedTuple):
    op: str
    device: str
    backend: str
    reason: str
    problem: str | None  # None if the op ran, and agreed with its definition

    def __str__(self) -> str:
        outcome = "ok" if self.problem is None else "FAILED"
        return _ROW.format(self.op, self.device, self.backend, outcome, self.problem or self.reason)


def describe_machine() -> list[str]:
    triton = importlib.util.find_spec("triton") and importlib.import_module("triton").__version__
    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_name()
    else:
        gpu = "none that PyTorch can use" if torch.version.cuda else "this PyTorch was built without CUDA"
    return [
        f"Python {platform.python_version()}, PyTorch {torch.__version__}, Triton {triton or 'not installed'}",
        f"CPU: {platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} thread(s)",
        f"GPU: {gpu}",
        f"CUDA extension: {'built' if mask_extension.has_cuda_module() else mask_extension.NOT_BUILT}",
    ]


def examine() -> list[Finding]:
    """Try the public ops on the CPU, and every kernel on each GPU."""
    findings = []
    for device in torch.device("cpu"), *(torch.device("cuda", index) for index in range(torch.cuda.device_count())):
        for op in ops.__all__ if device.type == "cpu" else trials.CALLS:
            backend, reason = mask_extension.choose(device) if op in _MASK_OPS else backends.choose_for(device)
            # The finding already says if a slower back end runs. `route` has a kernel only without gradients.
            with warnings.catch_warnings(action="ignore"):
                problem = trials.failure.__wrapped__(op, device, torch.float32, None, op != "route")
            findings.append(Finding(op, str(device), backend, reason, problem))
    return findings

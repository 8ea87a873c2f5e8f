"""Which back end runs each op on this machine, why, and whether it gives the right answer."""

import importlib.util
import platform
import warnings
from typing import NamedTuple

import torch

from fapr_fast import ops, runs
from fapr_fast.ops import backends, mask_extension, trials
from fapr_fast.ops.built import LACKS_EXTENSION
from fapr_fast.ops.frozen import native
from fapr_fast.training.verdict import Report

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
        f"Low precision: {_low_precision()}",
        f"GPU: {gpu}",
        f"CUDA extension: {'built' if mask_extension.has_cuda_module() else mask_extension.NOT_BUILT}",
    ]


def _low_precision() -> str:
    if not native.HAS_LOW_PRECISION:
        cause = "the C++ code is not built" if LACKS_EXTENSION else "its kernels are for x86-64"
        return f"none, because {cause}: every run stays in FP32 here"
    return f"integer products, in the {native.BUILD} build of the frozen layers"


def describe_run(folder: str) -> list[str]:
    """The shortcuts that a run takes here by default. Its base is not opened, so it may be the user's own code."""
    report = runs.read_report(folder, Report)
    if not report.accepted:
        precision = "FP32, because the repair was rejected, and the run gives the base's masks"
    elif report.agreement is None:
        precision = "FP32, because fit did not try low precision"
    else:
        used = "low on this CPU" if native.HAS_LOW_PRECISION else "FP32 here, and low on a CPU that has it"
        agreement = f"in low precision, validation masks agreed with FP32's at Dice {100 * report.agreement:.2f}"
        precision = f"{used if report.faithful else 'FP32'} ({agreement})"
    routed = f"{report.routed_rate:.0%} of the {report.cases} validation scans went to the repair"
    return [f"Run's precision: {precision}", f"Run's routed share: {routed}"]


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

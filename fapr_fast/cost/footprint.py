"""Latency and peak memory, each module in a fresh process so that none inherits another's heap or caches."""

import inspect
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import nn

from fapr_fast.bases.storage import user_modules

MODES = ("default", "plain", "compiled")
TF32_SWITCHES = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]


class Latency(NamedTuple):
    """Milliseconds a call."""

    median: float
    p10: float
    p90: float
    calls: int


class Memory(NamedTuple):
    """Bytes taken from the system: resident memory on the CPU, reserved memory on a GPU."""

    weights: int  # parameters and buffers
    kept: int  # left behind by the first call: native buffers, caches, CUDA graphs, libraries, the compiler
    working: int  # the most that the later calls add to that

    @property
    def peak(self) -> int:
        return self.weights + self.kept + self.working


class Footprint(NamedTuple):
    latency: Latency
    memory: Memory


def measure_footprint(module: nn.Module, *inputs: Any, mode: str = "default", seconds: float = 2.0) -> Footprint:
    """Call `module(*inputs)` in eval mode: once to warm up, then for `seconds`, and at least once.

    `mode` "plain" runs under `reference()`, and "compiled" after `module.compile()`, with frozen weights.
    """
    check_options(mode, seconds)
    paths = list(sys.path)
    for source in user_modules():
        # The classes in a base's own file travel whole, and those of its neighbours are imported from its folder.
        cloudpickle.register_pickle_by_value(source)
        paths.insert(0, str(Path(inspect.getfile(source)).parent))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "TORCHINDUCTOR_FREEZING": "1"}
    settings = {"mode": mode, "seconds": seconds, "threads": torch.get_num_threads()}
    settings["tf32"] = [switch.fp32_precision for switch in TF32_SWITCHES]
    with tempfile.TemporaryDirectory() as folder:
        job, result = Path(folder, "job.pt"), Path(folder, "result.json")
        # cloudpickle also carries classes that were defined in a script or a notebook.
        torch.save({"module": module, "inputs": inputs, **settings}, job, pickle_module=cloudpickle)
        command = [sys.executable, "-P", "-m", "fapr_fast.cost.worker", str(job), str(result)]
        process = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True)
        if process.returncode:
            cause = process.stderr.strip().rpartition("\n")[2] or f"exit status {process.returncode}"
            error = ChildProcessError(f"the process that measures {type(module).__name__} failed: {cause}")
            error.add_note(process.stderr)
            raise error
        sys.stderr.write(process.stderr)
        latency, memory = json.loads(result.read_text())
    return Footprint(Latency(*latency), Memory(*memory))


def check_options(mode: str, seconds: float) -> None:
    if mode not in MODES:
        raise ValueError(f"unknown mode {mode!r}: choose from {', '.join(MODES)}")
    if not 0 <= seconds <= 3600:
        raise ValueError(f"seconds must lie between 0 and 3600, got {seconds}")

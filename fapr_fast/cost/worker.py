"""The fresh process behind `measure_footprint`."""

import ctypes
import gc
import json
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fapr_fast.cost.footprint import TF32_SWITCHES, Footprint, Latency, Memory
from fapr_fast.extras import require
from fapr_fast.ops.backends import reference


class HostMeter:
    """Reads Linux's own accounts, which see every allocator. Pages of program files are left out."""

    def wait(self) -> None:
        pass

    def settle(self) -> int:
        """Give back what is free, restart the peak, and return what is still held."""
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        return self._status("RssAnon")

    def peak(self) -> int:
        return self._status("VmHWM") - self._status("RssFile") - self._status("RssShmem")

    @staticmethod
    def _status(field: str) -> int:
        return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


class SamplingMeter(HostMeter):
    """Other systems cannot restart their peak, so a thread watches the resident memory. It may miss a brief peak."""

    def __init__(self) -> None:
        self.process, self.most, self.watching = require("psutil").Process(), 0, True
        threading.Thread(target=self._watch, daemon=True).start()

    def settle(self) -> int:
        gc.collect()
        self.most = resting = self.process.memory_info().rss
        return resting

    def peak(self) -> int:
        return self.most

    def _watch(self) -> None:
        while self.watching:
            resident = self.process.memory_info().rss
            self.most = max(self.most, resident)
            time.sleep(0.002)


class CudaMeter:
    """Reads reserved memory: unlike allocated memory, it holds what a CUDA graph uses as it replays."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)

    def settle(self) -> int:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.device)
        return torch.cuda.memory_reserved(self.device)

    def peak(self) -> int:
        return torch.cuda.max_memory_reserved(self.device)


def time_calls(call: Callable[[], Any], wait: Callable[[], None], seconds: float) -> Latency:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        wait()
        times.append(1e3 * (time.perf_counter() - start))
    median, p10, p90 = np.percentile(times, [50, 10, 90]).tolist()
    return Latency(median, p10, p90, len(times))


@torch.no_grad()
def run(
    module: nn.Module, inputs: tuple[Any, ...], mode: str, seconds: float, threads: int, tf32: list[str]
) -> Footprint:
    torch.set_num_threads(threads)
    for switch, precision in zip(TF32_SWITCHES, tf32, strict=True):
        switch.fp32_precision = precision
    weights = [*module.eval().parameters(), *module.buffers()]
    gpus = [leaf.device for leaf in tree_leaves((inputs, weights)) if isinstance(leaf, Tensor) and leaf.is_cuda]
    meter = CudaMeter(gpus[0]) if gpus else HostMeter() if sys.platform == "linux" else SamplingMeter()
    if mode == "compiled":
        module.compile()
    with reference() if mode == "plain" else nullcontext():
        before = meter.settle()
        module(*inputs)
        meter.wait()
        resting = meter.settle()
        latency = time_calls(lambda: module(*inputs), meter.wait, seconds)
        working = meter.peak() - resting
    stored = sum(tensor.nbytes for tensor in weights)
    return Footprint(latency, Memory(stored, max(0, resting - before), max(0, working)))


if __name__ == "__main__":
    # The job is a pickle that the parent has just written to a private folder.
    Path(sys.argv[2]).write_text(json.dumps(run(**torch.load(sys.argv[1], weights_only=False))))

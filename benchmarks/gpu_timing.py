"""How the GPU check measures."""

import fcntl
import functools
import importlib.metadata
import json
import statistics
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_cases import Contender, Job, Setting

ROUNDS, ROUND_SECONDS, CALLS_IN_GRAPH = 7, 0.015, 10


def synchronise() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def seconds_per_call(call: Callable[[], Any], calls: int = 1) -> float:
    synchronise()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    synchronise()
    return (time.perf_counter() - start) / calls


def rounds(call: Callable[[], Any]) -> list[float]:
    """Wall-clock seconds a call, in each of several runs of calls. The first run warms up."""
    calls = max(2, round(ROUND_SECONDS / seconds_per_call(call, 3)))
    return [seconds_per_call(call, calls) for _ in range(ROUNDS + 1)][1:]


def device_seconds(call: Callable[[], Any]) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS_IN_GRAPH):
            call()
    return statistics.median(rounds(graph.replay)) / CALLS_IN_GRAPH


@functools.cache
def copy_seconds(moved: int) -> float:
    source = torch.rand(moved // 8, device="cuda")
    return device_seconds(functools.partial(torch.mul, source, 1, out=source.clone()))


def matmul_rates() -> dict[str, float]:
    """Operations a second in a large matrix product."""
    rates = {}
    for mode in ("bf16", "tf32", "fp32"):
        torch.backends.cuda.matmul.allow_tf32 = mode == "tf32"
        a = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16 if mode == "bf16" else torch.float32)
        rates[mode] = 2 * 4096**3 / min(rounds(functools.partial(torch.mm, a, a.T)))
    return rates


def warm_up(contender: Contender) -> dict[str, Any]:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = contender.tf32
    for _ in range(4):
        contender.call()
    difference = contender.call().detach()[:1].double() - contender.expected
    error = float(difference.norm() / contender.expected.norm())
    return {"workload": contender.workload, "contender": contender.name, "error": error}


def reserved_bytes() -> int:
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def measure(contender: Contender) -> dict[str, Any]:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = contender.tf32
    times = rounds(contender.call)
    row = {"seconds": statistics.median(times), "least": min(times), "most": max(times), "flops": contender.floor_flops}
    if not torch.cuda.is_initialized():
        return row
    row["latency_seconds"] = statistics.median(seconds_per_call(contender.call) for _ in range(5))
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    contender.call()
    row["peak_bytes"] = torch.cuda.max_memory_allocated() - held - contender.result_bytes
    if contender.captured:
        row |= {"device_seconds": device_seconds(contender.call), "floor_seconds": copy_seconds(contender.floor_bytes)}
    return row


def launches(call: Callable[[], Any]) -> list[tuple[str, float]]:
    """Each kernel of one call, in order, with its microseconds."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        synchronise()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return [(event.name[:48], round(event.device_time, 1)) for event in events if event.device_type.name == "CUDA"]


def describe(setting: Setting) -> dict[str, Any]:
    on_gpu = setting.device == "cuda"
    versions = {name: importlib.metadata.version(name) for name in ("torch", "triton")[: 1 + on_gpu]}
    return {
        "device": torch.cuda.get_device_name() if on_gpu else "CPU, toy size",
        "versions": versions | {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()},
        "setting": repr(setting),
        "matmul_flops_per_second": matmul_rates() if on_gpu else {},
    }


def append(path: Path, row: dict[str, Any]) -> None:
    with path.open("a") as file:
        print(json.dumps(row), file=file)
    print({key: value for key, value in row.items() if key != "launches"}, flush=True)


class Turn:
    """Jobs compile side by side, but take turns on the GPU wherever they choose a kernel by its time."""

    def __init__(self, lock: Path) -> None:
        from torch._inductor.runtime.benchmarking import benchmarker

        self.lock, self.held = lock.open("a"), False  # a job that crashes lets go of a file's lock
        self.time_a_choice, benchmarker.benchmark_gpu = benchmarker.benchmark_gpu, self.time_in_turn
        torch._dynamo.on_compile_start(lambda _: self.hold(False))
        torch._dynamo.on_compile_end(lambda _: self.hold(True))

    def hold(self, held: bool) -> None:
        fcntl.flock(self.lock, fcntl.LOCK_EX if held else fcntl.LOCK_UN)
        self.held = held

    def time_in_turn(self, *args: Any, **kwargs: Any) -> Any:
        before = self.held
        self.hold(True)
        try:
            return self.time_a_choice(*args, **kwargs)
        finally:
            self.hold(before)


def work(job: Job, path: Path, compile_threads: int, parent: Connection) -> None:
    """Prepare the job's contenders, and measure them once the parent says that nothing else runs."""
    # A kernel that falls back would otherwise be timed as its definition.
    warnings.filterwarnings("error", "fapr_fast: (running the slower|GPU masks)")
    torch.backends.cudnn.benchmark = True
    turn, prepared = Turn(path), []
    torch._inductor.config.compile_threads = compile_threads
    for contender in job():
        on_gpu = torch.cuda.is_initialized()
        before = reserved_bytes() if on_gpu else 0
        try:
            turn.hold(contender.searches)
            row = warm_up(contender)
        finally:
            turn.hold(False)
        prepared.append((contender, row | ({"retained_bytes": reserved_bytes() - before} if on_gpu else {})))
    parent.send("ready")
    parent.recv()
    rows = [row | measure(contender) for contender, row in prepared]
    # The profiler slows what follows it, so it comes last.
    for (contender, _), row in zip(prepared, rows, strict=True):
        append(path, row | ({"launches": launches(contender.call)} if on_gpu and contender.profiled else {}))
    parent.send("done")

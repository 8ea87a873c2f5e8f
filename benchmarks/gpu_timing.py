"""How the GPU check measures. Many processes prepare at once; then each has the device to itself in turn."""

import functools
import statistics
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.gpu_cases import Contender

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
    torch.backends.cudnn.allow_tf32 = contender.tf32
    first = seconds_per_call(contender.call)
    for _ in range(3):
        contender.call()
    difference = contender.call().detach()[:1].double() - contender.expected
    error = float(difference.norm() / contender.expected.norm())
    return {"workload": contender.workload, "contender": contender.name, "first_call_seconds": first, "error": error}


def reserved_bytes() -> int:
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def measure(contender: Contender) -> dict[str, Any]:
    torch.backends.cudnn.allow_tf32 = contender.tf32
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


def work(job: Callable[[], Iterator[Contender]], parent: Connection) -> None:
    """Answers the parent at the end of each of three steps: prepare, time, profile."""
    try:
        torch.backends.cudnn.benchmark = True
        contenders, rows = list(job()), []
        on_gpu = torch.cuda.is_initialized()
        for contender in contenders:
            before = reserved_bytes() if on_gpu else 0
            rows.append(warm_up(contender) | ({"retained_bytes": reserved_bytes() - before} if on_gpu else {}))
        parent.send([])
        parent.recv()
        for contender, row in zip(contenders, rows, strict=True):
            row |= measure(contender)
        parent.send(rows)
        parent.recv()
        for contender, row in zip(contenders, rows, strict=True):
            if on_gpu and contender.name == ("fapr_fast" if contender.floor_bytes else "fapr_fast compiled"):
                row["launches"] = launches(contender.call)
        parent.send(rows)
    except Exception:
        parent.send(traceback.format_exc())

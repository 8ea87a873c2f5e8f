import importlib.metadata
import time

import pytest
import torch

import benchmarks.peers  # noqa: F401  (turns the peers' telemetry off before anything imports them)
from fapr_fast.ops.cpu.native import INSTRUCTION_SET

LIBRARIES = ("torch", "onnxruntime", "openvino", "opencv-python-headless", "kornia", "scipy", "monai")


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info.pop("node")
    machine_info["threads"] = torch.get_num_threads()
    machine_info["instruction_set"] = INSTRUCTION_SET
    machine_info["versions"] = {library: importlib.metadata.version(library) for library in LIBRARIES}


def pytest_benchmark_update_json(config, benchmarks, output_json):
    # The quartiles stay; the time of every round would make results too large to commit.
    for result in output_json["benchmarks"]:
        result["stats"].pop("data", None)


@pytest.fixture
def measure(benchmark):
    """Times the function that `build` returns for about a second, and returns its first result."""

    def run(group, implementation, build, **extra):
        start = time.perf_counter()
        function = build()
        result = function()
        built = time.perf_counter()
        benchmark.group = group
        benchmark.extra_info.update(extra, implementation=implementation, first_result_seconds=built - start)
        function()
        rounds = min(max(round(1 / (time.perf_counter() - built)), 3), 2000)
        benchmark.pedantic(function, rounds=rounds, warmup_rounds=rounds // 5)
        return result

    return run

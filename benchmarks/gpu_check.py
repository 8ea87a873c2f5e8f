"""Test or time the library on a GPU, offline, from a bare checkout. Either call first builds what is missing.

    python benchmarks/gpu_check.py OUT tests      writes OUT/tests.log
    python benchmarks/gpu_check.py OUT timings    adds each row to OUT/gpu.jsonl as it is measured

Jobs compile side by side, and are then timed one at a time. A repeated call skips those that are done.
"""

import argparse
import multiprocessing
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
TESTS = [
    "tests/gpu/test_on_gpu.py",
    "tests/repair/test_repair.py",
    "tests/ops",
    "tests/masks",
    "tests/training/test_on_a_gpu.py",
    "tests/cost/test_footprint.py",
]
CORES = len(os.sched_getaffinity(0))
SECONDS_TO_TIME = 60
MODELS = (("paper", "ukan"), ("compact", "resnet"))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("part", nargs="?", choices=["tests", "timings"], help="by default one after the other")
    parser.add_argument("--toy", action="store_true", help="the same steps on a CPU at toy size, with no build")
    parser.add_argument("--only", default="", help="time only the jobs whose names match, such as 'default|ours'")
    parser.add_argument("--modes", nargs="+", default=["training", "tf32", "bf16"], help="of these and fp32 (TF32 off)")
    parser.add_argument("--side", type=int, default=256, help="of the images, a multiple of 32")
    parser.add_argument("--coordinate-descent", action="store_true", help="the peer's slowest tuning step")
    parser.add_argument("--limit", type=float, default=420, help="seconds for a job to compile")
    parser.add_argument("--at-once", type=int, default=CORES, help="jobs that compile side by side, in 3 GB each")
    return parser.parse_args()


def logged(command: list[str], log: Path, **environment: str) -> bool:
    with log.open("w") as file:
        options = {"cwd": ROOT, "env": os.environ | environment, "stdout": file, "stderr": file}
        status = subprocess.call([sys.executable, "-u", *command], **options)
    print(f"{log}: {log.read_text().splitlines()[-1]}")
    return status == 0


def run_tests(arguments: argparse.Namespace) -> bool:
    workers = ["-n", str(CORES), "--dist", "worksteal"]
    tests = ["tests/ops/test_gated_update.py"] if arguments.toy else [*TESTS, *workers]
    options = ["-v", "-rfE", "--tb=short", "--durations=10", "--continue-on-collection-errors"]
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return logged(
        ["-m", "pytest", *options, *tests], arguments.out / "tests.log", OMP_NUM_THREADS="1", PYTHONPATH=paths
    )


def chosen_jobs(arguments: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    from benchmarks import gpu_cases

    if arguments.toy:
        setting = gpu_cases.Setting("cpu", 32, (1,), (("compact", "ukan"),), {"backend": "eager"})
        modes, only = ["tf32"], "ours|corrupt"
    else:
        options = {"max_autotune": True, "triton.cudagraphs": True}
        options["coordinate_descent_tuning"] = arguments.coordinate_descent
        setting = gpu_cases.Setting("cuda", arguments.side, (1, 16), MODELS, {"options": options, "dynamic": False})
        modes, only = arguments.modes, arguments.only
    return setting, {name: job for name, job in gpu_cases.jobs(setting, modes).items() if re.search(only, name)}


def run_timings(arguments: argparse.Namespace) -> bool:
    from benchmarks import gpu_report, gpu_timing

    (setting, jobs), path = chosen_jobs(arguments), arguments.out / "gpu.jsonl"
    rows = gpu_report.read(path) if path.exists() else []
    if rows and rows[0]["setting"] != repr(setting):
        sys.exit(f"gpu_check: {path} was measured with other options: choose another folder")
    if not rows:
        gpu_timing.append(path, gpu_timing.describe(setting))
    due = [(name, job) for name, job in jobs.items() if {"job": name, "outcome": "done"} not in rows]
    waves = [dict(due[start : start + arguments.at_once]) for start in range(0, len(due), arguments.at_once)]
    passed = [run_wave(wave, path, arguments.limit) for wave in waves]
    print(gpu_report.tables(gpu_report.read(path)))
    return all(passed)


def run_wave(jobs: dict[str, Any], path: Path, limit: float) -> bool:
    """Each job has a process of its own, so that its crash, memory and compiled code never reach another."""
    from benchmarks import gpu_timing

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "sympy"])
    threads, started, deadline = max(1, CORES // len(jobs)), {}, time.monotonic() + limit
    for name, job in jobs.items():
        ours, theirs = context.Pipe()
        (process := context.Process(target=gpu_timing.work, args=(job, path, threads, theirs))).start()
        theirs.close()
        started[name] = process, ours
    ready = {name for name, (_, pipe) in started.items() if answers(pipe, deadline - time.monotonic())}
    for name in started.keys() - ready:
        started[name][0].kill()
    outcomes = [time_alone(name, *started[name], name in ready, path) for name in started]
    return all(outcomes)


def time_alone(name: str, process: Any, pipe: Connection, ready: bool, path: Path) -> bool:
    from benchmarks import gpu_timing

    with suppress(BrokenPipeError):
        pipe.send("go")
    done = ready and answers(pipe, SECONDS_TO_TIME)
    process.kill()
    process.join()
    gpu_timing.append(path, {"job": name, "outcome": "done" if done else "failed"})
    return done


def answers(pipe: Connection, seconds: float) -> bool:
    with suppress(EOFError):
        return pipe.poll(max(seconds, 0)) and bool(pipe.recv())
    return False


def main() -> bool:
    import torch

    arguments = parse_arguments()
    if not arguments.toy and not torch.cuda.is_available():
        sys.exit("gpu_check: PyTorch sees no GPU; --toy runs on a CPU")
    arguments.out.mkdir(parents=True, exist_ok=True)
    sys.path[0] = str(ROOT)
    built = arguments.toy or any(ROOT.glob("fapr_fast/_masks_cuda*.so"))
    build = {"CUDAARCHS": "native", "PIP_IGNORE_REQUIRES_PYTHON": "1"}
    if not (built or logged(["setup.py", "build_ext", "--inplace"], arguments.out / "build.log", **build)):
        return False
    tested = arguments.part == "timings" or run_tests(arguments)
    return (arguments.part == "tests" or run_timings(arguments)) and tested


if __name__ == "__main__":
    sys.exit(not main())

"""Build, test and time the library on a GPU, offline, from a bare checkout.

    python benchmarks/gpu_check.py OUT          writes OUT/gpu.json, OUT/build.log and OUT/tests.log
    python benchmarks/gpu_check.py OUT --toy    the same steps on a CPU at toy size, with the installed extension

A failure in one step does not stop the others; the exit status tells whether all went well.
"""

import argparse
import importlib.metadata
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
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
MODELS = (("paper", "ukan"), ("compact", "resnet"))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--only", default="", help="time only the jobs whose names match, such as 'ours|ops'")
    parser.add_argument("--modes", nargs="+", default=["training", "tf32", "bf16"], help="of these and fp32 (TF32 off)")
    parser.add_argument("--side", type=int, default=256, help="of the images, a multiple of 32")
    parser.add_argument("--coordinate-descent", action="store_true", help="the peer's slowest tuning step")
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--limit", type=float, default=360, help="seconds for building, testing and compiling")
    return parser.parse_args()


def logged(command: list[Any], log: Path, **environment: str) -> subprocess.Popen[bytes]:
    with log.open("w") as file:
        return subprocess.Popen(
            [sys.executable, "-m", *map(str, command)], cwd=ROOT, env=os.environ | environment, stdout=file, stderr=file
        )


def finish(process: subprocess.Popen[bytes], deadline: float) -> bool:
    try:
        return process.wait(max(0, deadline - time.monotonic())) == 0
    except subprocess.TimeoutExpired:
        process.terminate()
        return False


def build(log: Path, deadline: float) -> bool:
    """Compile the extension modules for this machine's GPU and put them beside the sources."""
    with tempfile.TemporaryDirectory() as site:
        pip = ["pip", "install", "--no-build-isolation", "--no-deps", "--no-index", "--target", site, ROOT]
        built = finish(logged(pip, log, CUDAARCHS="native"), deadline)
        for module in Path(site).glob("fapr_fast/*.so"):
            (ROOT / "fapr_fast" / module.name).unlink(missing_ok=True)
            (ROOT / "fapr_fast" / module.name).write_bytes(module.read_bytes())
    return built


class Workers:
    """One process a job, each stepped through `gpu_timing.work`."""

    def __init__(self) -> None:
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(["torch", "sympy"])
        self.running: dict[str, tuple[Any, Any]] = {}
        self.rows: dict[str, list[dict[str, Any]]] = {}
        self.failures: dict[str, str] = {}

    def start(self, jobs: dict[str, Any]) -> None:
        from benchmarks.gpu_timing import work

        for name, job in jobs.items():
            ours, theirs = self.context.Pipe()
            process = self.context.Process(target=work, args=(job, theirs))
            process.start()
            theirs.close()
            self.running[name] = process, ours

    def collect(self, name: str, deadline: float) -> None:
        process, pipe = self.running[name]
        try:
            answer = pipe.recv() if pipe.poll(max(0, deadline - time.monotonic())) else "out of time"
        except EOFError:
            answer = "the process died"
        if isinstance(answer, str):
            self.failures[name] = answer
            process.kill()
            del self.running[name]
        else:
            self.rows[name] = answer

    def step_in_turn(self) -> None:
        for name, (_, pipe) in list(self.running.items()):
            pipe.send(None)
            self.collect(name, time.monotonic() + 300)


def main() -> int:
    arguments, start = parse_arguments(), time.monotonic()
    out, deadline = arguments.out.resolve(), start + arguments.limit
    sys.path[0:1] = paths = [str(ROOT), str(ROOT / "kernels")]
    os.environ["PYTHONPATH"] = os.pathsep.join([*paths, *filter(None, [os.environ.get("PYTHONPATH")])])
    os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}

    import torch

    from benchmarks import gpu_cases, gpu_report, gpu_timing

    if arguments.toy:
        setting = gpu_cases.Setting("cpu", 32, (1,), (("compact", "ukan"),), {"backend": "eager"})
        jobs = gpu_cases.jobs(setting, ["tf32"])
        tests = ["tests/ops/test_gated_update.py"]
    elif torch.cuda.is_available():
        options = {"max_autotune": True, "triton.cudagraphs": True}
        options["coordinate_descent_tuning"] = arguments.coordinate_descent
        setting = gpu_cases.Setting("cuda", arguments.side, (1, 16), MODELS, {"options": options, "dynamic": False})
        jobs = gpu_cases.jobs(setting, arguments.modes)
        tests = [*TESTS, "-n", str(max(1, len(os.sched_getaffinity(0)) // 2)), "--dist", "worksteal"]
    else:
        sys.exit("gpu_check: PyTorch sees no GPU; --toy runs on a CPU")
    out.mkdir(parents=True, exist_ok=True)
    jobs = {name: job for name, job in jobs.items() if re.search(arguments.only, name)}

    # Only the mask ops and the tests wait for the extension.
    workers, passed, took = Workers(), {}, {}
    workers.start({name: job for name, job in jobs.items() if "masks" not in name})
    if not arguments.toy:
        passed["build"], took["build"] = build(out / "build.log", deadline), time.monotonic() - start
    workers.start({name: job for name, job in jobs.items() if "masks" in name})
    if not arguments.skip_tests:
        pytest = logged(
            ["pytest", "-v", "--tb=short", "--durations=10", "--continue-on-collection-errors", *tests],
            out / "tests.log",
        )
        passed["tests"], took["tests"] = finish(pytest, deadline), time.monotonic() - start
    for name in list(workers.running):
        workers.collect(name, deadline)
    took["preparing"] = time.monotonic() - start
    workers.step_in_turn()
    took["timing"] = time.monotonic() - start
    workers.step_in_turn()

    results = {
        "device": "CPU, toy size" if arguments.toy else torch.cuda.get_device_name(),
        "versions": {
            "python": sys.version.split()[0],
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),
        }
        | {name: importlib.metadata.version(name) for name in ("torch", *(() if arguments.toy else ("triton",)))},
        "side": setting.side,
        "peer": setting.compiler,
        "matmul_flops_per_second": {} if arguments.toy else gpu_timing.matmul_rates(),
        "passed": passed | {"timing": not workers.failures},
        "tests": None if arguments.skip_tests else (out / "tests.log").read_text().splitlines()[-1].strip("= "),
        "finished_after_seconds": took | {"all": time.monotonic() - start},
        "failures": workers.failures,
        "rows": [row for rows in workers.rows.values() for row in rows],
    }
    (out / "gpu.json").write_text(json.dumps(results) + "\n")
    print(gpu_report.tables(results))
    for key in ("passed", "tests", "finished_after_seconds"):
        print(f"{key}: {results[key]}")
    for name, failure in workers.failures.items():
        print(f"{name}: {failure.strip().splitlines()[-1]}")
    return 0 if all(results["passed"].values()) else 1


if __name__ == "__main__":
    sys.exit(main())

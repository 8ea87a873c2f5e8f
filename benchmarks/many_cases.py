"""Processor time and peak memory of `fapr check` and `fapr predict` as a folder grows.

python -m benchmarks.many_cases SCRATCH
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import fapr_fast as fapr
from fapr_fast import runs
from fapr_fast.data.phantoms import write_phantoms

COUNTS, SIZE = (100, 1_000, 10_000), 64


def prepare(scratch: Path) -> None:
    """What an earlier call wrote is used again."""
    if not (scratch / "run").exists():
        runs.save(fapr.FAPR(fapr.bases.PredictionsBase(SIZE, widths=(8, 8, 8)), "compact"), scratch / "run")
    for count in COUNTS:
        if not (scratch / str(count)).exists():
            write_phantoms(scratch / str(count), count, SIZE)


def measured(*arguments: object) -> str:
    process = subprocess.Popen([sys.executable, "-m", "fapr_fast", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"fapr {arguments[0]} failed")
    return f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss / 1024:.0f} MiB"  # Linux counts in KiB


if __name__ == "__main__":
    scratch = Path(sys.argv[1])
    prepare(scratch)
    print("| cases | `fapr check` | `fapr predict` |\n|---|---|---|")
    for count in COUNTS:
        cases = scratch / str(count)
        with tempfile.TemporaryDirectory() as out:
            table = cases / "cases.csv"
            predict = measured("predict", scratch / "run", table, "--predictions", cases / "masks", "--out", out)
        print(f"| {count:,} | {measured('check', cases)} | {predict} |", flush=True)

"""The GPU check's results as Markdown tables: `python benchmarks/gpu_report.py gpu.jsonl`."""

import json
import math
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

DEFAULT_COLUMNS = ["default", "eager ms", "torch.compile ms", "default ms", "compiled ms", "speed-up", "error"]
REPAIR_COLUMNS = [
    "Repair", "eager ms", "torch.compile ms", "default ms", "compiled ms", "speed-up", "floor ms", "launches",
    "eager MB", "default MB", "compiled MB",
]  # fmt: skip
OP_COLUMNS = [
    "op", "eager µs", "torch.compile µs", "ours µs", "torch.compile, in a graph", "ours, in a graph", "floor",
    "launches",
]  # fmt: skip


def table(columns: list[str], lines: list[list[Any]]) -> str:
    def cell(value: Any) -> str:
        if isinstance(value, float):
            return "-" if math.isnan(value) else f"{value:.0f}" if value >= 100 else f"{value:#.3g}"
        return str(value)

    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in [columns, ["---"] * len(columns), *sorted(lines)])


def read(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def tables(lines: list[dict[str, Any]]) -> str:
    """The first line describes the machine. Of a row that was measured twice, the later counts."""
    workloads: dict[str, Any] = defaultdict(lambda: defaultdict(lambda: defaultdict(lambda: math.nan)))
    for row in filter(lambda line: "workload" in line, lines):
        workloads[row["workload"]][row["contender"]].update(row)
    defaults, repairs, ops = [], [], []
    for workload, rows in workloads.items():
        eager, peer, ours, compiled = (
            rows[name] for name in ("eager", "torch.compile", "fapr_fast", "fapr_fast compiled")
        )
        times = [1e3 * row["seconds"] for row in (eager, peer, ours, compiled)]
        times.append(min(times[1], times[0]) / times[3])
        if workload.startswith("default"):
            defaults.append([workload.removeprefix("default "), *times, compiled["error"]])
        elif workload.startswith("Repair"):
            mode = workload.split()[3].replace("training", "tf32")
            floor = ours["flops"] / lines[0]["matmul_flops_per_second"].get(mode, math.nan)
            memory = [eager["peak_bytes"], ours["peak_bytes"], compiled["peak_bytes"] + compiled["retained_bytes"]]
            figures = [*times, 1e3 * floor, len(compiled.get("launches", ()))]
            repairs.append([workload.removeprefix("Repair "), *figures, *(size / 1e6 for size in memory)])
        else:
            times = [row["seconds"] for row in (eager, peer, ours)]
            times += [peer["device_seconds"], ours["device_seconds"], ours["floor_seconds"]]
            ops.append([workload, *(1e6 * seconds for seconds in times), len(ours.get("launches", ()))])
    return "\n\n".join(map(table, (DEFAULT_COLUMNS, REPAIR_COLUMNS, OP_COLUMNS), (defaults, repairs, ops)))


if __name__ == "__main__":
    print(tables(read(Path(sys.argv[1]))))

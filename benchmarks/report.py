"""Turns saved pytest-benchmark results into the tables and the chart of docs/performance.md.

python -m benchmarks.report [RESULTS.json ...]

Where files overlap, the later one replaces a whole workload, so a row never mixes two runs.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from tabulate import tabulate

from benchmarks.default import tables as default

ROOT = Path(__file__).resolve().parents[1]
PAGE, CHART = ROOT / "docs/performance.md", ROOT / "docs/performance.svg"
START, END = "<!-- {}: written by {} -->", "<!-- end of {} -->"
OURS = "fapr_fast"
CHARTED = ("Repair, FP32", "Forward and backward", "U-KAN with FAPR, image to mask")
FIRST = (*CHARTED, "Repair, bf16", "Decoders alone", "Peak activation memory")


def read(paths):
    """{work: {workload: {implementation: result}}}, and a description of each machine."""
    works, machines = defaultdict(dict), {}
    for path in paths:
        run, groups = json.loads(path.read_text()), defaultdict(dict)
        machines[describe(run["machine_info"])] = None
        for result in run["benchmarks"]:
            groups[result["group"]][result["extra_info"]["implementation"]] = result["stats"] | result["extra_info"]
        for group, results in groups.items():
            work, _, workload = group.partition(" | ")
            workload += ", AVX-512" * (run["machine_info"]["instruction_set"] == "avx512")
            if OURS in results and len(results) > 1:
                works[work][workload] = results
    order = sorted(works, key=lambda work: FIRST.index(work) if work in FIRST else len(FIRST))
    return {work: works[work] for work in order}, list(machines)


def describe(machine):
    cpu, versions = machine["cpu"], ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        f"{cpu['brand_raw']} (family {cpu['family']}, model {cpu['model']}), {machine['threads']} threads, "
        f"`{machine['instruction_set']}` build. Python {machine['python_version']}, {versions}."
    )


def cost(result):
    return result.get("peak_bytes", result["median"])


def gain(results):
    """How many times less than the best peer our default call takes."""
    return min(cost(result) for name, result in results.items() if not name.startswith(OURS)) / cost(results[OURS])


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def cell(result):
    if "peak_bytes" in result:
        return number(result["peak_bytes"] / 1e6)
    return f"{number(1e3 * result['median'])} ±{50 * result['iqr'] / result['median']:.0f}%"


def row(workload, results):
    ours = results[OURS]
    cells = {"workload": workload}
    cells |= (
        {"share": f"**{1 / gain(results):.2f}**"} if "peak_bytes" in ours else {"speed-up": f"**{gain(results):.1f}x**"}
    )
    if "floor_seconds" in ours:
        cells["over floor"] = f"{ours['median'] / ours['floor_seconds']:.1f}x"
    if "bytes" in ours:
        cells["GB/s"] = f"{ours['bytes'] / ours['median'] / 1e9:.0f}"
    return cells | {name: cell(result) for name, result in results.items()}


def table(rows):
    return tabulate(rows, "keys", "github", missingval="-", disable_numparse=True)


def default_sections(records):
    yield from dict.fromkeys(f"Measured on: {record['machine']}." for record in records)
    yield from ("### Milliseconds a scan", table(default.speed_rows(records)))
    yield from ("### Agreement with the FP32 masks, and change in Dice", table(default.fidelity_rows(records)))
    yield from ("### Memory, in MB", table(default.memory_rows(records)))


def sections(works, machines):
    yield from (f"Measured on: {machine}" for machine in machines)
    for work, workloads in works.items():
        yield f"### {work}"
        yield table([row(workload, results) for workload, results in workloads.items()])
    # Later workloads find the compilers loaded and their caches filled.
    for workload, results in list(works.get(CHARTED[0], {}).items())[:1]:
        yield "### Seconds to the first result, with export and compilation"
        yield table([{"workload": workload} | {name: number(r["first_result_seconds"]) for name, r in results.items()}])


def draw(works, records):
    bars = [
        ("The default repair", workload, default.gain(times, left_out))
        for workload, times, left_out, _ in default.timings(records)
        if workload.endswith(("batch 1", "folder")) and OURS not in left_out
    ]
    bars += [(work, workload, gain(results)) for work in CHARTED for workload, results in works.get(work, {}).items()]
    kinds = dict.fromkeys(bar[0] for bar in bars)
    figure = Figure(figsize=(8, 1.2 + 0.28 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for work in kinds:
        places = [place for place, bar in enumerate(bars) if bar[0] == work]
        axes.bar_label(axes.barh(places, [bars[place][2] for place in places], label=work), fmt="%.1fx", padding=3)
    axes.axvline(2, color="0.3", linestyle="--", linewidth=1)
    axes.set_yticks(range(len(bars)), [workload for _, workload, _ in bars])
    axes.set(xlabel="speed-up over the best peer", ylim=(len(bars) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    save_chart(figure, CHART)


def save_chart(figure, path):
    """As an SVG that changes only when the chart does."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure.savefig(path, metadata={"Date": None})


def replace_section(page, name, parts, writer="benchmarks/report.py"):
    text, start, end = page.read_text(), START.format(name, writer), END.format(name)
    page.write_text("\n\n".join([text.partition(start)[0] + start, *parts, end + text.partition(end)[2]]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="*", type=Path, default=sorted(ROOT.glob("benchmarks/results/cpu-*.json")))
    works, machines = read(parser.parse_args().results)
    records = default.read(ROOT / "benchmarks/results/default")
    replace_section(PAGE, "the default's tables", default_sections(records))
    replace_section(PAGE, "tables", sections(works, machines))
    draw(works, records)


if __name__ == "__main__":
    main()

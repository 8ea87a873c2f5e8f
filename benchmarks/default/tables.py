"""The default repair's part of docs/performance.md, from the records that `python -m benchmarks.default` writes."""

import json
from statistics import median

from fapr_fast.training.trial import LEAST_AGREEMENT, MOST_SHIFT

OURS, EXACT = "fapr_fast", "fapr_fast FP32"


def read(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]


def unfaithful(record):
    fidelity = record["fidelity"]
    return {
        name
        for name, own in fidelity.items()
        if own["agreement"] < 100 * LEAST_AGREEMENT or abs(own["dice"] - fidelity[EXACT]["dice"]) > 100 * MOST_SHIFT
    }


def timings(records):
    """Each workload's name and median times, and the implementations that are unfaithful or exact in it."""
    for record in records:
        # The doors are timed on the first record's model.
        judged = record if "fidelity" in record else records[0]
        for work, rounds in record["milliseconds"].items():
            times = {name: median(own) for name, own in rounds.items()}
            yield f"{record['name']}, {work}", times, unfaithful(judged), times.keys() - judged["fidelity"].keys()


def gain(times, left_out):
    """How many times less than the best faithful peer our default takes."""
    return min(time for name, time in times.items() if name not in {OURS, EXACT, *left_out}) / times[OURS]


def speed_rows(records):
    for workload, times, left_out, exact in timings(records):
        row = {"workload": workload, "speed-up": f"**{gain(times, left_out):.1f}x**"}
        if EXACT in times:
            row["in FP32"] = f"{min(times[name] for name in exact) / times[EXACT]:.1f}x"
        yield row | {name: f"{time:.0f}{' *' * (name in left_out)}" for name, time in times.items()}


def fidelity_rows(records):
    for record in (record for record in records if "fidelity" in record):
        exact = record["fidelity"][EXACT]["dice"]
        yield {"workload": record["name"], "routed": f"{record['routed']['all']:.0%}", "FP32 Dice": f"{exact:.2f}"} | {
            name: f"{own['agreement']:.2f}, {own['dice'] - exact:+.2f}"
            for name, own in record["fidelity"].items()
            if name != EXACT
        }


def memory_rows(records):
    for record in records:
        for batch, results in record.get("memory", {}).items():
            for name, parts in results.items():
                megabytes = {part: f"{size / 1e6:.0f}" for part, size in parts.items()}
                yield {"workload": f"{record['name']}, {batch}", "implementation": name} | megabytes

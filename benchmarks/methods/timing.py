"""Times a study's contenders, from scan to map: python -m benchmarks.methods.timing STUDY"""

import json
import sys
from functools import partial
from pathlib import Path

import torch

from benchmarks.default.__main__ import take_turns
from benchmarks.default.machine import describe_machine
from benchmarks.methods.contenders import contenders
from benchmarks.methods.score import RESULTS, TABLES, held_out
from fapr_fast import data

TIMES = RESULTS / "times.json"
TIMED_TABLES = {"busi": "busi", "ddti": "ddti", "breast": "breast0", "ukan": "ukan"}
SCANS, ROUNDS = 32, 3


def one_by_one(contender, images):
    for image in images:
        contender(image)


@torch.no_grad()
def milliseconds(study: Path, table: str) -> dict[str, list[float]]:
    cases = held_out(study, TABLES[table].scored_on)
    images = [data.load_image(cases[index * len(cases) // SCANS])[None] for index in range(SCANS)]
    found = contenders(study, table, TABLES[table].base)
    jobs = {name: partial(one_by_one, each, images) for name, each in found.items()}
    return take_turns(jobs, SCANS, ROUNDS)


if __name__ == "__main__":
    times = {name: milliseconds(Path(sys.argv[1]), table) for name, table in TIMED_TABLES.items()}
    TIMES.write_text(json.dumps({"machine": describe_machine(), **times}) + "\n")

"""`fapr audit` from start to exit, on 64x64 phantoms with two sets of masks."""

import csv
import os
import subprocess
import sys

import pytest
from PIL import Image

from fapr_fast import ops
from fapr_fast.data import load_truth, read_cases
from fapr_fast.data.phantoms import write_phantoms

DISTINCT = 100


def write_study(folder, count):
    """Few distinct scans under many names: each is still decoded and scored."""
    phantoms = read_cases(write_phantoms(folder / "phantoms", DISTINCT, 64, normal_share=0.1))
    for seed, system in enumerate(("before", "after")):
        (folder / system).mkdir()
        for number, case in enumerate(phantoms):
            mask = ops.corrupt(load_truth(case)[None], seed=2 * number + seed)[0, 0] >= 0.5
            Image.fromarray(mask.numpy()).convert("L").save(folder / system / f"{number}.png")
        for number in range(DISTINCT, count):
            (folder / system / f"{number}.png").hardlink_to(folder / system / f"{number % DISTINCT}.png")
    with (folder / "cases.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["case", "image", "mask", "group", "site", "age"])
        for number in range(count):
            case = phantoms[number % DISTINCT]
            table.writerow([number, case.image, case.masks[0], number // 2, "ABC"[number % 3], 20 + number % 61])


@pytest.mark.parametrize("count", [DISTINCT, 10_000])
def test_audit_command(benchmark, tmp_path, count):
    write_study(tmp_path, count)
    command = [sys.executable, "-m", "fapr_fast", "audit", "cases.csv", "--before=before", "--after=after", "--out=out"]

    def run():
        with subprocess.Popen(command, cwd=tmp_path) as process:
            return os.wait4(process.pid, 0)

    benchmark.group = f"audit {count} cases"
    _, status, usage = benchmark.pedantic(run)
    assert status == 0
    page_bytes = (tmp_path / "out/report.html").stat().st_size
    benchmark.extra_info.update(implementation="fapr_fast", peak_kib=usage.ru_maxrss, page_bytes=page_bytes)
    assert page_bytes < 20e6

"""The Triton kernels on a machine without a GPU. Triton picks its mode at import, so each check is a process."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

# What a block may use on sm_86, sm_89 and sm_120, the least of any supported GPU.
SHARED_BYTES = 99 * 1024


def run(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"FAPR_BACKEND": "triton"} | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_kernels_match_their_definitions_in_the_interpreter():
    files = "tests/ops", "tests/repair/test_repair.py", "tests/gpu/test_fallbacks.py"
    tests = *files, "-k", "interpreted and not (decode and torch.float16)"
    run("pytest", "-p", "tests.gpu.quick_interpreter", "-p", "no:cacheprovider", *tests, TRITON_INTERPRET="1")


@pytest.mark.parametrize(("capability", "dtype"), [(80, "float16"), (90, "bfloat16"), (120, "float32")])
def test_every_kernel_compiles_once_for_all_sizes(capability, dtype):
    kernels = [json.loads(line) for line in run("tests.gpu.cross_compile", str(capability), dtype).splitlines()]
    sources = "".join(path.read_text() for path in (Path(__file__).parents[2] / "kernels").rglob("*.py"))
    assert {kernel["kernel"] for kernel in kernels} == set(re.findall(r"def (\w+_kernel)", sources))
    assert not [kernel for kernel in kernels if kernel["for_a_later_size"]]
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_BYTES
    assert max(kernel["spilled_bytes"] for kernel in kernels) <= 128

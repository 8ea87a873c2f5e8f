"""Compile the kernels for a GPU that is not there, by running the launchers with every launch left out.

    FAPR_BACKEND=triton python -m tests.gpu.cross_compile CAPABILITY DTYPE

prints each kernel's registers, spills and shared memory as JSON lines.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.workloads import repair_inputs
from fapr_fast.ops import trials
from fapr_fast.repair.specialists.tail_router import TailRouter
from fapr_kernels import screen
from tests.ops.calls import CALLS, decode_call
from tests.ops.oracle import differentiate, on_tensors


def compile_instead_of_launching(capability, on_launch=lambda kernel, arguments: None):
    """Returns a dictionary that fills with the compiled kernels."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    run, kernels = triton.JITFunction.run, {}

    def compile_only(function, *arguments, **options):
        kernel = run(function, *arguments, **options | {"warmup": True})
        kernels[kernel.hash] = kernel
        on_launch(kernel, arguments)

    triton.JITFunction.run = compile_only
    trials.failure = lambda *arguments: None  # no kernel that is never launched would pass
    return kernels


def resources(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {"kernel": kernel.name, "registers": registers, "spilled_bytes": spilled, "shared": kernel.metadata.shared}


def call_every_op(dtype, batch, size):
    # The wide level takes the matrix-product kernels, and the other two the largest strips.
    calls = [call(batch, size) for name, call in CALLS.items() if name not in ("decode", "upsample_conv")]
    for function, arguments in (*calls, decode_call(batch, size, (16, 16, 128), (128, 48, 32))):
        differentiate(function, on_tensors(lambda tensor: tensor.to(dtype), arguments))
    mask, features = repair_inputs((16, 16), batch, size)
    screen.forward([mask, *features], torch.zeros((), dtype=torch.int32))
    with torch.no_grad():
        TailRouter(16, 32)(TailRouter.pool(features[-1]), mask.to(dtype), 0)


def main(capability, dtype):
    kernels, dtype = compile_instead_of_launching(int(capability)), getattr(torch, dtype)
    call_every_op(dtype, 2, (32, 48))
    first = set(kernels)
    for batch, size in [(1, (1, 2)), (3, (37, 17))]:
        call_every_op(dtype, batch, size)
    for key, kernel in kernels.items():
        print(json.dumps(resources(kernel) | {"for_a_later_size": key not in first}))


if __name__ == "__main__":
    main(*sys.argv[1:])

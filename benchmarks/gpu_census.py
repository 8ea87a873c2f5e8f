"""What one call of `Repair` asks of an H100, counted without a GPU: Triton launches, bytes and register spills.

    FAPR_BACKEND=triton python -m benchmarks.gpu_census paper ukan float32 1 16

prints one JSON line for inference and one for a training step at each batch size, at 256x256.
"""

import functools
import json
import sys

import torch

from benchmarks.workloads import PYRAMIDS, open_repair, repair_inputs
from tests.gpu.cross_compile import compile_instead_of_launching, resources
from tests.ops.oracle import tensors


def main(preset: str, pyramid: str, precision: str, *batches: str) -> None:
    launches: list[tuple[dict, int]] = []
    usage = functools.cache(resources)
    # Each tensor that a launch is given counts once, as if no cache outlived the launch.
    compile_instead_of_launching(
        90,
        lambda kernel, arguments: launches.append((usage(kernel), sum(tensor.nbytes for tensor in tensors(arguments)))),
    )
    dtype = getattr(torch, precision)
    repair = open_repair(PYRAMIDS[pyramid], preset).to(dtype)
    for batch in map(int, batches):
        mask, features = repair_inputs(repair.channels, batch, (256, 256))
        mask, features = mask.to(dtype), [feature.to(dtype, memory_format=torch.channels_last) for feature in features]
        for trains in (False, True):
            launches.clear()
            with torch.set_grad_enabled(trains):
                result = repair(mask, features).probability
                if trains:
                    result.backward(mask)
            row = {"preset": preset, "pyramid": pyramid, "dtype": precision, "batch": batch, "training": trains}
            row |= {"launches": len(launches), "bytes": sum(moved for _, moved in launches)}
            row |= {key: max(used[key] for used, _ in launches) for key in ("registers", "spilled_bytes", "shared")}
            print(
                json.dumps(
                    row | {"spilling": sorted({used["kernel"] for used, _ in launches if used["spilled_bytes"]})}
                ),
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])

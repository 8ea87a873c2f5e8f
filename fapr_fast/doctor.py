"""Which back end runs each op on this machine, why, and whether it gives the right answer."""

import importlib.util
import platform
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fapr_fast import ops
from fapr_fast.ops import backends, mask_extension

_ROW = "{:16} {:7} {:11} {:7} {}"
HEADER = _ROW.format("op", "device", "back end", "check", "why")
_TOLERANCE = 1e-2  # loose enough for TF32
_LAYER_OPS: dict[str, Callable[[Tensor], Tensor]] = {
    "context": lambda x: ops.context(x[:, :1]),
    "gated_update": lambda x: ops.gated_update(x[:, :1], x[:, 1:2], x[:, 2:3], x[:, 3, 0, 0]),
    "group_norm_gelu": lambda x: ops.group_norm_gelu(x, 2, x[0, :, 0, 0], x[1, :, 0, 0]),
    "upsample_conv": lambda x: ops.upsample_conv(x, None, x[..., :3, :3]),
}
_MASK_OPS: dict[str, Callable[[Tensor], Tensor]] = {
    "corrupt": lambda x: ops.corrupt(x[:, :1]),
    "descriptors": lambda x: ops.descriptors(x[:, :1], x[:, 1:2]),
}


class Finding(NamedTuple):
    op: str
    device: str
    backend: str
    reason: str
    problem: str | None  # None if the op ran, and agreed with its definition

    def __str__(self) -> str:
        outcome = "ok" if self.problem is None else "FAILED"
        return _ROW.format(self.op, self.device, self.backend, outcome, self.problem or self.reason)


def describe_machine() -> list[str]:
    triton = importlib.util.find_spec("triton") and importlib.import_module("triton").__version__
    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_name()
    else:
        gpu = "none that PyTorch can use" if torch.version.cuda else "this PyTorch was built without CUDA"
    return [
        f"Python {platform.python_version()}, PyTorch {torch.__version__}, Triton {triton or 'not installed'}",
        f"CPU: {platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} thread(s)",
        f"GPU: {gpu}",
        f"CUDA extension: {'built' if mask_extension.has_cuda_module() else mask_extension.NOT_BUILT}",
    ]


def examine() -> list[Finding]:
    """Run every public op once on each kind of device."""
    return [
        Finding(name, device, *choose(device), _try(op, device))
        for device in (["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
        for choose, family in ((backends.choose, _LAYER_OPS), (mask_extension.choose, _MASK_OPS))
        for name, op in family.items()
    ]


def _try(op: Callable[[Tensor], Tensor], device: str) -> str | None:
    sample = torch.rand(2, 8, 12, 10, generator=torch.Generator().manual_seed(0))
    try:
        # The finding already says if a slower back end runs.
        with warnings.catch_warnings(action="ignore"):
            result = op(sample.to(device)).cpu()
        with backends.reference():
            expected = op(sample)
    except Exception as error:  # a broken installation can raise anything, and naming it is this command's job
        return f"{type(error).__name__}: {' '.join(str(error).split())}"
    agrees = torch.allclose(result, expected, _TOLERANCE, _TOLERANCE)
    return None if agrees else "the result differs from the op's definition"

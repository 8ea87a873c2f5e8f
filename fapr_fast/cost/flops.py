"""Multiply-accumulates (MACs) in convolutions and matrix products. One MAC is two FLOPs; fvcore calls it one."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode, flop_registry

from fapr_fast.bases.snapshot import frozen_copy, tensors_in
from fapr_fast.cost.fused import MACS_OF, is_opaque
from fapr_fast.extras import require
from fapr_fast.ops.backends import in_reference_mode

_NORMS_AND_RESAMPLING = ("norm", "upsample", "pool", "grid_sampler")


class Executed(NamedTuple):
    macs: int
    uncounted: tuple[str, ...]  # ops that ran and are neither convolutions nor matrix products
    opaque: tuple[str, ...]  # ops whose arithmetic is unknown: with any, `macs` is only a lower bound


class Macs(NamedTuple):
    nominal: int  # by fvcore, on the plain path
    cross_check: int  # by torch.utils.flop_counter, on the plain path
    executed: int  # on the default path, fused ops included
    uncounted: tuple[str, ...]
    opaque: tuple[str, ...]

    def plus(self, other: "Macs") -> "Macs":
        uncounted, opaque = {*self.uncounted, *other.uncounted}, {*self.opaque, *other.opaque}
        nominal, cross_check, executed = (a + b for a, b in zip(self[:3], other[:3], strict=True))
        return Macs(nominal, cross_check, executed, tuple(sorted(uncounted)), tuple(sorted(opaque)))

    def in_mode(self, mode: str) -> "Macs":
        return self._replace(executed=self.nominal) if mode == "plain" else self


def count_macs(module: nn.Module, *inputs: Any) -> Macs:
    """Count one call `module(*inputs)`, on a copy in eval mode."""
    with _unfused(), FlopCounterMode(display=False) as counter:
        frozen_copy(module)(*inputs)
    return Macs(count_nominal(module, *inputs), counter.get_total_flops() // 2, *count_executed(module, *inputs))


def count_nominal(module: nn.Module, *inputs: Any) -> int:
    """fvcore's count of the plain path."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # fvcore's use of TorchScript
        fvcore = require("fvcore.nn")
    analysis = fvcore.FlopCountAnalysis(_Traceable(module, inputs), _tensors(inputs))
    analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False).tracer_warnings("none")
    with _unfused():
        counts = analysis.set_op_handle(**_PRODUCT_HANDLES).by_operator()
    # fvcore also charges for norms and resampling.
    return sum(int(macs) for op, macs in counts.items() if not any(word in op for word in _NORMS_AND_RESAMPLING))


def count_executed(module: nn.Module, *inputs: Any) -> Executed:
    """The count of the path that really runs. It needs no fvcore."""
    module = frozen_copy(module)
    with _unfused():
        if not in_reference_mode():
            module(*inputs)  # a first call may also record, pack or check
        with _Tally() as tally:
            module(*inputs)
    opaque = set(filter(is_opaque, tally.others))
    names = (tuple(sorted(str(op).removeprefix("aten.") for op in ops)) for ops in (tally.others - opaque, opaque))
    return Executed(tally.macs, *names)


@contextmanager
def _unfused() -> Iterator[None]:
    # Compiled code and PyTorch's fused attention would hide their products from the counters.
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        eager = torch.compiler.set_stance
        with torch.inference_mode(False), torch.no_grad(), eager("force_eager"), sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


class _Tally(TorchDispatchMode):
    """Unlike PyTorch's counter, whose formulas it borrows, it leaves the ops on their kernels."""

    def __init__(self) -> None:
        super().__init__()
        self.macs = 0
        self.others: set[Any] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, result = func.overloadpacket, func(*args, **kwargs or {})
        if func.namespace == "fapr" and op.__name__ in MACS_OF:
            self.macs += MACS_OF[op.__name__](*args)
        elif op in flop_registry:
            self.macs += flop_registry[op](*args, **kwargs or {}, out_val=result) // 2
        elif op in (torch.ops.aten.mkldnn_convolution, torch.ops.aten.mkldnn_linear):
            self.macs += result.numel() * args[1].shape[1:].numel()
        elif not func.is_view:
            self.others.add(op)
        return result


class _Traceable(nn.Module):
    """The tracer takes and returns only tensors, and drops whatever no result depends on."""

    def __init__(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        super().__init__()
        self.module, self.inputs = frozen_copy(module), inputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        # Work whose result is never used is still done. A sum keeps it in the trace without keeping its memory.
        sums: list[Tensor] = []
        for layer in self.module.modules():
            if isinstance(layer, nn.modules.conv._ConvNd | nn.Linear):
                layer.register_forward_hook(lambda layer, inputs, output: sums.append(output.sum()))
        return *_tensors(self.module(*self.inputs)), *sums


def _tensors(value: Any) -> tuple[Tensor, ...]:
    return tuple(tensors_in(value).values())


def _shape(value: Any) -> list[int]:
    return value.type().sizes()


def _attention(inputs: list[Any], outputs: list[Any]) -> int:
    query, key, result = _shape(inputs[0]), _shape(inputs[1]), _shape(outputs[0])
    return math.prod(result[:-1]) * key[-2] * (query[-1] + result[-1])


def _product(left: int) -> Any:
    return lambda inputs, outputs: math.prod(_shape(outputs[0])) * _shape(inputs[left])[-1]


def _padded_convolution(inputs: list[Any], outputs: list[Any]) -> int:
    return math.prod(_shape(outputs[0])) * math.prod(_shape(inputs[1])[1:])


# The products that fvcore misses, or miscounts when they broadcast.
_PRODUCT_HANDLES = {
    "aten::matmul": _product(0),
    "aten::baddbmm": _product(1),
    "aten::scaled_dot_product_attention": _attention,
    "aten::_convolution_mode": _padded_convolution,
}

"""The cost of one module."""

from dataclasses import asdict, dataclass
from typing import Any

from torch import nn

from fapr_fast.cost.flops import Macs, count_macs
from fapr_fast.cost.footprint import Latency, Memory, check_options, measure_footprint


@dataclass(frozen=True)
class Cost:
    parameters: int
    trainable: int
    macs: Macs
    latency_ms: Latency
    memory_bytes: Memory

    def as_dict(self) -> dict[str, Any]:
        """Ready for JSON."""
        parts = {name: getattr(self, name)._asdict() for name in ("macs", "latency_ms", "memory_bytes")}
        parts["memory_bytes"]["peak"] = self.memory_bytes.peak
        return asdict(self) | parts


def measure(
    module: nn.Module, *inputs: Any, mode: str = "default", seconds: float = 2.0, macs: Macs | None = None
) -> Cost:
    """The cost of `module(*inputs)` in eval mode, on the device that they are on. `module` is left untouched.

    See `measure_footprint` for `mode` and `seconds`. `macs`, from `count_macs`, saves counting again.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    check_options(mode, seconds)
    macs = (macs or count_macs(module, *inputs)).in_mode(mode)
    parameters = list(module.parameters())
    total, trainable = sum(p.numel() for p in parameters), sum(p.numel() for p in parameters if p.requires_grad)
    return Cost(total, trainable, macs, *measure_footprint(module, *inputs, mode=mode, seconds=seconds))

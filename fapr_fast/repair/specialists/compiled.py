"""What `Repair.compile()` switches on."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fapr_fast.repair.specialists.graphs import Graphs, Method


class Compiled:
    """Runs a module's methods as CUDA graphs on a GPU and through `torch.compile` elsewhere. A copy starts afresh."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options: dict[str, Any] = {"dynamic": True, **options}
        self.graphs = Graphs()
        self.methods: dict[Method, Method] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.options,)

    def __call__(self, method: Method, module: nn.Module, *inputs: Tensor) -> Sequence[Tensor]:
        if inputs[0].is_cuda:
            return self.graphs(method, module, *inputs)
        if method not in self.methods:
            self.methods[method] = torch.compile(method, **self.options)
        # Otherwise sizes that happen to be equal in the first call are taken to be equal always.
        with torch.fx.experimental._config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            return self.methods[method](module, *inputs)

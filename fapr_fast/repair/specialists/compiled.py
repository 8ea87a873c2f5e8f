"""What `Repair.compile()` switches on."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

Method = Callable[..., Sequence[Tensor]]


class Compiled:
    """Runs a module's methods through `torch.compile`. A copy starts afresh."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options: dict[str, Any] = {"dynamic": True, **options}
        self.methods: dict[tuple[Method, bool], Method] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.options,)

    def adds_cuda_graphs(self, first: Tensor) -> bool:
        """A replay overwrites gradients that are being accumulated, and torch 2.11 has graphs on one thread only."""
        suits = first.is_cuda and not torch.is_grad_enabled() and threading.current_thread() is threading.main_thread()
        return suits and self.options.keys().isdisjoint(("mode", "options", "backend"))

    def __call__(self, method: Method, module: nn.Module, *inputs: Tensor) -> Sequence[Tensor]:
        key = method, self.adds_cuda_graphs(inputs[0])
        if key not in self.methods:
            options = self.options | {"mode": "reduce-overhead"} if key[1] else self.options
            self.methods[key] = torch.compile(method, **options)
        # Otherwise sizes that happen to be equal in the first call are taken to be equal always.
        with torch.fx.experimental._config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            results = self.methods[key](module, *inputs)
        # A CUDA graph's next replay overwrites its results.
        return [result.clone() for result in results] if inputs[0].is_cuda else results

"""What `compile()` switches on."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fapr_fast.ops.backends import in_reference_mode
from fapr_fast.repair.replay import Replay

Method = Callable[..., Any]


class Compiled:
    """Runs a module's methods through `torch.compile`, or from CUDA graphs. A copy starts afresh."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = dict(options)
        self.methods: dict[Method, Method] = {}
        self.replay = Replay()
        self.is_plain = self.options.keys().isdisjoint(("mode", "options", "backend"))

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.options,)

    def replays(self, first: Tensor) -> bool:
        """Whether a call suits a CUDA graph of ours. The caller rules out gradients."""
        if not (first.is_cuda and self.is_plain) or torch.compiler.is_compiling() or in_reference_mode():
            return False
        return first.numel() > 0 and not torch.cuda.is_current_stream_capturing()

    def __call__(self, method: Method, module: nn.Module, *inputs: Any) -> Any:
        if method not in self.methods:
            self.methods[method] = torch.compile(method, **self.options)
        # Otherwise sizes that happen to be equal in the first call are taken to be equal always.
        with torch.fx.experimental._config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            results = self.methods[method](module, *inputs)
        # The options may ask for PyTorch's CUDA graphs, whose next replay overwrites their results.
        return tree_map_only(Tensor, Tensor.clone, results) if inputs[0].is_cuda and not self.is_plain else results

"""A second branch of a CUDA graph, for work that the next launch does not wait for."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# With more, each launch fills the GPU, and running ahead would only hold more memory.
MOST_PIXELS = 2**18


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


class Branch:
    """Outside a capture, where the host is the bottleneck, everything stays on the current stream."""

    def __init__(self, logits: Tensor) -> None:
        forks = logits.is_cuda and logits.numel() <= MOST_PIXELS and torch.cuda.is_current_stream_capturing()
        self.stream = _side_stream(logits.device) if forks else None
        self.in_use: list[Any] = []

    def aside(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Start `function`. Its arguments are kept from reuse until `join`."""
        if self.stream is None:
            return function(*arguments)
        self.in_use.append(arguments)
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            return function(*arguments)

    def join(self) -> None:
        if self.stream is not None and self.in_use:
            torch.cuda.current_stream().wait_stream(self.stream)
            self.in_use.clear()

    def ahead(self, function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        """Returns what gives `function`'s result, once: started now on a branch, and otherwise run when asked for."""
        if self.stream is None:
            return functools.partial(function, *arguments)
        results, done = [self.aside(function, *arguments)], self.stream.record_event()

        def result() -> Any:
            torch.cuda.current_stream().wait_event(done)
            return results.pop()

        return result

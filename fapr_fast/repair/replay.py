"""Inference from CUDA graphs: a GPU finishes most of our kernels sooner than Python can launch the next."""

import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from fapr_fast.ops.backends import warn_once
from fapr_fast.ops.checks import autocast_dtype

MOST_GRAPHS = 16  # of one model; the one used longest ago makes way
_recording = threading.Lock()  # a process can record only one graph at a time


class Graph:
    """One call of `work`, with inputs and results at fixed addresses. It reads the module's weights where they lie."""

    def __init__(
        self, work: Callable[..., Any], module: nn.Module, inputs: Sequence[Tensor], earlier: "Graph | None"
    ) -> None:
        # Held, so that their memory outlives the graph even if the module lets go of them.
        self.weights = [weight.detach() for weight in _tensors_of(module)]
        self.addresses = list(map(Tensor.data_ptr, self.weights))
        self.inputs = [tensor.detach().clone() for tensor in inputs]
        self.graph = torch.cuda.CUDAGraph()
        # A model's graphs take turns, so they can share their memory.
        self.stream: torch.cuda.Stream = earlier.stream if earlier else torch.cuda.Stream()
        pool = earlier.graph.pool() if earlier else None
        with torch.cuda.graph(self.graph, pool, self.stream, capture_error_mode="thread_local"):
            self.results, self.layout = tree_flatten(work(module, *self.inputs))

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        torch._foreach_copy_(self.inputs, list(inputs))
        self.graph.replay()
        return tree_unflatten([None if result is None else result.clone() for result in self.results], self.layout)


class Replay:
    """Calls `work(module, *inputs)` without gradients, from a graph for each shape of input and each `setting`."""

    def __init__(self) -> None:
        self.graphs: dict[Hashable, Graph | None] = {}
        self.turn = threading.Lock()
        self.last_stream: torch.cuda.Stream | None = None

    @torch.no_grad()
    def __call__(self, work: Callable[..., Any], module: nn.Module, *inputs: Tensor, setting: Hashable = None) -> Any:
        cast, backends = autocast_dtype(inputs[0]), torch.backends
        precision = cast, backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision  # type: ignore[attr-defined]
        key = work, setting, precision, *((tensor.shape, tensor.dtype) for tensor in inputs)
        with self.turn, torch.cuda.device_of(inputs[0]):
            self._follow_last_call()
            if graph := self.graphs.get(key):
                results = graph(inputs)
                # Checked while the GPU works, which hides the cost.
                if list(map(Tensor.data_ptr, _tensors_of(module))) == graph.addresses:
                    self.graphs[key] = self.graphs.pop(key)
                    return results
                torch.cuda.current_stream().synchronize()
                self.graphs.clear()
            if key not in self.graphs:
                self._record(key, work, module, inputs, cast)
            return (self.graphs[key] or partial(_directly, work, module))(inputs)

    def _follow_last_call(self) -> None:
        stream = torch.cuda.current_stream()
        if self.last_stream is not None and self.last_stream != stream:
            stream.wait_stream(self.last_stream)
        self.last_stream = stream

    def _record(
        self, key: Hashable, work: Callable[..., Any], module: nn.Module, inputs: Sequence[Tensor], cast: Any
    ) -> None:
        earlier = next((graph for graph in self.graphs.values() if graph), None)
        if earlier and earlier.inputs[0].device != inputs[0].device:
            earlier = self.graphs.clear()  # type: ignore[func-returns-value]
        # Casts that autocast has cached would be freed under the graph.
        uncached = torch.autocast("cuda", cast, enabled=cast is not None, cache_enabled=False)
        with _recording, torch.inference_mode(False), torch.no_grad(), uncached:
            call = partial(work, module, *(tensor.detach().clone() for tensor in inputs))
            call()  # compiles, tunes and tries the kernels, none of which can be recorded
            self.graphs[key] = None if _waits_for_the_gpu(call) else Graph(work, module, inputs, earlier)
        if len(self.graphs) > MOST_GRAPHS:
            del self.graphs[next(iter(self.graphs))]


def _directly(work: Callable[..., Any], module: nn.Module, inputs: Sequence[Tensor]) -> Any:
    warn_once("running without a CUDA graph, which is slower, because the base waits for values from the GPU")
    return work(module, *inputs)


def _waits_for_the_gpu(call: Callable[[], Any]) -> bool:
    """A recording that fails halfway leaves PyTorch's generator unusable, so this is asked beforehand."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def _tensors_of(module: nn.Module) -> list[Tensor]:
    """`parameters()` and `buffers()`, in a fraction of their time."""
    tensors: list[Any] = []
    layers: list[Any] = [module]
    for layer in filter(lambda each: each is not None, layers):
        tensors += layer._parameters.values()
        tensors += layer._buffers.values()
        layers += layer._modules.values()
    return [tensor for tensor in tensors if tensor is not None]

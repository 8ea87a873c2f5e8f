"""CUDA graphs of a module's methods, with their backward passes.

A method takes tensors and returns a list of them. A graph reads the weights where they lie, so an edit in
place shows at once; when a weight has moved, every graph is dropped. Results are copied out of the graph's memory.
"""

import copy
import functools
import gc
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fapr_fast.ops.checks import autocast_dtype

Method = Callable[..., Sequence[Tensor]]
MAX_GRAPHS = 8
_one_capture_at_a_time = threading.Lock()


def _weights_of(module: nn.Module, found: list[Any]) -> list[Tensor]:
    # `parameters()` takes longer than a small model's whole replay.
    found += [weight for weight in module._parameters.values() if weight is not None]
    for child in module._modules.values():
        _weights_of(child, found)  # type: ignore[arg-type]
    return found


def _copies(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Clones, made in one launch."""
    return torch._foreach_mul(tuple(tensors), 1)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    # The high-priority streams are the least likely to be in use elsewhere.
    return torch.cuda.Stream(device, priority=-2)


class Turns:
    """Lets threads, each on any stream, use the graphs' memory one after another."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.stream: torch.cuda.Stream | None = None

    @contextmanager
    def take(self, device: torch.device) -> Iterator[torch.cuda.Stream]:
        with self.lock:
            stream = torch.cuda.current_stream(device.index)
            if self.stream is not None and self.stream != stream:
                stream.wait_stream(self.stream)
            self.stream = stream
            yield stream


class Capture:
    """One method on inputs of one shape."""

    def __init__(self, method: Method, twin: nn.Module, inputs: Sequence[Tensor], pool: Any) -> None:
        self.replays = 0
        self.twin = twin
        self.graph = torch.cuda.CUDAGraph()
        self.inputs = [tensor.detach().clone() for tensor in inputs]
        sources = [
            kept.detach().requires_grad_(given.requires_grad) for kept, given in zip(self.inputs, inputs, strict=True)
        ]
        # By position among the inputs and weights. A weight that two layers share counts once.
        places = {id(leaf): (index, leaf) for index, leaf in enumerate(_weights_of(twin, [*sources]))}
        leaves = {index: leaf for index, leaf in places.values() if leaf.requires_grad}

        def gradients(outputs: Sequence[Tensor], grads: Sequence[Tensor]) -> Sequence[Tensor | None]:
            outputs, grads = zip(
                *(pair for pair in zip(outputs, grads, strict=True) if pair[0].requires_grad), strict=True
            )
            with torch.autocast(inputs[0].device.type, enabled=False):
                return torch.autograd.grad(outputs, [*leaves.values()], grads, retain_graph=True, allow_unused=True)

        # Kernels are compiled and libraries start up in a first run, which cannot be captured.
        outputs = method(twin, *sources)
        self.trains = any(output.requires_grad for output in outputs)
        if self.trains:
            self.output_grads = [torch.zeros_like(output) for output in outputs]
            gradients(outputs, self.output_grads)
        del outputs
        with _capturing(self.graph, pool):
            outputs = method(twin, *sources)
        self.outputs = [output.detach() for output in outputs]
        if self.trains:
            self.backward_graph = torch.cuda.CUDAGraph()
            with _capturing(self.backward_graph, self.graph.pool()):
                grads = gradients(outputs, self.output_grads)
            self.grads = {index: grad for index, grad in zip(leaves, grads, strict=True) if grad is not None}

    def replay(self, inputs: Sequence[Tensor]) -> None:
        torch._foreach_copy_(self.inputs, tuple(inputs))
        self.graph.replay()
        self.replays += 1


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    # `torch.cuda.graph` would also stop the whole device and empty the allocator's cache.
    with ExitStack() as stack:
        if gc.isenabled():  # collecting an old graph would spoil the capture
            gc.disable()
            stack.callback(gc.enable)
        graph.capture_begin(pool, capture_error_mode="thread_local")
        stack.callback(graph.capture_end)
        yield


class Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, capture: Capture, turns: Turns, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*tensors)
        with turns.take(tensors[0].device):
            capture.replay(tensors[: len(capture.inputs)])
            ctx.capture, ctx.turns, ctx.replays = capture, turns, capture.replays
            return tuple(_copies(capture.outputs))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        capture, tensors = ctx.capture, ctx.saved_tensors
        with ctx.turns.take(tensors[0].device):
            if capture.replays != ctx.replays:  # a later call has overwritten this one's activations
                capture.replay(tensors[: len(capture.inputs)])
            torch._foreach_copy_(capture.output_grads, grads)
            capture.backward_graph.replay()
            found = dict(zip(capture.grads, _copies([*capture.grads.values()]), strict=True))
        return None, None, *map(found.get, range(len(tensors)))


class Graphs:
    """The graphs of one module. A shape is captured when it comes a second time; the least recent is dropped."""

    def __init__(self) -> None:
        self.turns = Turns()
        self.captures: OrderedDict[Hashable, Capture | None] = OrderedDict()
        self.addresses: list[int] = []

    def __call__(self, method: Method, module: nn.Module, *inputs: Tensor) -> Sequence[Tensor]:
        # Someone else's capture, or a dispatch mode such as a FLOP counter, has to see each op.
        if inputs[0].numel() == 0 or torch.cuda.is_current_stream_capturing() or torch._C._len_torch_dispatch_stack():
            return method(module, *inputs)
        weights = _weights_of(module, [])
        wanted = tuple(tensor.requires_grad for tensor in (*inputs, *weights)) if torch.is_grad_enabled() else ()
        shapes = tuple([(tensor.shape, tensor.stride(), tensor.dtype) for tensor in inputs])
        precision = autocast_dtype(inputs[0]), torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
        key = method, shapes, wanted, precision
        with self.turns.take(inputs[0].device) as stream:
            if (addresses := [*map(Tensor.data_ptr, weights)]) != self.addresses:
                self.drop(len(self.captures))
                self.addresses = addresses
            if key in self.captures:
                self.captures.move_to_end(key)
                self.captures[key] = self.captures[key] or self.capture(method, module, inputs, any(wanted), stream)
            capture = self.captures.setdefault(key)
            self.drop(len(self.captures) - MAX_GRAPHS)
            if capture is not None and not capture.trains:
                capture.replay(inputs)
                return _copies(capture.outputs)
        return method(module, *inputs) if capture is None else Replayed.apply(capture, self.turns, *inputs, *weights)

    def drop(self, count: int) -> None:
        for _ in range(count):
            if self.captures.popitem(last=False)[1] is not None and self.turns.stream is not None:
                self.turns.stream.synchronize()

    def capture(
        self, method: Method, module: nn.Module, inputs: Sequence[Tensor], trains: bool, stream: torch.cuda.Stream
    ) -> Capture:
        # Graphs without a backward pass keep nothing between calls, so they share their memory.
        pools = [other.graph.pool() for other in self.captures.values() if other and not (other.trains or trains)]
        side, cast = _capture_stream(stream.device), autocast_dtype(inputs[0])
        with (
            _one_capture_at_a_time,
            torch.cuda.stream(side),
            torch.inference_mode(False),
            torch.set_grad_enabled(trains),
            torch.autograd.set_multithreading_enabled(False),
            torch.autocast(inputs[0].device.type, cast, enabled=cast is not None, cache_enabled=False),
        ):
            # The twin shares the weights' memory, and keeps it alive, but not their place in anyone's autograd graph.
            aliases = {
                id(weight): nn.Parameter(weight.detach(), weight.requires_grad) for weight in module.parameters()
            }
            twin = copy.deepcopy(module, aliases)
            side.wait_stream(stream)
            capture = Capture(method, twin, inputs, pools[0] if pools else None)
            stream.wait_stream(side)
        return capture

"""One forward pass, recorded as a graph of the tensors that depend on the image."""

import math
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fapr_fast.bases.discovery.taps import INPUT, Site, arguments_of, function_place, may_be_maps
from fapr_fast.bases.snapshot import tensors_in
from fapr_fast.ops.backends import reference

CHANNELS_FIRST = {"conv2d()", "conv_transpose2d()", "batch_norm()", "group_norm()", "instance_norm()"}
CHANNELS_LAST = {"linear()", "layer_norm()", "rms_norm()"}
LAYERS = {"conv2d()", "conv_transpose2d()", "conv1d()", "conv3d()", "linear()"}


@dataclass(eq=False)
class Value:
    """A tensor as one call left it. The tensor itself is not kept."""

    time: int
    shape: tuple[int, ...]
    function: str
    channel_axis: int | None
    sources: list["Value"] = field(repr=False)
    layers: int  # convolutions and linear layers on the longest path from the image
    # Where it shows, each with how deeply that is nested in the model.
    sites: dict[Site, int] = field(default_factory=dict)


def ancestors(values: Iterable[Value]) -> set[Value]:
    """The values, and all that they were computed from."""
    found, pending = set(), list(values)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += value.sources
    return found


class Trace(TorchFunctionMode):
    """Runs `network(inputs)`. `values` are in order of time, and `outputs` are keyed by their path."""

    def __init__(self, network: nn.Module, inputs: Tensor) -> None:
        self.batch, self.image = inputs.shape[0], (inputs.shape[2], inputs.shape[3])
        self.values = [Value(0, tuple(inputs.shape), "", 1, [], 0)]
        self.calls: Counter[str] = Counter()
        self._value_of = WeakIdKeyDictionary({inputs: self.values[0]})
        self._nesting = 1
        with ExitStack() as hooks:
            for name, module in network.named_modules():
                if name and not isinstance(module, ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(partial(self._leave, name)))
            # Our own fused ops would hide their layers.
            with self, reference():
                self.tensors = tensors_in(network(inputs))
        for value in self.values:
            value.sites = {self._plainest(site): nesting for site, nesting in value.sites.items()}
        self.outputs = {path: self._adopt(tensor) for path, tensor in self.tensors.items()}

    def _adopt(self, tensor: Tensor) -> Value:
        """A tensor's value. One from code that we cannot see, such as TorchScript, is taken to follow the last."""
        if tensor not in self._value_of:
            last = self.values[-1]
            self.values.append(Value(len(self.values), tuple(tensor.shape), "", None, [last], last.layers))
            self._value_of[tensor] = self.values[-1]
        return self._value_of[tensor]

    def _plainest(self, site: Site) -> Site:
        return replace(site, call=0) if self.calls[site.place] == 1 else site

    def _enter(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._show(name + INPUT, arguments_of(args, kwargs))
        self._nesting += 1

    def _leave(self, name: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self._nesting -= 1
        self._show(name, output)

    def _show(self, place: str, shown: Any) -> None:
        self.calls[place] += 1
        for item, tensor in tensors_in(shown).items():
            if tensor in self._value_of:
                self._value_of[tensor].sites[Site(place, self.calls[place], item)] = self._nesting

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        place = function_place(func)
        if place in LAYERS and args and args[0].shape[0] == self.batch:
            self._adopt(args[0])
        inputs = [tensor for tensor in tensors_in((args, kwargs)).values() if tensor in self._value_of]
        versions = {id(tensor): tensor._version for tensor in inputs}
        sources = [self._value_of[tensor] for tensor in inputs]
        result = func(*args, **kwargs or {})
        for tensor in tensors_in(args[0] if place == "setitem()" else result).values() if inputs else ():
            if versions.get(id(tensor)) != tensor._version:
                self._record(tensor, place, inputs, sources)
        if may_be_maps(result):
            self._show(place, result)
        return result

    def _record(self, tensor: Tensor, function: str, inputs: list[Tensor], sources: list[Value]) -> None:
        if function in CHANNELS_FIRST or function in CHANNELS_LAST:
            axis: int | None = 1 if function in CHANNELS_FIRST else tensor.dim() - 1
        else:
            followed = (_follow(source.channel_axis, old, tensor) for source, old in zip(sources, inputs, strict=True))
            axis = next((axis for axis in followed if axis is not None), None)
        layers = max(source.layers for source in sources) + (function in LAYERS)
        self.values.append(Value(len(self.values), tuple(tensor.shape), function, axis, sources, layers))
        self._value_of[tensor] = self.values[-1]


def _follow(axis: int | None, old: Tensor, new: Tensor) -> int | None:
    """Where the channel axis went. The shape alone cannot tell, since 64 channels of 64x64 are common."""
    if axis is None or axis >= old.dim():
        return None
    same_size = [index for index, size in enumerate(new.shape) if size == old.shape[axis]]
    if new is not old and new._base is not None and new.stride() != old.stride():
        matches = (index for index in same_size if new.stride(index) == old.stride(axis))
        if (match := next(matches, None)) is not None:
            return match
    if new.dim() == old.dim():
        return axis
    inner = math.prod(old.shape[axis + 1 :])
    return next((index for index in same_size if math.prod(new.shape[index + 1 :]) == inner), None)

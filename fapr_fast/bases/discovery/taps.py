"""Reading tensors out of a running network."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fapr_fast.bases.discovery.layout import Layout
from fapr_fast.bases.snapshot import tensors_in
from fapr_fast.ops.backends import reference

INPUT, FUNCTION = ":input", "()"


@dataclass(frozen=True)
class Site:
    """A place where a tensor shows: a module's output, its input (`name:input`) or a function's result (`name()`)."""

    place: str
    call: int = 0  # counted from 1; 0 for a place that runs only once
    item: str = ""  # the path into a tuple, list or dict

    def __str__(self) -> str:
        return f"{self.place}{f'#{self.call}' if self.call else ''}{self.item}"


@dataclass(frozen=True)
class Tap:
    site: Site
    layout: Layout
    channels: int  # how many of the first channels are kept

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Tap":
        return cls(Site(**fields["site"]), Layout(**fields["layout"]), fields["channels"])


def function_place(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", "").strip("_") + FUNCTION


def may_be_maps(result: Any) -> bool:
    """Only calls with such a result are numbered, so that arithmetic on sizes cannot shift the numbers."""
    return isinstance(result, Tensor) and result.dim() in (3, 4)


def arguments_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    arguments = (*args, *kwargs.values())
    return arguments[0] if len(arguments) == 1 else arguments


class _Capture:
    """What one forward pass has shown so far."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self.sites = sites
        self.calls = {site.place: 0 for site in sites}
        self.tensors: list[Tensor | None] = [None] * len(sites)

    def see(self, place: str, shown: Any) -> None:
        if place not in self.calls:
            return
        self.calls[place] += 1
        for index, site in enumerate(self.sites):
            if site.place == place and max(site.call, 1) == self.calls[place]:
                tensor = tensors_in(shown).get(site.item)
                # A later layer may work in place. Whether it does can depend on strides, so always copy.
                self.tensors[index] = None if tensor is None else tensor.clone()


class _Running(threading.local):
    def __init__(self) -> None:
        self.capture: _Capture | None = None


_running = _Running()


class _Hook:
    def __init__(self, place: str) -> None:
        self.place = place

    def __call__(self, module: nn.Module, args: tuple[Any, ...], last: Any) -> None:
        if _running.capture is not None:
            _running.capture.see(self.place, arguments_of(args, last) if self.place.endswith(INPUT) else last)


class _Functions(TorchFunctionMode):
    def __init__(self, capture: _Capture) -> None:
        self.capture = capture

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if may_be_maps(result):
            self.capture.see(function_place(func), result)
        return result


def install_hooks(network: nn.Module, taps: Sequence[Tap]) -> None:
    """Hook the tapped modules, once. The hooks hold no state, so threads can share the network."""
    for place in {tap.site.place for tap in taps}:
        if place.endswith(INPUT):
            network.get_submodule(place.removesuffix(INPUT)).register_forward_pre_hook(_Hook(place), with_kwargs=True)
        elif not place.endswith(FUNCTION):
            network.get_submodule(place).register_forward_hook(_Hook(place))


def run_tapped(network: nn.Module, inputs: Tensor, taps: Sequence[Tap]) -> tuple[Any, list[Tensor]]:
    """The network's output, and each tap as (N, C, h, w)."""
    watches_functions = any(tap.site.place.endswith(FUNCTION) for tap in taps)
    if watches_functions and torch.compiler.is_dynamo_compiling():
        # The compiler shows other functions than Python calls, which would shift their numbers.
        return torch.compiler.disable(run_tapped)(network, inputs, taps)
    capture = _Capture([tap.site for tap in taps])
    outer, _running.capture = _running.capture, capture
    try:
        with ExitStack() as stack:
            if watches_functions:
                stack.enter_context(reference())  # as in the trace that numbered the calls
                stack.enter_context(_Functions(capture))
            output = network(inputs)
    finally:
        _running.capture = outer
    features = []
    for tap, tensor in zip(taps, capture.tensors, strict=True):
        if tensor is None or tensor.dim() != len(tap.layout.axes):
            raise ValueError(f"the model did not pass the tap {tap.site} this time: name taps that always run")
        features.append(tap.layout.to_maps(tensor, (inputs.shape[2], inputs.shape[3]))[:, : tap.channels])
    return output, features

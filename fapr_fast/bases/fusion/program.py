"""A forward pass at one input shape, recorded as a flat list of calls that can be rewritten and run again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fapr_fast.bases.discovery.taps import function_place
from fapr_fast.bases.snapshot import tensors_in

# These hand a tensor's values to Python, whose branches a recording cannot follow.
READS_VALUES = {"bool()", "int()", "float()", "index()", "item()", "tolist()", "numpy()", "array()", "equal()"}


@dataclass(eq=False)
class Call:
    """Among another call's arguments, a `Call` stands for its result."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None

    def inputs(self) -> list["Call"]:
        found: list[Call] = []
        _replaced((self.args, self.kwargs), Call, found.append)
        return found


def _replaced(item: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    if isinstance(item, kind):
        return replace(item)
    if isinstance(item, dict):
        return {key: _replaced(part, kind, replace) for key, part in item.items()}
    if type(item) in (tuple, list):
        return type(item)(_replaced(part, kind, replace) for part in item)
    return item


def _item(result: Any, path: str) -> Tensor:
    return tensors_in(result)[path]


def _gather(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tensors


class Recording(TorchFunctionMode):
    """Runs `forward(inputs)`. The first call stands for the inputs, and the last gathers the results."""

    def __init__(self, forward: Callable[[Tensor], Sequence[Tensor]], inputs: Tensor) -> None:
        self.calls = [Call(torch.clone)]
        self.reads_values = False
        self._call_of = WeakIdKeyDictionary({inputs: self.calls[0]})
        with self:
            self.results = forward(inputs)
        self.calls.append(Call(_gather, self._symbolic(tuple(self.results))))

    def _symbolic(self, item: Any) -> Any:
        return _replaced(item, Tensor, lambda tensor: self._call_of.get(tensor, tensor))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call, place = Call(func, self._symbolic(args), self._symbolic(kwargs)), function_place(func)
        result = func(*args, **kwargs or {})
        self.reads_values |= place in READS_VALUES and bool(call.inputs())
        # Tensors made from nothing are recorded too: later calls may write into them.
        if (tensors := tensors_in(result)) or place == "setitem()":
            self.calls.append(call)
        for path, tensor in tensors.items():
            if path:
                self.calls.append(Call(_item, (call, path)))
            self._call_of[tensor] = self.calls[-1]
        return result


class Program:
    """Runs recorded calls, and drops each result after its last use."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = calls
        last_user = {used: call for call in calls for used in call.inputs()}
        self.expiring = {call: {used for used in call.inputs() if last_user[used] is call} for call in calls}

    def __call__(self, inputs: Tensor) -> tuple[Tensor, ...]:
        results: dict[Call, Any] = {self.calls[0]: inputs}
        for call in self.calls[1:]:
            args, kwargs = _replaced((call.args, call.kwargs or {}), Call, results.__getitem__)
            results[call] = call.function(*args, **kwargs)
            for used in self.expiring[call]:
                del results[used]
        return results[self.calls[-1]]

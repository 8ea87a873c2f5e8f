"""A forward pass at one input shape, as a `torch.fx` graph.

`torch.fx.symbolic_trace` stops at the first branch on a shape, which most segmentation models have. This records the
calls that a real pass makes.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fapr_fast.bases.discovery.taps import function_place
from fapr_fast.bases.snapshot import tensors_in

Forward = Callable[[Tensor], Sequence[Tensor]]
# These hand a tensor's values to Python, whose branches a recording cannot follow.
READS_VALUES = {"bool()", "int()", "float()", "index()", "item()", "tolist()", "numpy()", "array()", "equal()"}


class Recording(TorchFunctionMode):
    """Runs `forward(inputs)`. Weights stand among the nodes' arguments, and `meta["shape"]` is a result's shape."""

    def __init__(self, forward: Forward, inputs: Tensor) -> None:
        self.graph, self.reads_values = fx.Graph(), False
        self._node_of = WeakIdKeyDictionary()
        self._name(inputs, self.graph.placeholder("inputs"))
        with self:
            self.results = forward(inputs)
        self.graph.output(self._symbolic(tuple(self.results)))

    def _name(self, tensor: Tensor, node: fx.Node) -> None:
        self._node_of[tensor], node.meta["shape"] = node, tensor.shape

    def _symbolic(self, item: Any) -> Any:
        return fx.node.map_aggregate(item, lambda x: self._node_of.get(x, x) if isinstance(x, Tensor) else x)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        symbolic, place = self._symbolic((args, kwargs or {})), function_place(func)
        result = func(*args, **kwargs or {})
        # Tensors made from nothing are recorded too: later calls may write into them.
        if (tensors := tensors_in(result)) or place == "setitem()" or place in READS_VALUES:
            node = self.graph.call_function(func, symbolic[0], symbolic[1], name="call")
            self.reads_values |= place in READS_VALUES and bool(node.all_input_nodes)
        for path, tensor in tensors.items():
            self._name(tensor, self.graph.call_function(_item, (node, path)) if path else node)
        return result


def _item(result: Any, path: str) -> Tensor:
    return tensors_in(result)[path]


def runnable(graph: fx.Graph) -> Forward:
    """Functions and constants become attributes, since few of them could be written in the generated source."""
    constants: dict[str, Any] = {}

    def attribute(item: Any) -> fx.Node:
        if isinstance(item, fx.Node):
            return item
        constants[name := f"constant{len(constants)}"] = item
        return graph.get_attr(name)

    for node in graph.find_nodes(op="output") + [node for node in graph.nodes if node.op == "call_function"]:
        with graph.inserting_before(node):
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), attribute)
            if node.op == "call_function":
                node.target, node.args = operator.call, (attribute(node.target), *node.args)
    return fx.GraphModule(constants, graph).forward

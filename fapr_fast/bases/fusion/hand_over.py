"""Which passes OpenVINO runs faster than our kernels do. The recording decides, so no result depends on a timing."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from fapr_fast.bases.discovery.taps import function_place
from fapr_fast.bases.fusion.recording import Forward, runnable
from fapr_fast.bases.runtimes import openvino_pass, processor_has_bf16
from fapr_fast.ops.frozen.convolution import definition
from fapr_fast.ops.frozen.native import announced
from fapr_fast.ops.precision import in_bf16

# What a stock layer's product costs, and each value that it writes, in products of our convolutions.
PRODUCT_COST, VALUE_COST = 2, 50
# The stock layers' work beyond which OpenVINO wins, as a share of the work in our kernels. In FP32 it has more to make
# up, since it lacks Winograd's saving.
FP32_SHARE, BF16_SHARE = 0.48, 0.28
# Less work takes a millisecond, which would not repay the conversion.
LEAST_WORK = 2e8
RESHAPES = {"view()", "reshape()", "flatten()", "unflatten()", "squeeze()", "unsqueeze()", "expand()"}
PARTS = {"getitem()", "item()", "unbind()", "chunk()", "split()"}
VIEWS = RESHAPES | PARTS | {"transpose()", "permute()", "detach()", "dropout()", "dropout2d()"}


class Work(NamedTuple):
    """In products."""

    ours: int
    stock: int
    written: int  # values, by the stock layers

    @classmethod
    def of(cls, fused: fx.Graph) -> "Work":
        """Of a graph that was fused in reference mode."""
        ours = stock = written = 0
        for node in fused.nodes:
            if callable(node.target) and (values := math.prod(node.meta.get("shape", [0]))):
                if node.target is definition:
                    ours += values * math.prod(_shape(node.args[2])[1:])
                elif (place := function_place(node.target)) not in VIEWS:
                    stock, written = stock + values * _depth(place, node.args), written + values
        return cls(ours, stock, written)

    def suits_openvino(self, has_bf16: bool = True) -> bool:
        share = BF16_SHARE if in_bf16() and has_bf16 else FP32_SHARE
        return PRODUCT_COST * self.stock + VALUE_COST * self.written > max(share * self.ours, LEAST_WORK)


def _shape(operand: Any) -> Sequence[int]:
    return operand.meta["shape"] if isinstance(operand, fx.Node) else operand.shape


def _depth(place: str, operands: Sequence[Any]) -> int:
    """The products behind each value of a layer's result."""
    if len(operands) < 2:
        return 0
    if place in ("linear()", "matmul()", "bmm()"):
        return _shape(operands[0])[-1]
    if place == "scaled_dot_product_attention()":
        return 2 * _shape(operands[1])[-2]
    return math.prod(_shape(operands[1])[1:]) if place == "conv2d()" else 0


def handed_over(recorded: fx.Graph, work: Work, image: Tensor, expected: Sequence[Tensor]) -> Forward | None:
    """The recorded pass in OpenVINO, if it gives the `expected` results on `image`."""
    if not work.suits_openvino(processor_has_bf16()):  # a run from another machine may count on bf16
        return None
    graph = copy.deepcopy(recorded)
    for node in graph.nodes:  # a trace refuses constants that could have gradients
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), _detached)
    if (forward := openvino_pass(runnable(graph), image, expected, in_bf16())) is None:
        return None

    def run(inputs: Tensor) -> Sequence[Tensor]:
        results = forward(inputs)
        announced(results[0], work.ours + work.stock)
        return results

    return run


def _detached(item: Any) -> Any:
    return item.detach() if isinstance(item, Tensor) else item

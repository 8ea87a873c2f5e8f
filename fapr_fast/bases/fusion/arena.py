"""Runs of kernels in a graph, each as one call whose inner maps share a block of memory.

After a kernel, Python's and PyTorch's own code has left the cache: making and checking one tensor then takes as long
as a small layer does.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx

from fapr_fast.ops.frozen.native import announced, dense, new_maps
from fapr_fast.ops.frozen.step import Step

ALIGNMENT = 16  # floats in a cache line


def gather_steps(graph: fx.Graph) -> None:
    for are_steps, group in groupby(list(graph.nodes), lambda node: isinstance(node.target, Step)):
        if are_steps:
            nodes = list(group)
            inputs = list({used: None for node in nodes for used in node.all_input_nodes if used not in nodes})
            outputs = [node for node in nodes if not set(node.users) <= set(nodes)]
            run = Run(nodes, inputs, outputs)
            with graph.inserting_before(nodes[0]):
                call = graph.call_function(run.call, tuple(inputs), name="run")
                for index, node in enumerate(outputs):
                    node.replace_all_uses_with(graph.call_function(getitem, (call, index)), propagate_meta=True)
            for node in reversed(nodes):
                graph.erase_node(node)


class Run:
    def __init__(self, nodes: Sequence[Any], inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> None:
        offsets = _offsets(nodes, [node for node in nodes if node not in outputs])
        values = [*inputs, *outputs, *offsets]
        self.inputs, self.outputs = ([node.meta["shape"] for node in ends] for ends in (inputs, outputs))
        self.offsets = [offset * torch.float32.itemsize for offset in offsets.values()]
        self.size = max((offset + _size(node) for node, offset in offsets.items()), default=0)
        self.launches = [(node.target.launch, [values.index(each) for each in (*node.args, node)]) for node in nodes]
        self.macs = sum(node.target.macs for node in nodes)

    def call(self, *inputs: Tensor) -> list[Tensor]:
        held = [dense("an input", x, shape, torch.channels_last) for x, shape in zip(inputs, self.inputs, strict=True)]
        outputs, arena = [new_maps(*shape) for shape in self.outputs], new_maps(1, 1, 1, self.size)
        start, threads = arena.data_ptr(), torch.get_num_threads()
        addresses = [*map(Tensor.data_ptr, held + outputs), *(start + offset for offset in self.offsets)]
        for launch, places in self.launches:
            launch([addresses[place] for place in places], threads)
        announced(arena, self.macs)
        return outputs


def _size(node: fx.Node) -> int:
    return math.ceil(math.prod(node.meta["shape"]) / ALIGNMENT) * ALIGNMENT


def _offsets(nodes: Sequence[fx.Node], inner: Sequence[fx.Node]) -> dict[fx.Node, int]:
    """Largest first, each map takes the lowest place that is free from when it is made until it is last read."""
    lives = {node: (nodes.index(node), max(map(nodes.index, [node, *node.users]))) for node in inner}
    offsets: dict[fx.Node, int] = {}
    for node in sorted(inner, key=_size, reverse=True):
        (made, last), offset = lives[node], 0
        for other in sorted(offsets, key=offsets.__getitem__):
            if lives[other][0] <= last and made <= lives[other][1] and offsets[other] < offset + _size(node):
                offset = max(offset, offsets[other] + _size(other))
        offsets[node] = offset
    return offsets

"""CUDA graphs imitated on a CPU, so that the bookkeeping around them is tested without a GPU."""

from contextlib import nullcontext
from unittest.mock import Mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fapr_fast.repair.specialists.compiled import Compiled
from tests.ops.oracle import on_tensors, tensors


class RecordedGraph(TorchDispatchMode):
    """Like the real one, a replay runs no Python of the model's, and reads and writes the memory of the capture."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        results = op(*arguments, **(options or {}))
        if not op.is_view:
            self.steps.append((op, *on_tensors(lambda tensor: tensor.data, (arguments, options or {}, results))))
        return results

    def capture_begin(self, pool, capture_error_mode):
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def pool(self):
        return None

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def replay(self):
        for op, arguments, options, results in self.steps:
            for kept, fresh in zip(tensors(results), tensors(op(*arguments, **options)), strict=True):
                kept.copy_(fresh)


def simulate_graphs(monkeypatch):
    """From here on, `Repair.compile()` takes the GPU's path."""
    stream = Mock()
    monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr("fapr_fast.repair.specialists.graphs._capture_stream", lambda device: stream)
    monkeypatch.setattr(Compiled, "__call__", lambda self, *arguments: self.graphs(*arguments))

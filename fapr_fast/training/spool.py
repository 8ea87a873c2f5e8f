"""Tensors kept on disk, so that memory does not grow with the number of cases."""

import tempfile
import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Slot(NamedTuple):
    offset: int
    shape: torch.Size
    dtype: torch.dtype


class Spool:
    """A temporary file without a name: even a killed run leaves no scan behind."""

    def __init__(self, pinned: bool) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.lock = threading.Lock()
        self.pinned = pinned
        self.size = 0

    def append(self, tensor: Tensor) -> Slot:
        content = _bytes_of(tensor.contiguous().cpu())
        with self.lock:
            self.file.seek(offset := self.size)
            self.size += self.file.write(content)
        return Slot(offset, tensor.shape, tensor.dtype)

    def stack(self, slots: Sequence[Slot]) -> Tensor:
        """Read a batch. Grey scans are repeated to three channels if it holds colour ones."""
        shape = max(slot.shape for slot in slots)
        batch = torch.empty(len(slots), *shape, dtype=slots[0].dtype, pin_memory=self.pinned)
        for row, slot in zip(batch, slots, strict=True):
            with self.lock:
                self.file.seek(slot.offset)
                self.file.readinto(_bytes_of(row[: slot.shape[0]]))
            if slot.shape != shape:
                row[1:] = row[:1]
        return batch

    def close(self) -> None:
        self.file.close()


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data

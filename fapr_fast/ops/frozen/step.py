"""A kernel's call whose shapes have been checked once and for all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fapr_fast.ops.frozen.native import announced, dense, new_maps

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Step:
    launch: Callable[[list[int], int], None]  # takes the operands' and the result's addresses, and the threads
    operands: Sequence[Shape]
    result: Shape
    macs: int = 0

    def __call__(self, *operands: Tensor) -> Tensor:
        held = [
            dense("an input", x, shape, torch.channels_last) for x, shape in zip(operands, self.operands, strict=True)
        ]
        held.append(new_maps(*self.result))
        self.launch(list(map(Tensor.data_ptr, held)), torch.get_num_threads())
        return announced(held[-1], self.macs)

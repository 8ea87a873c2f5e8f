"""The tail router as one op without a gradient. Only Triton has it: on a GPU, its dozen small launches add up."""

import torch

from fapr_fast.ops.registry import Kernel

# Returns the mask's area, and the stage's logit, in `dtype`, and sample gate.
route = Kernel(
    "route(Tensor mask, Tensor pooled, Tensor[] layers, int stage, ScalarType dtype) -> (Tensor, Tensor, Tensor)",
    lambda mask, pooled, layers, stage, dtype: tuple(
        mask.new_empty(mask.shape[0], dtype=kind) for kind in (torch.float32, dtype, torch.float32)
    ),
)

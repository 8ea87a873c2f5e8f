"""Fused ops on (N, C, H, W) tensors. Each module has the op's plain PyTorch `definition`."""

from fapr_fast.ops import built  # noqa: F401 (in a checkout, the ops below need it first)
from fapr_fast.ops.context import context
from fapr_fast.ops.corrupt import corrupt
from fapr_fast.ops.descriptors import descriptors
from fapr_fast.ops.gated_update import gated_update
from fapr_fast.ops.group_norm_gelu import group_norm_gelu
from fapr_fast.ops.upsample_conv import upsample_conv

__all__ = ["context", "corrupt", "descriptors", "gated_update", "group_norm_gelu", "upsample_conv"]

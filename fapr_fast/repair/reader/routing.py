"""Running a costly module on some of a batch's scans. `Rows` are nested tuples of tensors with a row for each."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import debug_unwrap, functional_call
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from fapr_fast.ops.backends import values_are_hidden


def on_rows[Rows](chosen: Tensor, module: nn.Module, inputs: tuple[Any, ...], otherwise: Rows) -> Rows:
    """`module(*inputs)` in the rows that are `chosen`, (N,) bool, and `otherwise` in the rest, which cost nothing."""
    if torch.compiler.is_exporting():
        return _as_branch(chosen, module, inputs, otherwise)
    # A trace would keep its example's branch, and vmap cannot have a batch whose size depends on values.
    if torch.jit.is_tracing() or (values_are_hidden() and debug_unwrap(chosen).dim() > 1):
        return tree_map(partial(_either, chosen), module(*inputs), otherwise)
    rows = chosen.nonzero()[:, 0]
    if len(rows) == 0:
        return otherwise
    return module(*inputs) if len(rows) == len(chosen) else _merged(rows, module, inputs, otherwise)


def _either(chosen: Tensor, first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return None if first is None or second is None else first.where(chosen.view(-1, *[1] * (first.dim() - 1)), second)


def _merged[Rows](rows: Tensor, work: Callable[..., Rows], inputs: tuple[Any, ...], otherwise: Rows) -> Rows:
    parts = work(*tree_map_only(Tensor, lambda tensor: tensor.index_select(0, rows), inputs))
    return tree_map(lambda whole, part: part if part is None else whole.index_copy(0, rows, part), otherwise, parts)


def _as_branch[Rows](chosen: Tensor, module: nn.Module, inputs: tuple[Any, ...], otherwise: Rows) -> Rows:
    """An ONNX `If`. `torch.cond` would hand a user's network to Dynamo, which follows less than the exporter does.

    The operator beneath it wants every tensor as an operand. Its branches must give the same strides, which flat
    tensors settle, and share no memory.
    """
    given = chosen, dict(module.named_parameters()) | dict(module.named_buffers()), inputs, otherwise

    def some(*tensors: Tensor) -> tuple[Tensor, ...]:
        chosen, state, inputs, otherwise = _filled(given, tensors)
        rows = chosen.nonzero()[:, 0]
        torch._check(rows.shape[0] > 0)
        merged = _merged(rows, lambda *parts: functional_call(module, state, parts), inputs, otherwise)
        return tuple(tensor.flatten() for tensor in _tensors(merged))

    def none(*tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.flatten().clone() for tensor in _tensors(_filled(given, tensors)[-1]))

    flat = torch.ops.higher_order.cond(chosen.any(), some, none, tuple(tensor.clone() for tensor in _tensors(given)))
    return _filled(otherwise, [result.view_as(like) for result, like in zip(flat, _tensors(otherwise), strict=True)])


def _tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if leaf is not None]


def _filled(nest: Any, tensors: Any) -> Any:
    supply = iter(tensors)
    return tree_map_only(Tensor, lambda _: next(supply), nest)

"""A frozen private copy of a user's model, so that nothing we do reaches the original."""

import copy
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def frozen_copy(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    model = _unwrapped(model)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("a TorchScript model hides its layers: attach the Python model, or repair its saved masks")
    # deepcopy refuses tensors with a history, such as weight_norm's weight or a remembered activation.
    copies: dict[int, Any] = {
        id(tensor): tensor.detach().clone()
        for module in model.modules()
        for tensor in tensors_in(vars(module)).values()
        if not tensor.is_leaf
    }
    try:
        frozen = copy.deepcopy(model, copies)
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"attach works on a copy of the model, but copy.deepcopy failed: {error}") from error
    for module in frozen.modules():
        # A copied `module.compile()` would still call the original.
        module._compiled_call_impl = None
        tables: list[dict[Any, Any]] = [vars(module), module._forward_hooks, module._forward_pre_hooks]
        for table in tables:
            table.update({key: _rebound(item, copies) for key, item in table.items() if isinstance(item, FunctionType)})
    frozen.eval()
    return frozen.requires_grad_(False)


def _unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, nn.DataParallel | DistributedDataParallel):
        return _unwrapped(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else _unwrapped(compiled)


def _rebound(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    """deepcopy shares functions, so a lambda or hook that closes over a layer would reach the original."""
    cells = tuple(
        CellType(copies[id(cell.cell_contents)]) if id(cell.cell_contents) in copies else cell
        for cell in function.__closure__ or ()
    )
    if not cells:
        return function
    rebound = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
    rebound.__kwdefaults__ = function.__kwdefaults__
    return rebound


def tensors_in(item: Any, path: str = "") -> dict[str, Tensor]:
    """The tensors in nested tuples, lists, dicts and dataclasses, keyed by paths such as `[out][0]`."""
    if isinstance(item, Tensor):
        return {path: item}
    if isinstance(item, tuple | list):
        parts = list(zip(getattr(item, "_fields", range(len(item))), item, strict=True))
    elif isinstance(item, dict):
        parts = list(item.items())
    else:
        parts = [(name, getattr(item, name)) for name in getattr(type(item), "__dataclass_fields__", ())]
    return {name: tensor for key, part in parts for name, tensor in tensors_in(part, f"{path}[{key}]").items()}

"""Registration of the fused ops with PyTorch's dispatcher."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fapr_fast.ops.backends import launcher

library = torch.library.Library("fapr", "FRAGMENT")


def define(
    schema: str,
    implementation: Callable[..., Any],
    fake: Callable[..., Any],
    tags: tuple[torch.Tag, ...] = (),
) -> Any:
    """Register an op for CPU and CUDA tensors and return it."""
    name = schema.partition("(")[0]
    library.define(schema, tags=tags)
    for key in ("CPU", "CUDA"):
        library.impl(name, implementation, key)
    torch.library.register_fake(f"fapr::{name}", fake, lib=library)
    return getattr(torch.ops.fapr, name).default


def define_kernel(schema: str, fake: Callable[..., Any]) -> Any:
    """Register `op` or `op_backward`, run by the `forward` or `backward` of the device's launcher."""
    name = schema.partition("(")[0]
    op = name.removesuffix("_backward")
    direction = "forward" if op == name else "backward"

    def launch(first: Tensor | list[Tensor], *rest: Any) -> Any:
        tensor = first[0] if isinstance(first, list) else first
        return getattr(launcher(op, tensor.device.type), direction)(first, *rest)

    overload = define(schema, launch, fake)
    if direction == "backward":
        torch.library.register_autograd(overload, _refuse_second_derivative, lib=library)
    return overload


def differentiate(op: Any, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    torch.library.register_autograd(op, backward, setup_context=save, lib=library)


def _refuse_second_derivative(ctx: Any, *grads: Any) -> None:
    raise NotImplementedError("the fused kernels have no second derivative: run under fapr_fast.reference()")

"""Registration of the fused ops with PyTorch's dispatcher."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import has_torch_function

from fapr_fast.ops.backends import is_watched, launcher, values_are_hidden
from fapr_fast.ops.checks import check_memory, has_memory

library = torch.library.Library("fapr", "FRAGMENT")
_SCALARS = {bool, int, float, type(None), torch.dtype}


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


class Kernel:
    """A registered op, `op` or `op_backward`, run by the `forward` or `backward` of the device's launcher.

    `check` takes the op's arguments, and raises unless native code can read them. Every call through
    `torch.ops.fapr` runs it, and also makes sure that each tensor has its memory.
    """

    def __init__(self, schema: str, fake: Callable[..., Any], check: Callable[..., None]) -> None:
        name = schema.partition("(")[0]
        self.module = name.removesuffix("_backward")
        self.direction = "forward" if self.module == name else "backward"
        self.check = check
        self.overload = define(schema, self.check_and_launch, fake)
        self.names = [f"{argument.name} of {name}" for argument in self.overload._schema.arguments]
        if self.direction == "backward":
            torch.library.register_autograd(self.overload, _refuse_second_derivative, lib=library)

    def check_and_launch(self, *arguments: Any) -> Any:
        for name, argument in zip(self.names, arguments, strict=False):
            for tensor in argument if isinstance(argument, list) else (argument,):
                if isinstance(tensor, Tensor):
                    if tensor.dtype == torch.float64:
                        raise TypeError(f"{name} has dtype float64, for which there is no kernel")
                    check_memory(name, tensor)
        self.check(*arguments)
        return self.launch(*arguments)

    def launch(self, first: Tensor | list[Tensor], *rest: Any) -> Any:
        tensor = first[0] if isinstance(first, list) else first
        return getattr(launcher(self.module, "cpu" if tensor.is_cpu else "cuda"), self.direction)(first, *rest)

    def __call__(self, *arguments: Any) -> Any:
        """For the op's own function, which has just checked the arguments and asked `runs_definition`."""
        # The trip through the dispatcher takes longer than a small op, so it is made only when it matters.
        if is_watched() or has_torch_function(arguments) or not _are_plain(arguments, torch.is_grad_enabled()):
            return self.overload(*arguments)
        return self.launch(*arguments)


def _are_plain(arguments: Iterable[Any], recording: bool) -> bool:
    """Whether every tensor is an ordinary one that has its memory and needs no gradient."""
    for argument in arguments:
        kind = type(argument)
        if kind is Tensor or kind is Parameter:
            if (recording and argument.requires_grad) or argument.is_neg() or not has_memory(argument):
                return False
        elif kind is list:
            if not _are_plain(argument, recording):
                return False
        elif kind not in _SCALARS:
            return False
    return True


def differentiate(op: Any, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    overload = op.overload if isinstance(op, Kernel) else op
    torch.library.register_autograd(overload, backward, setup_context=save, lib=library)


def define_check(schema: str, check: Callable[..., None]) -> Callable[..., Tensor]:
    """A function that runs `check` on the values of its arguments, where they can be read, and returns the first.

    As a registered op whose result is used, the check stays in a compiled graph without breaking it.
    """

    def check_and_copy(first: Tensor, *rest: Any) -> Tensor:
        check(first, *rest)
        return first.clone()

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.no_grads = [[None] * len(argument) if isinstance(argument, list) else None for argument in inputs[1:]]

    op = define(schema, check_and_copy, lambda first, *rest: torch.empty_like(first), (torch.Tag.cudagraph_unsafe,))
    differentiate(op, save, lambda ctx, grad: (grad, *ctx.no_grads))

    def checked(first: Tensor, *rest: Any) -> Tensor:
        if not values_are_hidden():
            if torch.compiler.is_compiling():
                return op(first, *rest)
            check(first, *rest)
        return first

    return checked


def _refuse_second_derivative(ctx: Any, *grads: Any) -> None:
    raise NotImplementedError("the fused kernels have no second derivative: run under fapr_fast.reference()")

import torch
from torch import Tensor

from fapr_fast.ops.cpu.native import elements, kernels, view


def _dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return (tensor if tensor.dtype is dtype else tensor.to(dtype)).contiguous()


def forward(mask: Tensor, candidate: Tensor, pixel_gate: Tensor, sample_gate: Tensor) -> Tensor:
    dtype = mask.dtype
    inputs = mask.contiguous(), _dense(candidate, dtype), _dense(pixel_gate, dtype), sample_gate.contiguous()
    updated = torch.empty_like(mask, memory_format=torch.contiguous_format)
    kernels.gated_update(*map(elements, inputs), view(updated), torch.get_num_threads())
    return updated


def backward(grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    grad, *maps = (_dense(tensor, inputs[0].dtype) for tensor in (grad, *inputs[:3]))
    dense = *maps, inputs[3].contiguous()
    grads = [*(grad.new_empty(grad.shape) for _ in maps), grad.new_empty(len(grad), dtype=torch.float32)]
    kernels.gated_update_backward(view(grad), [*map(elements, dense)], [*map(elements, grads)], torch.get_num_threads())
    return tuple(result.to(tensor.dtype) for result, tensor in zip(grads, inputs, strict=True))

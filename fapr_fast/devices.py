"""The device that a job runs on."""

import os

import torch


def choose_device(name: str | torch.device, current: torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if current.type == "cpu" and torch.cuda.is_available() else current
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"unknown device {name!r}: use auto, cpu, cuda or cuda:N") from None
    if device.type != "cuda":
        return device
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise ValueError(f"there is no device cuda:{index}: PyTorch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", index)


def computes_bf16(device: torch.device) -> bool:
    """Whether the hardware has BF16 arithmetic. Emulated, it is slower than FP32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()

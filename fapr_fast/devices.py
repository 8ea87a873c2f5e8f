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

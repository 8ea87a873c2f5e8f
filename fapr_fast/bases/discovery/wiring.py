"""Probing a model: what it takes, and where its mask and pyramid are."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from fapr_fast.bases.base import Size, size_text
from fapr_fast.bases.discovery.head import Head, choose_head
from fapr_fast.bases.discovery.pyramid import find_taps, named_taps
from fapr_fast.bases.discovery.taps import Tap
from fapr_fast.bases.discovery.trace import Trace
from fapr_fast.bases.preprocessing import Preprocess, preprocessed
from fapr_fast.bases.snapshot import tensors_in

# Two images, so that the batch axis shows.
PROBE_BATCH = 2
# For models that run at each image's own size. It is not square, so that a model which insists on that fails now.
NATIVE_PROBE = (128, 192)
MULTIPLES = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Wiring:
    image_channels: int
    head: Head
    taps: tuple[Tap, ...]
    channels: tuple[int, ...]  # none if no features were found
    multiple: int  # images are padded to a multiple of this

    @property
    def has_own_pyramid(self) -> bool:
        """Whether the features come from the network's `logits_and_pyramid`, in place of taps."""
        return bool(self.channels) and not self.taps

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Wiring":
        taps = tuple(Tap.from_json(tap) for tap in fields["taps"])
        return cls(fields["image_channels"], Head(**fields["head"]), taps, (*fields["channels"],), fields["multiple"])


def first_weight(network: nn.Module) -> Tensor:
    """A tensor with the device and dtype that the network computes in."""
    tensors = chain(network.parameters(), network.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))


def probe_inputs(network: nn.Module, preprocess: Preprocess, channels: int, size: Size) -> Tensor:
    """Preprocessed noise. It is the same on every call, and leaves the global generator alone."""
    images = torch.rand(PROBE_BATCH, channels, *size, generator=torch.Generator().manual_seed(0), device="cpu")
    weight = first_weight(network)
    return preprocessed(images.to(weight.device), preprocess).to(weight.dtype)


@torch.no_grad()
def probe(
    network: nn.Module,
    preprocess: Preprocess,
    size: Size | None,
    taps: Sequence[str] | None,
    kind: str,
    select: int | str | None,
    label: int | None,
) -> Wiring:
    image_channels, trace = _first_trace(network, preprocess, size or NATIVE_PROBE)
    head = choose_head(trace, kind, select, label)
    if taps is None and hasattr(network, "logits_and_pyramid"):
        inputs = probe_inputs(network, preprocess, image_channels, trace.image)
        found, channels = [], [maps.shape[1] for maps in network.logits_and_pyramid(inputs)[1]]  # type: ignore[operator]
    else:
        found = find_taps(trace, trace.outputs[head.item]) if taps is None else named_taps(trace, taps)
        channels = [tap.channels for tap in found]
    multiple = 1
    if size is None:
        stride = NATIVE_PROBE[0] // trace.tensors[head.item].shape[-2]
        multiple = next(m for m in MULTIPLES if _takes_multiples(m, network, preprocess, image_channels, head, stride))
    return Wiring(image_channels, head, tuple(found), tuple(channels), multiple)


def _first_trace(network: nn.Module, preprocess: Preprocess, size: Size) -> tuple[int, Trace]:
    errors = {}
    for channels in (3, 1):
        try:
            return channels, Trace(network, probe_inputs(network, preprocess, channels, size))
        except Exception as error:  # models reject a shape with any kind of exception
            errors[channels] = error
    raise ValueError(
        f"the model does not run on {PROBE_BATCH} images of {size_text(size)}; if it needs another size, give it "
        f"with size= (--size). With 3 channels: {errors[3]!r}. With 1 channel: {errors[1]!r}"
    ) from errors[3]


def _takes_multiples(
    multiple: int, network: nn.Module, preprocess: Preprocess, channels: int, head: Head, stride: int
) -> bool:
    if multiple == MULTIPLES[-1]:
        return True
    # One side just above a round number and one just below, to catch rounding in either direction.
    size = NATIVE_PROBE[0] + multiple, NATIVE_PROBE[1] - multiple
    try:
        mask = tensors_in(network(probe_inputs(network, preprocess, channels, size)))[head.item]
    except Exception:
        return False
    return (mask.shape[-2] * stride, mask.shape[-1] * stride) == size

"""The cache that holds a module's packed weights."""

from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor, nn

from fapr_fast.ops.checks import check_memory
from fapr_fast.ops.frozen import native
from fapr_fast.ops.precision import in_low_precision

_version = attrgetter("_version")


class Packs:
    """What was made from some weights, for as long as they stay the same. Copies and pickles start empty."""

    def __init__(self) -> None:
        self.clear()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Packs, ()

    def clear(self) -> None:
        # One attribute, so that another thread never sees a stamp beside the packs of other weights.
        self._held: tuple[_Stamp, dict[Hashable, Any]] = _Stamp(()), {}
        self._tensors: list[Tensor] | None = None

    def tensors_of(self, network: nn.Module) -> list[Tensor]:
        """Those of a network that only its owner can change. Listing them afresh would take as long as a layer."""
        if self._tensors is None:
            self._tensors = [each for each in (*network.parameters(), *network.buffers()) if each.is_floating_point()]
        return self._tensors

    def get[Packed](
        self, weights: Sequence[Tensor], pack: Callable[[], Packed], kind: Hashable = None
    ) -> Packed | None:
        """The result of `pack()`, which is kept for each `kind` and precision. Only FP32 weights are packed."""
        stamp, packs = self._held
        if not stamp.fits(weights):
            if not all(
                each.is_cpu and (each.dtype == torch.float32 or not each.is_floating_point()) for each in weights
            ):
                return None
            stamp, packs = self._held = _Stamp(weights), {}
        if (key := (kind, in_low_precision())) not in packs:
            with torch.autocast("cpu", enabled=False):
                packs[key] = pack()
        return packs[key]


class _Stamp:
    """Fused optimisers and edits of `.data` leave a tensor's version as it was, but hardly its first values."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        for weight in weights:
            check_memory("a weight", weight)
        self.addresses = list(map(Tensor.data_ptr, weights))
        self.counts = [min(weight.nbytes, 32 if weight.is_contiguous() else weight.itemsize) for weight in weights]
        self.versioned = [weight for weight in weights if not weight.is_inference()]
        self.marks = self._marks()

    def _marks(self) -> tuple[list[int], bytes]:
        if not self.addresses:  # so that a model can be made, and an ONNX base run, without the extension
            return [], b""
        return list(map(_version, self.versioned)), native.kernels.first_bytes(self.addresses, self.counts)

    def fits(self, weights: Sequence[Tensor]) -> bool:
        return list(map(Tensor.data_ptr, weights)) == self.addresses and self._marks() == self.marks


class Packing(nn.Module):
    """A module with a cache of packed weights, which is dropped when it is trained, moved or loaded."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.packs = Packs()

    def packed[Packed](self, x: Tensor, pack: Callable[[], Packed], kind: Hashable = None) -> Packed | None:
        """What `pack` made of this module's weights, or None if its own layers have to run: to learn, or for hooks."""
        if not native.takes(x):
            return None
        weights: list[Any] = []
        layers: list[Any] = [self]
        for layer in layers:
            if layer is not self and (layer._forward_hooks or layer._forward_pre_hooks):
                return None
            if layer.training and isinstance(layer, nn.BatchNorm2d):
                return None
            weights += layer._parameters.values()
            weights += layer._buffers.values()
            layers += layer._modules.values()
        weights = [weight for weight in weights if weight is not None]
        if (self.training or torch.is_grad_enabled()) and any(weight.requires_grad for weight in weights):
            return None
        return self.packs.get(weights, pack, kind)

    def train(self, mode: bool = True) -> Self:
        if mode or self.training:
            self.packs.clear()
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.packs.clear()
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.packs.clear()
        super()._load_from_state_dict(*args, **kwargs)

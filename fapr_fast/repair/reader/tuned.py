"""A copy of a base that may learn, while the base itself stays frozen."""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor

from fapr_fast.bases.attached import AttachedBase
from fapr_fast.bases.base import Base, BaseOutput
from fapr_fast.bases.snapshot import frozen_copy
from fapr_fast.ops.learning.convolution import FastConvolutions


class TunedCopy(AttachedBase):
    """Its network stays in eval mode, since a few scans give poor BatchNorm statistics."""

    def train(self, mode: bool = True) -> Self:
        # A fused optimiser's steps do not show in the weights' versions.
        self.packs.clear()
        return super().train(mode)

    def mask_only(self, images: Tensor, prediction: Tensor | None = None) -> BaseOutput:
        if not (self.training and torch.is_grad_enabled()):
            return super().mask_only(images)
        with FastConvolutions():
            return self.outputs(images, with_features=False)


def can_be_tuned(base: Base) -> bool:
    """Whether it is a model with weights, all of which a run can store."""
    if not isinstance(base, AttachedBase):
        return False
    storable = all(isinstance(item, Tensor) for item in base.state_dict().values())
    return storable and any(weight.is_floating_point() for weight in base.network.parameters())


def tuned_copy(base: Base) -> TunedCopy:
    if not can_be_tuned(base):
        raise ValueError("tuned_copy needs a base that is a model with weights, not saved predictions")
    copy = frozen_copy(base).float()
    copy.__class__ = TunedCopy
    assert isinstance(copy, TunedCopy)
    for weight in copy.network.parameters():
        weight.requires_grad_(weight.is_floating_point())
    return copy


def difference(copy: TunedCopy, base: Base) -> dict[str, Tensor]:
    """How far each of the copy's weights has moved. Its buffers never do."""
    state = copy.state_dict()
    return {name: state[name] - weight for name, weight in _tunable(base).items()}


def changed(base: Base, changes: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state of the copy that has this `difference`."""
    weights = _tunable(base).items()
    return base.state_dict() | {name: weight + changes[name].to(weight.device) for name, weight in weights}


def _tunable(base: Base) -> dict[str, Tensor]:
    weights = base.get_submodule("network").named_parameters("network", remove_duplicate=False)
    return {name: weight.detach() for name, weight in weights if weight.is_floating_point()}

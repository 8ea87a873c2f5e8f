"""What FAPR and every baseline share: the way from a scan to a mask, and the hooks that `fit` calls."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from fapr_fast.repair.scans import carry_over, check_scans, in_unit_range, resize

if TYPE_CHECKING:
    from fapr_fast.bases import Base, BaseOutput


class Result(NamedTuple):
    mask: Tensor  # (N, 1, H, W) bool, at the input's size
    probability: Tensor  # likewise
    states: tuple[Tensor, ...]  # at the working size, from the base's map to the last repaired one
    gates: tuple[Tensor, ...]  # at the working size
    missed: Tensor  # (N,) bool: routed through the miss stage
    rolled_back: Tensor  # (N,) bool: the base's map was restored


class Refined(NamedTuple):
    """A method's work, at the working size."""

    states: tuple[Tensor, ...]  # probability maps, the base's first and the method's last
    gates: tuple[Tensor, ...] = ()
    missed: Tensor | None = None
    rolled_back: Tensor | None = None

    def chosen(self) -> Tensor:
        """The last state, or the first for the scans that are rolled back."""
        if self.rolled_back is None:
            return self.states[-1]
        return torch.where(self.rolled_back.view(-1, 1, 1, 1), self.states[0], self.states[-1])


class Example(NamedTuple):
    """A batch of labelled scans at the working size, with what the base made of them."""

    images: Tensor
    output: "BaseOutput"
    truth: Tensor  # (N, 1, H, W) float32, 0 or 1


class Calibrated(nn.Module):
    """A module whose own buffers stay in FP32 when it is cast lower: in BF16, a threshold of 0.9985 would be 1."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        exact = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, before in exact.items():
            if (after := self.get_buffer(name)).itemsize < torch.float32.itemsize:
                setattr(self, name, before.to(after.device, torch.float32))
        return self


class Method(nn.Module):
    """A frozen base, and a way to improve its masks.

    A subclass gives `name`, `settings` and `refine`. One with weights also gives `loss`, and one with
    something to tune gives `calibrate`. A run stores the settings and every parameter and buffer.

    `accepted` is the verdict of `fit`. While it is False every scan is rolled back to the base's mask;
    set it to True to get the repaired masks all the same.
    """

    name: ClassVar[str]
    like: Tensor  # follows `.to()`, so that it has the model's dtype and device

    def __init__(self, base: "Base") -> None:
        super().__init__()
        if not isinstance(base, nn.Module) or not hasattr(base, "needs_prediction"):
            raise TypeError(f"base must come from fapr_fast.attach(model), got {type(base).__name__}")
        self.base = base
        self.accepted = True
        device = next((weight.device for weight in base.parameters()), None)
        self.register_buffer("like", torch.zeros((), device=device), persistent=False)

    def settings(self) -> dict[str, Any]:
        """The constructor's keyword arguments, resolved and ready for JSON."""
        return {}

    def recipe(self) -> Mapping[str, Any]:
        """Where this method's training departs from the defaults of `training.Recipe`."""
        return {}

    def reads_features(self) -> bool:
        return True

    def refine(self, images: Tensor, output: "BaseOutput") -> Refined:
        raise NotImplementedError

    def loss(self, example: Example) -> Mapping[str, Tensor]:
        """Named scalar terms, whose sum is minimised. Randomness must come from torch's global generator."""
        raise NotImplementedError

    def calibrate(self, validation: Iterable[Example]) -> None:
        """Tune buffers after training, in eval mode and without gradients. `validation` can be read repeatedly."""

    def forward(self, images: Tensor, prediction: Tensor | None = None) -> Result:
        """`images` are (N, 1 or 3, H, W) in [0, 1]. `prediction`, (N, 1, H, W), is for masks-only use."""
        return self._checked(images, prediction, repaired=True)

    def unrepaired(self, images: Tensor, prediction: Tensor | None = None) -> Result:
        """The base's own result."""
        return self._checked(images, prediction, repaired=False)

    def _checked(self, images: Tensor, prediction: Tensor | None, repaired: bool) -> Result:
        check_scans(images, prediction, self.base.needs_prediction, self.like.device)
        if prediction is not None:
            prediction = in_unit_range(prediction, "prediction")
        result = self.run(in_unit_range(images, "images"), prediction, repaired)
        # NaN from the weights would otherwise pass for an empty mask.
        return result._replace(probability=in_unit_range(result.probability, "the model's output"))

    def run(self, images: Tensor, prediction: Tensor | None = None, repaired: bool = True) -> Result:
        """`forward` for inputs that are known to be good."""
        size, working = images.shape[2:], resize(images, self.base.size).to(self.like.dtype)
        base = self.base if self.reads_features() else self.base.mask_only
        output = base(working, None if prediction is None else resize(prediction, self.base.size))
        refined = self.refine(working, output) if repaired else Refined((output.probability,))
        none = images.new_zeros(images.shape[0], dtype=torch.bool)
        if repaired and not self.accepted:
            refined = refined._replace(rolled_back=~none)
        probability = resize(refined.chosen(), size)
        if prediction is not None:
            probability = carry_over(prediction, resize(refined.states[0], size), probability).clamp(0, 1)
        flags = (none if flag is None else flag for flag in (refined.missed, refined.rolled_back))
        return Result(probability >= 0.5, probability, refined.states, refined.gates, *flags)

    # A Python flag costs no device synchronisation; as a tensor it travels with the weights.
    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.accepted)

    def set_extra_state(self, state: Tensor) -> None:
        self.accepted = bool(state)

"""What FAPR and every baseline share: the way from a scan to a mask, and the hooks that `fit` calls."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from fapr_fast.metrics import MASK_THRESHOLD
from fapr_fast.ops.backends import runs_definition
from fapr_fast.ops.frozen.crowding import uncrowded
from fapr_fast.ops.frozen.native import HAS_LOW_PRECISION, takes
from fapr_fast.ops.precision import low_precision
from fapr_fast.repair.calibration import Calibration
from fapr_fast.repair.confidence import is_drawn
from fapr_fast.repair.result import Flag, Refined, Result
from fapr_fast.repair.scans import carry_over, check_scans, in_unit_range, is_blank, resize

if TYPE_CHECKING:
    from fapr_fast.bases import Base, BaseOutput


class Route(NamedTuple):
    """A costly part of a method that only some scans go through."""

    name: str
    reported_as: str  # the field of `fit`'s report that holds the share of scans that took it
    usual_share: float  # where there is no report


class Example(NamedTuple):
    """A batch of labelled scans at the working size, with what the base made of them."""

    images: Tensor
    output: "BaseOutput"
    truth: Tensor  # (N, 1, H, W) float32, 0 or 1


class Method(nn.Module):
    """A frozen base, and a way to improve its masks.

    A subclass gives `name`, `settings` and `refine`. One with weights also gives `loss`, and one with
    something to tune gives `calibrate`. A run stores the settings and every parameter and buffer.

    `accepted` is the verdict of `fit`. While it is False every scan is rolled back to the base's mask;
    set it to True to get the repaired masks all the same. `precision` and `route` are those of `load`.
    """

    name: ClassVar[str]
    reads_features: ClassVar[bool] = True
    has_rollback: ClassVar[bool] = False
    optional_route: Route | None = None
    like: Tensor  # follows `.to()`, so that it has the model's dtype and device

    def __init__(self, base: "Base") -> None:
        super().__init__()
        if not isinstance(base, nn.Module) or not hasattr(base, "needs_prediction"):
            raise TypeError(f"base must come from fapr_fast.attach(model), got {type(base).__name__}")
        self.base = base
        self.accepted, self.precision, self.route = True, "auto", "auto"
        device = next((weight.device for weight in base.parameters()), None)
        self.register_buffer("like", torch.zeros((), device=device), persistent=False)
        self.calibration = Calibration().to(device)

    def settings(self) -> dict[str, Any]:
        """The constructor's keyword arguments, resolved and ready for JSON."""
        return {}

    def recipe(self) -> Mapping[str, Any]:
        """Where this method's training departs from the defaults of `training.Recipe`."""
        return {}

    def step_names(self) -> tuple[str, ...]:
        """What the states after the base's are called. Steps without a name are numbered."""
        return ()

    def force_route(self, taken: bool) -> None:
        """Send every scan through the `optional_route` from now on, or none."""

    def takes_low_precision(self, images: Tensor) -> bool:
        """Only a CPU has the kernels, and they pass no gradient. A rejected repair returns the base's exact masks."""
        plain_inference = images.is_cpu and not (self.training or images.requires_grad or runs_definition(images))
        if not (plain_inference and HAS_LOW_PRECISION) or torch.compiler.is_compiling():
            return False
        return self.precision == "auto" and self.accepted and bool(self.calibration.faithful)

    def base_output(self, images: Tensor, prediction: Tensor | None = None) -> "BaseOutput":
        return (self.base if self.reads_features else self.base.mask_only)(images, prediction)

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
        with uncrowded() if not self.training and takes(images) else nullcontext():
            if prediction is not None:
                prediction = in_unit_range(prediction, "prediction")
            result = self.run(in_unit_range(images, "images"), prediction, repaired)
            # NaN from the weights would otherwise pass for an empty mask.
            return result._replace(probability=in_unit_range(result.probability, "the model's output"))

    def run(self, images: Tensor, prediction: Tensor | None = None, repaired: bool = True) -> Result:
        """`forward` for inputs that are known to be good."""
        size, working = images.shape[2:], resize(images, self.base.size).to(self.like.dtype)
        none = images.new_zeros(images.shape[0], dtype=torch.bool)
        low = repaired and self.takes_low_precision(working)
        with low_precision(bf16=bool(self.calibration.bf16)) if low else nullcontext():
            output = self.base_output(working, None if prediction is None else resize(prediction, self.base.size))
            prior = output.probability
            refined = self.refine(working, output) if repaired else Refined((prior,), routed=none)
        blank = is_blank(working)
        flag = blank.to(torch.uint8) if refined.flag is None else refined.flag.masked_fill(blank, Flag.BLANK)
        flagged = flag.bool()
        rolled_back = flagged if refined.rolled_back is None else flagged | refined.rolled_back
        rolled_back = rolled_back if self.accepted else ~none
        chosen = refined._replace(rolled_back=rolled_back).chosen()
        probability = resize(chosen, size)
        if prediction is not None:
            probability = self.with_detail(prediction, resize(prior, size), probability)
        return Result(
            mask=probability >= MASK_THRESHOLD,
            probability=probability,
            confidence=self.calibration.confidence(chosen, refined.witness).masked_fill(flagged, 0),
            routed=~none if refined.routed is None else refined.routed,
            cleared=none if chosen is prior else is_drawn(prior) & ~is_drawn(chosen),
            missed=none if refined.missed is None else refined.missed,
            rolled_back=rolled_back if repaired else none,
            flag=flag,
            steps=refined.states,
            step_gates=refined.gates,
        )

    def with_detail(self, prediction: Tensor, before: Tensor, after: Tensor) -> Tensor:
        """The repair of a saved prediction, from the working size's maps, both resampled to the prediction's size."""
        return carry_over(prediction, before, after, self.calibration.detail_lasts.to(after.device)).clamp(0, 1)

    def own_state(self) -> dict[str, Tensor]:
        """What a run or a checkpoint stores: the state without the base's weights."""
        return {name: value for name, value in self.state_dict().items() if not name.startswith("base.")}

    def load_own_state(self, state: Mapping[str, Tensor]) -> list[str]:
        """Load what `own_state` gave, or any part of `state_dict`. Returns the names that were missing or unknown."""
        if unknown := state.keys() - self.state_dict().keys():
            return sorted(unknown)
        return [name for name in self.load_state_dict(state, strict=False).missing_keys if not name.startswith("base.")]

    # A Python flag costs no device synchronisation; as a tensor it travels with the weights.
    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.accepted)

    def set_extra_state(self, state: Tensor) -> None:
        self.accepted = bool(state)

"""Which of a model's outputs is the mask, and how it becomes the lesion's probability."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fapr_fast.bases.base import Size, size_text
from fapr_fast.bases.discovery.layout import PATCH_SIZES
from fapr_fast.bases.discovery.trace import CHANNELS_FIRST, CHANNELS_LAST, LAYERS, Trace, Value, ancestors

KINDS = {"auto": "auto", "logits": "logits", "probability": "probability", "probabilities": "probability"}
MAIN_KEYS = ("[out]", "[logits]", "[output]", "[main]", "[pred]", "[seg]", "[mask]")
LOGIT_EPS = 1e-6
ROUNDING = 1e-6
# The functions that make a probability, and those whose result is not one, whatever they are given.
SQUASHING = {f"{name}()" for name in ("sigmoid", "special_expit", "hardsigmoid", "softmax", "special_softmax", "exp")}
DECIDING = {f"{name}()" for name in ("gt", "ge", "lt", "le", "eq", "argmax")}
UNBOUNDED = LAYERS | CHANNELS_FIRST | CHANNELS_LAST | {"log()", "logit()", "special_logit()", "log_softmax()"}


@dataclass(frozen=True)
class Head:
    item: str  # the path into the model's output
    kind: str  # logits or probability
    label: int | None  # the lesion's channel, where there are several

    def __call__(self, scores: Tensor, size: Size, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The lesion's probability and logits, (N, 1, *size)."""
        scores = scores.to(dtype)
        scores = scores.unsqueeze(1) if scores.dim() == 3 else scores
        if scores.shape[2:] != size:
            if not spans(scores.shape[2:], size):
                raise ValueError(f"the model turns a {size_text(size)} image into a {size_text(scores.shape[2:])} mask")
            scores = F.interpolate(scores, size, mode="bilinear")
        lesion = scores if self.label is None else scores[:, self.label : self.label + 1]
        if self.kind == "probability":
            return lesion.contiguous(), logit(lesion)
        if self.label is not None:
            others = torch.cat([scores[:, : self.label], scores[:, self.label + 1 :]], 1)
            lesion = lesion - others.logsumexp(1, keepdim=True)
        return lesion.sigmoid(), lesion


def logit(probability: Tensor) -> Tensor:
    # In half precision, 1 - LOGIT_EPS rounds to 1.
    return probability.float().logit(LOGIT_EPS).to(probability.dtype)


def spans(mask: Sequence[int], image: Size) -> bool:
    """Whether a mask is the whole image at some stride. A cropped one, if resized, would be misaligned."""
    return any(
        all(side in (whole // stride, -(-whole // stride)) for side, whole in zip(mask, image, strict=True))
        for stride in PATCH_SIZES
    )


def choose_head(trace: Trace, kind: str, select: int | str | None, label: int | None) -> Head:
    item = _choose_output(trace, label) if select is None else _selected(trace, select)
    scores = trace.tensors[item]
    classes = _classes(trace.outputs[item])
    if label is None and classes > 2:
        raise ValueError(f"the model gives {classes} classes: say which is the lesion with label= (--base-label)")
    if label is not None and label >= classes:
        raise ValueError(f"label must be below the model's {classes} output channels, got {label}")
    if not scores.is_floating_point():
        raise TypeError(f"the model must return logits or probabilities, but its output has dtype {scores.dtype}")
    kind = output_kind(trace, item) if kind == "auto" else kind
    if kind == "probability" and (scores.min() < 0 or scores.max() > 1 + ROUNDING):
        raise ValueError(
            f"the model's output runs from {scores.min():.3g} to {scores.max():.3g}, so it is no probability: "
            'scale it to [0, 1], or say output="logits" (--base-output logits)'
        )
    return Head(item, kind, None if classes == 1 else 1 if label is None else label)


def output_kind(trace: Trace, item: str) -> str:
    """The output is a probability if a sigmoid or softmax follows the last layer on every way to it."""
    last = _last_steps(trace.outputs[item])
    scores = trace.tensors[item]
    if not last or last & UNBOUNDED or scores.min() < 0:
        return "logits"
    if "" not in last:
        return "probability"
    if scores.max() > 1:
        return "logits"
    raise ValueError(
        "the model's last step is hidden, as in TorchScript or ONNX, and its output may be logits or a probability: "
        "say which with output= (--base-output)"
    )


def _last_steps(output: Value) -> set[str]:
    """The last function that sets the range, on each way to the output. It is "" for code that cannot be seen."""
    found, seen, pending = set(), set(), [output]
    while pending:
        if (value := pending.pop()) in seen or not value.sources:
            continue
        seen.add(value)
        if not value.function or value.function in SQUASHING | DECIDING | UNBOUNDED:
            found.add(value.function)
        else:  # `type_as` and its like take no values from their second tensor
            pending += value.sources[:1] if value.function.endswith(("_as()", "to()")) else value.sources
    return found


def _classes(value: Value) -> int:
    return value.shape[1] if len(value.shape) == 4 else 1


def _masks(trace: Trace) -> dict[str, Value]:
    return {
        item: value
        for item, value in trace.outputs.items()
        if len(value.shape) in (3, 4) and value.shape[0] == trace.batch and spans(value.shape[-2:], trace.image)
    }


def _listing(trace: Trace) -> str:
    shapes = (f"{item} {tuple(tensor.shape)}".strip() for item, tensor in trace.tensors.items())
    return f"for {trace.batch} images of {size_text(trace.image)}, the candidates are {', '.join(shapes) or 'none'}"


def _selected(trace: Trace, select: int | str) -> str:
    if isinstance(select, int):
        count = len(trace.tensors)
        item = list(trace.tensors)[select] if -count <= select < count else None
    else:
        item = select if select.startswith("[") else f"[{select}]"
    if item is None or item not in _masks(trace):
        raise ValueError(f"select={select!r} is not a mask among the model's outputs: {_listing(trace)}")
    return item


def _choose_output(trace: Trace, label: int | None) -> str:
    masks = _masks(trace)
    if not masks:
        raise ValueError(f"no output of the model is a mask of the whole image: {_listing(trace)}")
    if named := [key for key in MAIN_KEYS if key in masks]:
        return named[0]
    if label is None:
        masks = {item: value for item, value in masks.items() if _classes(value) <= 2} or masks
    finest = max(value.shape[-1] for value in masks.values())
    masks = {item: value for item, value in masks.items() if value.shape[-1] == finest}
    # Deep supervision puts the main output first or last. Either way, it has been through the most layers.
    layers = {item: {v for v in ancestors([value]) if v.function in LAYERS} for item, value in masks.items()}
    deepest = max(masks, key=lambda item: len(layers[item]))
    items, main = list(masks), masks[deepest]
    others = [value for item, value in masks.items() if item != deepest]
    refines_others = all(used <= layers[deepest] for used in layers.values())
    is_sharpest = all(_drawn_width(other) < _drawn_width(main) for other in others)
    if deepest == items[0] or (deepest == items[-1] and len(items) > 2) or refines_others or is_sharpest:
        return deepest
    raise ValueError(f"cannot tell which output is the mask: choose one with select=; {_listing(trace)}")


def _drawn_width(value: Value) -> int:
    """The width at which the last layer computed a mask, before any upsampling."""
    while value.sources and value.function not in LAYERS:
        value = max(value.sources, key=lambda source: source.layers)
    return value.shape[-1]

"""Any PyTorch segmentor as a base."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fapr_fast.bases.base import Base, BaseOutput, SizeOption, level_size, size_text, working_size
from fapr_fast.bases.discovery.head import KINDS, output_kind
from fapr_fast.bases.discovery.layout import resample
from fapr_fast.bases.discovery.taps import install_hooks, run_tapped
from fapr_fast.bases.discovery.trace import Trace
from fapr_fast.bases.discovery.wiring import NATIVE_PROBE, Wiring, first_weight, probe, probe_inputs
from fapr_fast.bases.fusion.fused_pass import fused_pass
from fapr_fast.bases.fusion.recording import Forward
from fapr_fast.bases.networks.onnx_file import OnnxNetwork
from fapr_fast.bases.preprocessing import (
    IMAGENET_AFFINES,
    PREPROCESSING,
    Preprocess,
    preprocess_name,
    preprocessed,
    resolve_preprocess,
    with_channels,
)
from fapr_fast.bases.snapshot import frozen_copy, tensors_in
from fapr_fast.ops.checks import autocast_dtype, check_count
from fapr_fast.ops.frozen.native import takes
from fapr_fast.ops.frozen.packing import Packing
from fapr_fast.ops.frozen.parts import in_parts
from fapr_fast.ops.frozen.resample import interleave
from fapr_fast.ops.precision import in_bf16, in_low_precision


class AttachedBase(Packing, Base):
    """A frozen network, with the preprocessing before it and the taps inside it. It owns the network."""

    def __init__(
        self, network: nn.Module, preprocess: Preprocess, size: SizeOption, wiring: Wiring, fuse: bool = False
    ) -> None:
        super().__init__(size, wiring.channels)
        self.network = network
        self.preprocess = preprocess
        self.wiring = wiring
        # How to build the network again, for one that came from a folder or a file.
        self.config: dict[str, Any] | None = None
        self.fuse = fuse
        install_hooks(network, wiring.taps)
        if isinstance(network, OnnxNetwork) and self.size:
            network.size = self.size

    def train(self, mode: bool = True) -> Self:
        # Not passed on to the network, whose BatchNorm statistics must stay as they are.
        self.training = mode
        return self

    @torch.no_grad()
    def forward(self, images: Tensor, prediction: Tensor | None = None) -> BaseOutput:
        return self.outputs(images)

    @torch.no_grad()
    def mask_only(self, images: Tensor, prediction: Tensor | None = None) -> BaseOutput:
        return self.outputs(images, with_features=False)

    def outputs(self, images: Tensor, with_features: bool = True, preprocess: Preprocess | None = None) -> BaseOutput:
        """`forward`, with gradients where they are on. `preprocess` stands in for the base's own."""
        size, channels = (images.shape[2], images.shape[3]), self.wiring.channels if with_features else ()
        sizes = [level_size(size, level + 1) for level in range(len(channels))]
        if not torch.compiler.is_exporting() and images.shape[0] == 0:
            # Many models reshape with -1, which an empty batch makes ambiguous.
            empty = (images.new_empty(0, count, *grid) for count, grid in zip(channels, sizes, strict=True))
            return BaseOutput(images[:, :1], images[:, :1], tuple(empty))
        has_fast_path = self.wiring.has_own_pyramid or isinstance(self.network, OnnxNetwork)
        frozen = not torch.is_grad_enabled() and takes(images)
        # A recording holds for one size only.
        fuses = frozen and size == self.size and not has_fast_path and (self.fuse or in_low_precision())
        preprocess = preprocess or self.preprocess
        if fuses and preprocess is PREPROCESSING["imagenet"] and self._takes_plain_rgb():
            inputs = interleave(images, IMAGENET_AFFINES)
        else:
            inputs = self._inputs(images, preprocess)
        padded = inputs.shape[2], inputs.shape[3]
        run: Forward = self._scores_and_taps if channels else self._scores
        if fuses:
            weights = self.packs.tensors_of(self.network)
            run = (
                self.packs.get(weights, partial(fused_pass, run, inputs.shape[1:]), (bool(channels), in_bf16())) or run
            )
        scores, *tapped = in_parts(run, inputs) if frozen and self.wiring.has_own_pyramid else run(inputs)
        probability, logits = self.wiring.head(scores, padded, images.dtype)
        features = [resample(maps, level_size(padded, level)) for level, maps in enumerate(tapped, 1)]
        if autocast_dtype(images) is None:
            features = [maps.to(images.dtype) for maps in features]
        if padded != size:
            probability, logits = _cropped(probability, size), _cropped(logits, size)
            features = [_cropped(maps, grid) for maps, grid in zip(features, sizes, strict=True)]
        return BaseOutput(probability, logits, tuple(features))

    def _takes_plain_rgb(self) -> bool:
        weights = self.packs.tensors_of(self.network)
        in_fp32 = not weights or weights[0].dtype == torch.float32
        return in_fp32 and self.wiring.image_channels == 3 and self.wiring.multiple == 1

    def _inputs(self, images: Tensor, preprocess: Preprocess) -> Tensor:
        converted = with_channels(images, self.wiring.image_channels)
        # The preprocessing or the model may work in place, and the images are the caller's.
        inputs = preprocessed(converted.clone() if converted is images else converted, preprocess)
        bottom, right = (-side % self.wiring.multiple for side in images.shape[2:])
        inputs = F.pad(inputs, (0, right, 0, bottom), "replicate") if bottom or right else inputs
        return inputs.to(first_weight(self.network).dtype)

    def _scores(self, inputs: Tensor) -> list[Tensor]:
        if self.wiring.has_own_pyramid:
            return self._scores_and_taps(inputs)[:1]
        return [tensors_in(self.network(inputs))[self.wiring.head.item]]

    def _scores_and_taps(self, inputs: Tensor) -> list[Tensor]:
        if self.wiring.has_own_pyramid:
            scores, features = self.network.logits_and_pyramid(inputs)  # type: ignore[operator]
            return [scores, *features]
        output, features = run_tapped(self.network, inputs, self.wiring.taps)
        return [tensors_in(output)[self.wiring.head.item], *features]

    @torch.no_grad()
    def ends_in_probability(self) -> bool:
        """What the model's layers say, whatever `output` it was attached with."""
        inputs = probe_inputs(self.network, self.preprocess, self.wiring.image_channels, self.size or NATIVE_PROBE)
        with suppress(ValueError):  # its last step is hidden, and its output lies within 0 to 1
            return output_kind(Trace(self.network, inputs), self.wiring.head.item) == "probability"
        return True

    def frozen_tensors(self) -> Mapping[str, Tensor]:
        return {name: item for name, item in self.network.state_dict().items() if isinstance(item, Tensor)}

    def settings(self) -> dict[str, Any]:
        return {"size": self.size, "preprocess": preprocess_name(self.preprocess), "wiring": asdict(self.wiring)}

    def describe(self) -> str:
        wiring, head = self.wiring, self.wiring.head
        padding = f", padded to a multiple of {wiring.multiple}" if wiring.multiple > 1 else ""
        places = [str(tap.site) for tap in wiring.taps] or ["logits_and_pyramid"] * len(wiring.channels)
        lines = [
            f"{type(self.network).__name__}, frozen",
            f"  input: {'RGB' if wiring.image_channels == 3 else 'grey'}, size {size_text(self.size)}{padding}",
            f"  preprocessing: {preprocess_name(self.preprocess)}",
            f"  output{head.item}: {head.kind}{'' if head.label is None else f', lesion in channel {head.label}'}",
        ]
        for level, (place, count) in enumerate(zip(places, wiring.channels, strict=True), 1):
            lines.append(f"  tap 1/{2**level}: {place}, {count} channels")
        return "\n".join(lines)


def _cropped(maps: Tensor, size: Sequence[int]) -> Tensor:
    return maps[..., : size[0], : size[1]]


@torch.inference_mode(False)
def attach(
    model: nn.Module,
    preprocess: str | Preprocess | None = None,
    output: str = "auto",
    size: SizeOption = 256,
    taps: str | Sequence[str] = "auto",
    *,
    select: int | str | None = None,
    label: int | None = None,
    fuse: bool = False,
) -> AttachedBase:
    """Make a base from a frozen copy of `model`. Print the result to see the taps that were chosen.

    `preprocess` maps images in [0, 1] to the model's input; it is a function, a name such as "imagenet", or None.
    `output` says whether the model returns "logits" or a "probability"; "auto" looks for a final sigmoid or softmax.
    `size` is the working size: a number, a (height, width) pair, or None for each image's own.
    `taps` is "auto" or the names of up to six modules.
    `select` picks one of several outputs by index or key, and `label` picks the lesion among several classes.
    `fuse` runs the convolutions on our CPU kernels, with BatchNorm folded in; results then differ by rounding.
    """
    if output not in KINDS:
        raise ValueError(f'output must be "auto", "logits" or "probability", got {output!r}')
    if label is not None:
        check_count("label", label, 0)
    names = None if taps == "auto" else [taps] if isinstance(taps, str) else list(taps)
    if names is not None and (not names or not all(isinstance(name, str) for name in names)):
        raise TypeError(f'taps must be "auto" or a list of module names, got {taps!r}')
    size, prepare = working_size(size), resolve_preprocess(preprocess)
    network = frozen_copy(model)
    prepare = frozen_copy(prepare) if isinstance(prepare, nn.Module) else prepare
    wiring = probe(network, prepare, size, names, KINDS[output], select, label)
    return AttachedBase(network, prepare, size, wiring, fuse)

"""An ONNX file as a network. ONNX Runtime defines its results, and OpenVINO gives them in bf16."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fapr_fast.bases.base import size_text, working_size
from fapr_fast.bases.fusion.recording import Forward
from fapr_fast.bases.runtimes import onnx_session, openvino_pass
from fapr_fast.extras import require
from fapr_fast.ops.backends import values_are_hidden
from fapr_fast.ops.frozen.packing import Packing
from fapr_fast.ops.precision import in_bf16, low_precision

ONNX = "onnx"
PLACEHOLDER = "fapr"  # the domain of the operator that stands for the file in an export
MAX_BYTES = 2**31 - 1  # protobuf's limit
DTYPES = {"tensor(float)": torch.float32, "tensor(float16)": torch.float16, "tensor(double)": torch.float64}
SQUASHING = {"Sigmoid", "HardSigmoid", "Softmax", "Greater", "GreaterOrEqual"}
# Neither kind makes logits of probabilities. A result that is scaled beyond 1 is refused when the base is attached.
REARRANGING = {"Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather", "Concat"}
SCALING = {"Resize", "Clip", "Add", "Mul", "Div", "ReduceMean"}


class OnnxNetwork(Packing):
    """Takes (N, C, H, W) whatever batch and layout the file has, and returns its outputs by name."""

    def __init__(self, model: bytes) -> None:
        super().__init__()
        self.model = model
        ports = (session := self._session()).get_inputs()
        if len(ports) != 1 or len(ports[0].shape) != 4 or ports[0].type not in DTYPES:
            listing = ", ".join(f"{port.name}, a {port.type} of shape {port.shape}" for port in ports)
            raise ValueError(f"an ONNX base takes one batch of images in floating point, but this one takes {listing}")
        self.port, self.dtype = ports[0].name, DTYPES[ports[0].type]
        self.names = [port.name for port in session.get_outputs()]
        self.scores = [port.name for port in session.get_outputs() if port.type in DTYPES]
        if not self.scores:
            raise ValueError("it returns classes, not scores: export it without its argmax, or repair its saved masks")
        batch, *sides = (side if isinstance(side, int) and side > 0 else None for side in ports[0].shape)
        self.batch, self.channels_last = batch or 1, sides[2] in (1, 3) and sides[0] not in (1, 3)
        # OpenVINO compiles for one size. Where the file fixes none, its base sets the working size here.
        self.size = tuple(sides[:2] if self.channels_last else sides[1:])

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> Self:
        return cls(b"".join(tensor.numpy().tobytes() for tensor in state.values()))

    def get_extra_state(self) -> Tensor:
        """The file stands for the weights, in a run and in its fingerprint."""
        return torch.from_numpy(np.frombuffer(self.model, np.uint8).copy())

    def set_extra_state(self, state: Tensor) -> None:
        if state.cpu().numpy().tobytes() != self.model:
            raise ValueError("an ONNX base cannot take another's weights")

    def _session(self) -> Any:
        require("onnxruntime")
        try:
            with low_precision(False):
                return self.packs.get([], partial(onnx_session, self.model))
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise ValueError(f"ONNX Runtime cannot load the model: {' '.join(str(error).split())[:300]}") from None

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        inputs = images.detach().to("cpu", self.dtype)
        inputs = inputs.permute(0, 2, 3, 1) if self.channels_last else inputs
        if values_are_hidden():
            results = self._placeholder(inputs.unsqueeze(1).expand(-1, self.batch, -1, -1, -1))
        else:
            run = torch.compiler.disable(self._in_batches) if torch.compiler.is_compiling() else self._in_batches
            results = run(inputs, may_round=images.shape[2:] == self.size)
        return {name: self._as_maps(maps).to(images.device) for name, maps in results.items()}

    def _maps_among(self, results: Sequence[Tensor], least_axes: int) -> dict[str, Tensor]:
        named = zip(self.names, results, strict=True)
        return {name: result for name, result in named if name in self.scores and result.dim() >= least_axes}

    def _as_maps(self, maps: Tensor) -> Tensor:
        is_last = maps.dim() == 4 and maps.shape[3] < maps.shape[1] and (self.channels_last or maps.shape[3] <= 2)
        return maps.permute(0, 3, 1, 2) if is_last else maps

    def _in_batches(self, inputs: Tensor, may_round: bool) -> dict[str, Tensor]:
        """An open batch takes one image, since an exporter often bakes its example's batch into a reshape."""
        run: Forward = self._exact
        if may_round and in_bf16():
            shape = self.batch, *inputs.shape[1:]
            rounded = self.packs.get([], partial(self._in_bf16, shape), shape)
            run = rounded or run
        filled = torch.cat([inputs, *[inputs[-1:]] * (-len(inputs) % self.batch)])
        parts = [self._maps_among(run(batch.contiguous()), 3) for batch in filled.split(self.batch)]
        return {name: torch.cat([part[name] for part in parts])[: len(inputs)] for name in parts[0]}

    def _exact(self, inputs: Tensor) -> list[Tensor]:
        session = self._session()
        try:
            return [torch.from_numpy(result) for result in session.run(None, {self.port: inputs.numpy()})]
        except Exception as error:
            raise ValueError(f"ONNX Runtime cannot run the base: {' '.join(str(error).split())[:300]}") from None

    def _in_bf16(self, shape: Sequence[int]) -> Forward | None:
        noise = torch.randn(*shape, generator=torch.Generator().manual_seed(0), device="cpu", dtype=self.dtype)
        return openvino_pass(self.model, noise, self._exact(noise), bf16=True)

    def _placeholder(self, batches: Tensor) -> dict[str, Tensor]:
        """Each image fills a batch of its own."""
        if not torch.onnx.is_in_onnx_export():
            raise ValueError("an ONNX base hides its layers, so they cannot be traced or counted")
        zeros = np.zeros(list(map(int, batches.shape[1:])), str(self.dtype).removeprefix("torch."))
        results = self._session().run(None, {self.port: zeros})
        symbols = torch.onnx.ops.symbolic_multi_out(
            f"{PLACEHOLDER}::Base",
            [batches],
            dtypes=[getattr(torch, result.dtype.name) for result in results],
            shapes=[(batches.shape[0], *result.shape) for result in results],
            version=1,
        )
        return {name: maps[:, 0] for name, maps in self._maps_among(symbols, 4).items()}


def open_onnx(path: Path) -> tuple[OnnxNetwork, dict[str, Any], dict[str, Any]]:
    """The network, its config, and what the file says about attaching it. Weights in a file beside it are taken in."""
    onnx = require("onnx")
    try:
        _require_within_limit({path})
        model = onnx.load(path, "protobuf", load_external_data=False)
        entries = (entry for weight in model.graph.initializer for entry in weight.external_data)
        _require_within_limit({path, *(path.parent / entry.value for entry in entries if entry.key == "location")})
        onnx.load_external_data_for_model(model, str(path.parent))
        network = OnnxNetwork(model.SerializeToString())
    except ImportError:
        raise
    except Exception as error:  # protobuf's, onnx's and our own
        raise ValueError(f"{path} is damaged, or cannot be a base: {error}") from None
    implied: dict[str, Any] = {"size": network.size} if all(network.size) else {}
    if set(network.scores) <= _probabilities(model.graph, network.port):
        implied["output"] = "probability"
    return network, {"arch": ONNX}, implied


def check_onnx_options(path: str | Path, implied: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    if options.get("taps", "auto") != "auto":
        raise ValueError(f"{path} hides its layers, so taps (--taps) cannot apply")
    if (fixed := implied.get("size")) and working_size(options.get("size", fixed)) != fixed:
        raise ValueError(f"{path} takes images of {size_text(fixed)} alone, so leave size (--size) out")


def _require_within_limit(files: set[Path]) -> None:
    if (size := sum(file.stat().st_size for file in files)) > MAX_BYTES:
        raise ValueError(f"it holds {size / 2**30:.1f} GiB, and the limit is 2 GiB")


def _probabilities(graph: Any, port: str) -> set[str]:
    """The values that have a sigmoid, softmax or threshold after the last layer, on every way from the image."""
    squashed = {port: False}
    for node in graph.node:
        sources = [squashed[name] for name in node.input if name in squashed]
        if sources and node.op_type != "Shape":
            verdict = node.op_type in SQUASHING or (node.op_type in REARRANGING | SCALING and all(sources))
            squashed |= dict.fromkeys(node.output, verdict)
    return {name for name, verdict in squashed.items() if verdict}

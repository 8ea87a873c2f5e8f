"""One ONNX file for base, repair and rollback, which ONNX Runtime runs without this package."""

import copy
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fapr_fast.bases.base import Size, SizeOption, size_text, working_size
from fapr_fast.bases.networks.onnx_embedding import embed, opset_of
from fapr_fast.bases.networks.onnx_file import OnnxNetwork
from fapr_fast.bases.runtimes import onnx_session
from fapr_fast.data.phantoms import phantom
from fapr_fast.extras import require
from fapr_fast.files import staged_file
from fapr_fast.ops.backends import reference
from fapr_fast.repair.method import Method
from fapr_fast.repair.scans import resize

OUTPUTS = ("probability", "mask", "missed", "rolled_back")
OPSET = 18
TOLERANCE = 1e-4
MAX_BYTES = 2**31 - 2**26  # protobuf's limit on one file, less room for the graph


def export(model: Method, out: str | Path, size: SizeOption = None, *, confidence: bool = False) -> float:
    """Write `model` to `out`, and return the largest difference in probability seen when the file was checked.

    The file takes any batch and image size. Only a model with no working size needs `size`, and then takes that alone.
    `confidence` adds a fifth output of that name.
    """
    out, fixed = Path(out), working_size(size)
    if out.exists():
        raise FileExistsError(f"{out} already exists: choose another output")
    if not isinstance(model, Method):
        raise TypeError(f"model must be a repair method, such as fapr_fast.load returns, got {type(model).__name__}")
    working = model.base.size or fixed
    if working is None:
        raise ValueError("a run at native size exports for one image size: give it with size= (--size HEIGHTxWIDTH)")
    if fixed not in (None, working):
        raise ValueError(f"the run works at {size_text(working)} and its file takes any image size: leave size out")
    if sum(tensor.nbytes for tensor in model.parameters()) > MAX_BYTES:
        raise ValueError("the weights cannot be exported: one ONNX file holds at most 2 GB")
    for package in ("onnxscript", "onnxruntime", "onnx"):
        require(package)
    model = copy.deepcopy(model).to("cpu", torch.float32).eval().requires_grad_(False)
    with torch.no_grad(), reference(), staged_file(out, replace=False) as scratch:
        onnx_bases = [module for module in model.modules() if isinstance(module, OnnxNetwork)]
        opset = max([OPSET, *map(opset_of, onnx_bases)])
        exported = _convert(model, working, OUTPUTS + ("confidence",) * confidence, opset).model_proto
        for network in onnx_bases:
            embed(network, exported, opset)
        scratch.write_bytes(exported.SerializeToString())
        return _verify(model, scratch, working)


class _Whole(nn.Module):
    """`Method.run`, with no branch on the size or the channels of the images."""

    def __init__(self, model: Method, outputs: Sequence[str]) -> None:
        super().__init__()
        self.model, self.outputs = model, outputs

    def forward(self, images: Tensor, prediction: Tensor | None = None) -> tuple[Tensor, ...]:
        size, working = images.shape[2:], self.model.base.size
        images = resize(images, working).index_select(1, torch.arange(3).clamp(max=images.shape[1] - 1))
        result = self.model.run(images, None if prediction is None else resize(prediction, working))
        probability = resize(result.probability, size)
        if prediction is not None and working is not None:
            probability = self.model.with_detail(prediction, resize(result.steps[0], size), probability)
        result = result._replace(probability=probability, mask=probability >= 0.5)
        return tuple(getattr(result, name).clone() for name in self.outputs)


def _convert(model: Method, working: Size, outputs: Sequence[str], opset: int) -> Any:
    inputs = _scans(model, 2, 3, _other_size(model, working, (1.5, 2)))
    sides = {} if model.base.size is None else {2: "height", 3: "width"}
    shapes = {"images": {0: "batch", 1: "channels"} | sides, "prediction": {0: "batch"} | sides}
    try:
        with _quiet():
            program = torch.onnx.export(
                _Whole(model, outputs).eval(),
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes={name: shapes[name] for name in inputs},
                opset_version=opset,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ValueError(f"{model.name} on this base cannot be exported: {_cause(error)}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        # The exporter notes each node's source line, with paths from the machine that it ran on.
        node.metadata_props.clear()
    for graph in program.model.graphs():
        # ONNX Runtime would warn of each of these whenever it opens the file.
        for name, constant in list(graph.initializers.items()):
            if not constant.uses() and not constant.is_graph_output():
                del graph.initializers[name]
    return program


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter's notes are about its own workings; `_verify` judges the result."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _cause(error: BaseException) -> str:
    """The operator that failed, or else the first line of the innermost error."""
    if operator := re.search(r"target=torch\.ops\.(\w+\.\w+)", str(error)):
        return f"the operator {operator[1]} has no ONNX form"
    return str(error).strip().partition("\n")[0] if error.__cause__ is None else _cause(error.__cause__)


def _other_size(model: Method, working: Size, scales: tuple[float, float]) -> Size:
    """Another image size, if the file is to take any."""
    if model.base.size is None:
        return working
    return int(working[0] * scales[0]) + 5, int(working[1] * scales[1]) + 4


def _scans(model: Method, batch: int, channels: int, size: Size) -> dict[str, Tensor]:
    images, masks = zip(*(phantom(seed, 128) for seed in range(batch)), strict=True)
    tint = torch.tensor([1.0, 0.9, 0.8])[:channels, None, None]
    inputs = {"images": resize(torch.stack(images), size) * tint}
    if model.base.needs_prediction:
        inputs["prediction"] = 0.05 + 0.85 * resize(torch.stack(masks).float(), size)
    return inputs


def _verify(model: Method, path: Path, working: Size) -> float:
    """Run the file beside the model, on batches and sizes other than the traced ones."""
    trials = _scans(model, 1, 1, working), _scans(model, 3, 3, _other_size(model, working, (0.7, 1.8)))
    try:
        session = onnx_session(path.read_bytes())
        answers = [session.run(["probability"], {key: x.numpy() for key, x in trial.items()})[0] for trial in trials]
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise ValueError(f"ONNX Runtime cannot run {model.name} on this base: {_cause(error)}") from error
    errors = [
        torch.from_numpy(answer) - model(**trial).probability for answer, trial in zip(answers, trials, strict=True)
    ]
    worst = torch.stack([error.abs().max() for error in errors]).max().item()
    if not worst <= TOLERANCE:
        raise ValueError(
            f"{model.name} on this base cannot be exported: ONNX Runtime's probabilities differ by {worst:.2g}, "
            f"more than {TOLERANCE:g}"
        )
    return worst

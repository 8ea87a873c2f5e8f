"""OpenVINO and ONNX Runtime, each as a function from one tensor to several, on as many threads as PyTorch has."""

import threading
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from fapr_fast.bases.fusion.recording import Forward
from fapr_fast.extras import require
from fapr_fast.ops.backends import warn_once

# Rounding gives about 1e-6, and a wrong rewrite far more.
TOLERANCE = 1e-4


def same_results(results: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    pairs = (pair for pair in zip(results, expected, strict=True) if pair[1].is_floating_point())
    return all(got.shape == want.shape and (got - want).norm() <= TOLERANCE * want.norm() for got, want in pairs)


def processor_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def offers_bf16() -> bool:
    return processor_has_bf16() and find_spec("openvino") is not None


def onnx_session(model: bytes) -> Any:
    runtime = require("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    # Its idle threads would take the cores from the repair that follows.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def openvino_pass(model: bytes | Forward, inputs: Tensor, expected: Sequence[Tensor], bf16: bool) -> Forward | None:
    """An ONNX file or a function, for inputs of this shape. Where that cannot be had, a warning says why.

    It is checked in FP32, where no coarse rounding can hide a fault.
    """
    try:
        graph = _read(model, inputs) if isinstance(model, bytes) else _converted(model, inputs)
        exact = _compiled(graph, "f32")
        if same_results(exact(inputs), expected):
            return _compiled(graph, "bf16") if bf16 and processor_has_bf16() else exact
        cause = "OpenVINO gives other results than its own layers"
    except ImportError as error:
        cause = str(error)
    except Exception:  # OpenVINO's errors share no base class, and run to pages
        cause = "OpenVINO cannot take its layers"
    warn_once(f"this base runs slower than it could, because {cause}")
    return None


def _read(model: bytes, inputs: Tensor) -> Any:
    graph = require("openvino").Core().read_model(model)
    graph.reshape(list(inputs.shape))
    return graph


class _AsModule(nn.Module):
    def __init__(self, function: Forward) -> None:
        super().__init__()
        self.function = function

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.function(inputs))


def _converted(function: Forward, inputs: Tensor) -> Any:
    """`openvino.convert_model` would report its use, if the user's program has loaded the telemetry."""
    openvino = require("openvino")
    with warnings.catch_warnings(action="ignore"):
        # Tracing takes a tenth of the time of an export to ONNX.
        traced = torch.jit.trace(_AsModule(function).eval(), inputs.clone(), check_trace=False)
    decoder = require("openvino.frontend.pytorch.ts_decoder").TorchScriptPythonDecoder(
        traced, example_input=(inputs,), skip_freeze=True, shared_memory=False
    )
    frontend = openvino.frontend.FrontEndManager().load_by_framework("pytorch")
    graph = frontend.convert(frontend.load(decoder))
    graph.get_parameters()[0].set_element_type(openvino.Type.f32)
    graph.reshape(list(inputs.shape))
    return graph


def _compiled(graph: Any, precision: str) -> Callable[[Tensor], list[Tensor]]:
    lock = threading.Lock()  # a request holds the maps of one pass

    @cache
    def request(threads: int) -> Any:
        settings = {
            "INFERENCE_PRECISION_HINT": precision,
            "INFERENCE_NUM_THREADS": threads,
            "PERFORMANCE_HINT": "LATENCY",
            "ENABLE_CPU_PINNING": False,  # it would outlast the call, and hold PyTorch's threads to one core
        }
        return require("openvino").Core().compile_model(graph, "CPU", settings).create_infer_request()

    def run(inputs: Tensor) -> list[Tensor]:
        with lock:
            results = request(torch.get_num_threads()).infer([inputs.contiguous().numpy()], share_inputs=True)
        return [torch.from_numpy(result) for result in results.to_tuple()]

    return run

"""Each peer, as a function from a `Network` to a function of NumPy arrays. Slow conversions are kept in a folder."""

import copy
import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch._inductor import config as inductor

import fapr_fast as fapr
from benchmarks.peers import onnx_session, openvino_request
from fapr_fast.bases.runtimes import processor_has_bf16

COMPILED_BATCHES = (1, 8)


class Network(NamedTuple):
    module: torch.nn.Module
    calibration: list  # tuples of NumPy inputs, one training scan each
    stem: Path
    is_transformer: bool

    def file(self, suffix, write):
        path = self.stem.with_suffix(suffix)
        if not path.exists():
            write(path)
        return str(path)

    def onnx(self):
        def write(path):
            inputs = tuple(torch.from_numpy(np.concatenate([x, x])) for x in self.calibration[0])
            shapes = [{0: torch.export.Dim.DYNAMIC}] * len(inputs)
            with torch.no_grad(), fapr.reference():
                program = torch.onnx.export(self.module, inputs, dynamic_shapes=shapes, opset_version=20, verbose=False)
            program.save(path, external_data=False)

        return self.file(".onnx", write)


def eager(network):
    module = copy.deepcopy(network.module).to(memory_format=torch.channels_last)
    return functools.partial(_in_torch, module, False)


def _in_torch(module, bf16, *arrays):
    with torch.no_grad(), fapr.reference(), torch.autocast("cpu", enabled=bf16):
        results = module(*map(torch.from_numpy, arrays))
    return [(result.float() if result.is_floating_point() else result).numpy() for result in results]


def compiled(network, bf16):
    module = torch.compile(copy.deepcopy(network.module).to(memory_format=torch.channels_last), dynamic=False)

    @inductor.patch(freezing=True)
    def first_call(*arrays):
        return _in_torch(module, bf16, *arrays)

    seen = set()

    def run(*arrays):
        batch = len(arrays[0])
        if batch not in COMPILED_BATCHES:  # each size would take a minute to compile
            results = [run(*(x[row : row + 1] for x in arrays)) for row in range(batch)]
            return [np.concatenate(parts) for parts in zip(*results, strict=True)]
        if batch in seen:
            return _in_torch(module, bf16, *arrays)
        seen.add(batch)
        return first_call(*arrays)

    return run


def onnx_runtime(network, int8):
    from onnxruntime import quantization

    def quantise(path):
        # As ONNX Runtime advises: 7-bit weights where there is no VNNI, and dynamic scales for transformers.
        options = {"per_channel": True, "reduce_range": not torch.cpu._is_vnni_supported()}
        if network.is_transformer:
            return quantization.quantize_dynamic(network.onnx(), path, ["MatMul"], **options)

        class Scans(quantization.CalibrationDataReader):
            feeds = iter({"images": images} for (images,) in network.calibration)

            def get_next(self):
                return next(self.feeds, None)

        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(network.onnx(), path, Scans(), activation_type=unsigned, **options)

    session = onnx_session(network.file(".int8.onnx", quantise) if int8 else network.onnx(), spin_after_run=False)
    names = [port.name for port in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def openvino(network, precision):
    """With static shapes, for each batch size. `precision` None leaves it to OpenVINO."""
    import openvino as ov

    def quantise(path):
        import nncf

        graph = ov.Core().read_model(network.onnx())
        kind = nncf.ModelType.TRANSFORMER if network.is_transformer else None
        scans = nncf.Dataset(network.calibration, list)
        ov.save_model(nncf.quantize(graph, scans, subset_size=len(network.calibration), model_type=kind), path, False)

    path = network.file(".int8.xml", quantise) if precision == "int8" else network.onnx()

    @functools.cache
    def request(*shapes):
        graph = ov.Core().read_model(path)
        graph.reshape(dict(enumerate(map(list, shapes))))
        return openvino_request(graph, "f32" if precision == "f32" else None)

    return lambda *arrays: request(*(x.shape for x in arrays)).infer(arrays, True, True).to_tuple()


FP32_PEERS = {
    "eager": eager,
    "torch.compile": functools.partial(compiled, bf16=False),
    "ONNX Runtime": functools.partial(onnx_runtime, int8=False),
    "OpenVINO FP32": functools.partial(openvino, precision="f32"),
}
PEERS = FP32_PEERS | {
    "torch.compile bf16": functools.partial(compiled, bf16=True),
    "ONNX Runtime int8": functools.partial(onnx_runtime, int8=True),
    "OpenVINO": functools.partial(openvino, precision=None),
    "OpenVINO int8": functools.partial(openvino, precision="int8"),
}


def worth_timing():
    """Without bf16 arithmetic, OpenVINO's default is its FP32, and torch.compile's bf16 is emulated."""
    return [name for name in PEERS if processor_has_bf16() or name not in ("OpenVINO", "torch.compile bf16")]

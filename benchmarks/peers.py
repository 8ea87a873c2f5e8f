"""What a user would otherwise run: a plain module, handed to each compiler at its best settings.

Each builder takes a module and example inputs, and returns a function of no arguments that runs it on them.
Peers get torch's thread count, the inputs' precision, and inputs already in the layout that they prefer.
"""

import copy
import os
import sys

import torch
from torch._inductor import config as inductor

import fapr_fast as fapr

# A benchmark reports to nobody: both runtimes would otherwise send usage data when imported.
sys.modules["openvino_telemetry"] = None
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def channels_last(module, inputs):
    last = [x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x for x in inputs]
    return copy.deepcopy(module).to(memory_format=torch.channels_last), last


def eager(module, inputs):
    def run():
        with torch.inference_mode(), fapr.reference():
            return module(*inputs)

    return run


def eager_channels_last(module, inputs):
    return eager(*channels_last(module, inputs))


def compiled(module, inputs):
    torch.compiler.reset()
    module, inputs = channels_last(module, inputs)
    module = torch.compile(module, dynamic=False)

    def run():
        with torch.no_grad(), fapr.reference():
            return module(*inputs)

    with inductor.patch(freezing=True):
        run()
    return run


def onnx_model(module, inputs):
    with torch.no_grad(), fapr.reference():
        return torch.onnx.export(module, tuple(inputs), opset_version=20, verbose=False).model_proto.SerializeToString()


def onnx_session(model, spin_after_run=True):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Each session has its own threads, which would take the cores from a session that runs next.
    options.add_session_config_entry("session.force_spinning_stop", "0" if spin_after_run else "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def onnx_runtime(module, inputs):
    session = onnx_session(onnx_model(module, inputs))
    feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)


def openvino_request(graph, precision):
    import openvino as ov

    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,  # pinning would outlive the peer and slow what is timed next
    }
    settings |= {"INFERENCE_PRECISION_HINT": precision} if precision else {}
    return ov.Core().compile_model(graph, "CPU", settings).create_infer_request()


def openvino(module, inputs):
    """OpenVINO takes an FP32 graph, and lowers the precision itself where the processor has bf16."""
    import openvino as ov

    precision, inputs = "bf16" if inputs[0].dtype == torch.bfloat16 else "f32", [x.float() for x in inputs]
    request = openvino_request(ov.Core().read_model(onnx_model(copy.deepcopy(module).float(), inputs)), precision)
    arrays = [x.numpy() for x in inputs]
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True).to_tuple()


PEERS = {
    "eager": eager,
    "eager channels-last": eager_channels_last,
    "torch.compile": compiled,
    "ONNX Runtime": onnx_runtime,
    "OpenVINO": openvino,
}

"""An ONNX base inside the export of a run."""

from typing import Any

from fapr_fast.bases.networks.onnx_file import PLACEHOLDER, OnnxNetwork
from fapr_fast.extras import require

STANDARD = ("", "ai.onnx")  # two names of one domain


def opset_of(network: OnnxNetwork) -> int:
    imports = require("onnx").load_from_string(network.model).opset_import
    return max(each.version for each in imports if each.domain in STANDARD)


def embed(network: OnnxNetwork, exported: Any, opset: int) -> None:
    """Put the network's graph, as a loop over the images, in place of each of its placeholders."""
    onnx, own = require("onnx"), _body(network, opset)
    for index, node in enumerate(exported.graph.node):
        if node.domain == PLACEHOLDER:
            body = onnx.compose.add_prefix_graph(own.graph, f"base{index}/")
            node.CopyFrom(onnx.helper.make_node("Scan", node.input, node.output, body=body, num_scan_inputs=1))
    imports = [each for each in exported.opset_import if each.domain != PLACEHOLDER]
    imports += [each for each in own.opset_import if each.domain not in STANDARD]
    exported.ClearField("opset_import")
    exported.opset_import.extend(imports)


def _body(network: OnnxNetwork, opset: int) -> Any:
    onnx = require("onnx")
    own = require("onnx.inliner").inline_local_functions(onnx.load_from_string(network.model))
    try:
        own = onnx.version_converter.convert_version(own, opset)
    except RuntimeError as error:
        raise ValueError(f"the ONNX base cannot be brought to opset {opset}: export it again with that") from error
    ports = [port for port in own.graph.input if port.name == network.port]  # early files list their weights too
    own.graph.ClearField("input")
    own.graph.input.extend(ports)
    for node in own.graph.node:  # these name paths on the machine that wrote the file
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
    return own

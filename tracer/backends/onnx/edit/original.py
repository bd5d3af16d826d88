"""The user's target, of which each edit gets a fresh copy."""

import copy
import os
from pathlib import Path

import onnx
import onnx.inliner
import onnx_ir as ir

from tracer.backends.onnx.graph.graph import nested_nodes
from tracer.backends.onnx.graph.loading import OnnxSource, name_nodes
from tracer.backends.onnx.graph.ops import RANDOM
from tracer.backends.onnx.graph.reading import read_proto
from tracer.backends.onnx.quantize.storing import external_files


class Original:
    def __init__(self, source: OnnxSource) -> None:
        self._folder = Path()
        if isinstance(source, onnx.ModelProto):
            proto, size = copy.deepcopy(source), source.ByteSize()
        else:
            path = Path(os.path.expanduser(source))
            proto, size, self._folder = read_proto(path, "target"), path.stat().st_size, path.parent.absolute()
        self._proto = onnx.inliner.inline_local_functions(proto) if proto.functions else proto
        name_nodes(self._proto.graph)
        self.random_nodes = [node.name for node in nested_nodes(self._proto.graph.node) if node.op_type in RANDOM]
        self.size_bytes = size + sum(file.stat().st_size for file in external_files(self._proto, self._folder))

    def open(self) -> ir.Model:
        """A copy of its own, which shares the weights."""
        model = ir.serde.deserialize_model(self._proto)
        ir.external_data.set_base_dir(model.graph, self._folder)
        return model

"""Weights in 4 or 8 bits, with all else in FP32."""

import ml_dtypes
import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from emulators.affine import DynamicAffine
from tracer.backends.onnx.graph.graph import nested_nodes
from tracer.backends.onnx.quantize import preparing, protos, storing
from tracer.backends.onnx.quantize.selecting import Selection

_KERNEL_BLOCKS = (16, 32, 64, 128, 256)
_CHANNEL_OPSET, _BLOCK_OPSET = 13, 21
_CODES = {"int4": ml_dtypes.int4, "uint4": ml_dtypes.uint4, "int8": np.int8, "uint8": np.uint8}


def quantize_weights(model: ModelProto, selection: Selection) -> ModelProto:
    """A matrix product becomes the runtime's MatMulNBits. Any other weight gets a DequantizeLinear."""
    preparing.upgrade(model)
    selection.refresh()
    others = (node for node in nested_nodes(model.graph.node) if not _has_kernel(node, selection))
    formats = [format for node in others if (format := selection.placed_weight_format(node))]
    if formats:
        is_new = any(format.block_size or format.format.bits == 4 for format in formats)
        preparing.upgrade(model, _BLOCK_OPSET if is_new else _CHANNEL_OPSET)
    weights, names = protos.float_weights(model.graph), protos.Names(model.graph)
    for graph in protos.graphs(model.graph):
        writer = _Writer(graph, names)
        for node in graph.node:
            format, slot = selection.placed_weight_format(node), selection.weight_slot(node)
            if format is None or slot is None:
                writer.nodes.append(node)
            elif _has_kernel(node, selection):
                writer.block_product(node, weights[node.input[slot]], format)
                protos.import_microsoft(model)
            else:
                node.input[slot] = writer.dequantized(weights[node.input[slot]], format)
                writer.nodes.append(node)
        protos.set_nodes(graph, writer.nodes)
    return model


def _has_kernel(node: NodeProto, selection: Selection) -> bool:
    format = selection.weight_format(node)
    if format is None or node.op_type not in ("MatMul", "Gemm") or len(selection.shapes.get(node.input[1], ())) != 2:
        return False
    is_plain = all(
        protos.attribute(node, key, usual) == usual for key, usual in (("alpha", 1), ("beta", 1), ("transA", 0))
    )
    return is_plain and format.block_size in (0, *_KERNEL_BLOCKS)


class _Writer:
    """Collects one graph's new nodes. A weight that several of them read is stored once."""

    def __init__(self, graph: GraphProto, names: protos.Names) -> None:
        self.graph, self.names = graph, names
        self.nodes: list[NodeProto] = []
        self._stored: dict[tuple[str, DynamicAffine, bool], list[str]] = {}

    def dequantized(self, weight: TensorProto, format: DynamicAffine) -> str:
        key = weight.name, format, False
        if key not in self._stored:
            values, codes = storing.values_of(weight), _CODES[format.format.name]
            grid = format.fit(values)
            inputs = self._store(weight, grid.quantize(values).astype(codes), grid.scale, grid.zero_point.astype(codes))
            name = self.names.new(f"{weight.name}_DequantizeLinear")
            sizes = {"axis": format.axis, "block_size": format.block_size or None}
            self.nodes.append(helper.make_node("DequantizeLinear", inputs, [name], name, **sizes))  # type: ignore[arg-type]
            self._stored[key] = [name]
        return self._stored[key][0]

    def block_product(self, node: NodeProto, weight: TensorProto, format: DynamicAffine) -> None:
        """Written out, since a default session would turn a DequantizeLinear before a MatMul into a MatMulNBits
        that also rounds its input to int8.
        """
        is_transposed = bool(protos.attribute(node, "transB"))
        columns, depth = weight.dims if is_transposed else weight.dims[::-1]
        block = format.block_size or next((size for size in _KERNEL_BLOCKS[:3] if size >= depth), 128)
        key = weight.name, format, True
        if key not in self._stored:
            values, bits = storing.values_of(weight), format.format.bits
            grid, lift = format.fit(values), -format.format.low

            def by_column(array: np.ndarray) -> np.ndarray:
                if array.ndim == 2:
                    return array if is_transposed else array.T
                return np.broadcast_to(array.reshape(-1, 1), (columns, -(-depth // block)))

            codes = _packed(by_column(grid.quantize(values)) + lift, bits, block).reshape(
                columns, -1, block * bits // 8
            )
            offsets = [] if format.symmetric else [_packed(by_column(grid.zero_point) + lift, bits, 8 // bits)]
            self._stored[key] = self._store(weight, codes, by_column(grid.scale), *offsets)
        bias = node.input[2] if len(node.input) > 2 else ""
        product = self.names.new(f"{node.output[0]}_product") if bias else node.output[0]
        sizes = {"K": depth, "N": columns, "bits": format.format.bits, "block_size": block}
        inputs = [node.input[0], *self._stored[key]]
        self.nodes.append(
            helper.make_node("MatMulNBits", inputs, [product], node.name, None, protos.MICROSOFT, **sizes)
        )
        if bias:
            self.nodes.append(helper.make_node("Add", [product, bias], node.output, self.names.new(f"{node.name}_Add")))

    def _store(self, weight: TensorProto, *arrays: np.ndarray) -> list[str]:
        return [
            protos.add_weight(self.graph, self.names.new(f"{weight.name}_{suffix}"), np.asarray(array))
            for suffix, array in zip(("quantized", "scale", "zero_point"), arrays, strict=False)
        ]


def _packed(codes: np.ndarray, bits: int, multiple: int) -> np.ndarray:
    """Rows padded to a multiple, low bits first."""
    padded = np.pad(codes.astype(np.uint8), ((0, 0), (0, -codes.shape[1] % multiple)))
    return padded if bits == 8 else padded[:, 0::2] | padded[:, 1::2] << 4

"""Weights in 4 or 8 bits, with all else in FP32."""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from emulators.affine import DynamicAffine
from tracer.backends.onnx.graph.writing import MICROSOFT, GraphWriter, shape_of
from tracer.backends.onnx.quantize import preparing
from tracer.backends.onnx.quantize.selecting import Selection

_KERNEL_BLOCKS = (16, 32, 64, 128, 256)
_CHANNEL_OPSET, _BLOCK_OPSET = 13, 21
_IR_VERSION_OF_4_BITS = 10
_CODES = {"int4": ml_dtypes.int4, "uint4": ml_dtypes.uint4, "int8": np.int8, "uint8": np.uint8}


def quantize_weights(model: ir.Model, selection: Selection, accuracy_level: int = 0) -> ir.Model:
    """A MatMul or Gemm becomes the runtime's MatMulNBits. Any other weight gets a DequantizeLinear."""
    others = (node for node in model.graph.all_nodes() if not _has_kernel(node, selection))
    formats = [format for node in others for format in selection.placed_weight_formats(node).values()]
    if formats:
        is_new = any(format.block_size or format.format.bits == 4 for format in formats)
        preparing.upgrade(model, _BLOCK_OPSET if is_new else _CHANNEL_OPSET)
    writer = _WeightWriter(model)
    for node in list(model.graph.all_nodes()):
        for slot, format in selection.placed_weight_formats(node).items():
            weight = node.inputs[slot]
            assert weight is not None and node.graph is not None
            if _has_kernel(node, selection):
                preparing.replace_matmul(writer, node, writer.matmul_nbits(node, weight, format, accuracy_level))
            else:
                node.replace_input_with(slot, writer.dequantized(node.graph, weight, format))
    return model


def _has_kernel(node: ir.Node, selection: Selection) -> bool:
    format = selection.weight_format(node)
    if format is None or not preparing.is_plain_matmul(node) or len(shape_of(node.inputs[1])) != 2:
        return False
    return format.block_size in (0, *_KERNEL_BLOCKS)


class _WeightWriter(GraphWriter):
    """A weight that several nodes read is stored once."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self._dequantized: dict[tuple[ir.Graph, ir.Value, DynamicAffine], ir.Value] = {}
        self._packed: dict[tuple[ir.Value, DynamicAffine, bool], list[ir.Value]] = {}

    def dequantized(self, scope: ir.Graph, weight: ir.Value, format: DynamicAffine) -> ir.Value:
        key = scope, weight, format
        if key not in self._dequantized:
            values, codes = _values(weight), _CODES[format.format.name]
            grid = format.fit(values)
            inputs = self._store(weight, grid.quantize(values).astype(codes), grid.scale, grid.zero_point.astype(codes))
            sizes = {"axis": format.axis, "block_size": format.block_size or None}
            self._dequantized[key] = self.add(
                scope, "DequantizeLinear", inputs, f"{weight.name}_DequantizeLinear", **sizes
            )
        return self._dequantized[key]

    def matmul_nbits(self, node: ir.Node, weight: ir.Value, format: DynamicAffine, accuracy_level: int) -> ir.Node:
        """Written out, since a default session would turn a DequantizeLinear before a MatMul into a MatMulNBits
        that also rounds its input to int8.
        """
        is_transposed = bool(node.attributes.get_int("transB"))
        columns, depth = shape_of(weight) if is_transposed else shape_of(weight)[::-1]
        block = format.block_size or next((size for size in _KERNEL_BLOCKS[:3] if size >= depth), 128)
        key, bits = (weight, format, is_transposed), format.format.bits
        if key not in self._packed:
            values = _values(weight)
            grid, lift = format.fit(values), -format.format.low

            def by_column(array: np.ndarray) -> np.ndarray:
                if array.ndim == 2:
                    return array if is_transposed else array.T
                return np.broadcast_to(array.reshape(-1, 1), (columns, -(-depth // block)))

            codes = _packed(by_column(grid.quantize(values)) + lift, bits, block)
            codes = codes.reshape(columns, -1, block * bits // 8)
            offsets = [] if format.symmetric else [_packed(by_column(grid.zero_point) + lift, bits, 8 // bits)]
            self._packed[key] = self._store(weight, codes, by_column(grid.scale), *offsets)
        self.model.opset_imports.setdefault(MICROSOFT, 1)
        self.model.ir_version = max(self.model.ir_version, _IR_VERSION_OF_4_BITS)
        sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
        sizes |= {"accuracy_level": accuracy_level} if accuracy_level else {}
        return ir.node("MatMulNBits", [node.inputs[0], *self._packed[key]], sizes, domain=MICROSOFT, name=node.name)

    def _store(self, weight: ir.Value, *arrays: np.ndarray) -> list[ir.Value]:
        parts = zip(("quantized", "scale", "zero_point"), arrays, strict=False)
        return [self.constant(f"{weight.name}_{suffix}", array) for suffix, array in parts]


def _values(weight: ir.Value) -> np.ndarray:
    assert weight.const_value is not None
    return weight.const_value.numpy()


def _packed(codes: np.ndarray, bits: int, multiple: int) -> np.ndarray:
    """Rows padded to a multiple, low bits first."""
    padded = np.pad(codes.astype(np.uint8), ((0, 0), (0, -codes.shape[1] % multiple)))
    return padded if bits == 8 else padded[:, 0::2] | padded[:, 1::2] << 4

"""Rounders as ONNX nodes: into a format's own type, and back to float32."""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from emulators.affine import UINT8, Affine, ClippedFormat, DynamicAffine, IntFormat, container_of
from emulators.floats import FloatRounder, rounder_for_dtype
from emulators.rounder import Rounder
from tracer.backends.onnx.edit.graph_builder import GraphBuilder
from tracer.backends.onnx.golden.weights import Weight
from tracer.backends.onnx.graph.writing import MICROSOFT
from tracer.core.errors import CannotRun

DYNAMIC_UINT8 = DynamicAffine(UINT8)
_NARROW_FLOATS = {rounder_for_dtype(np.dtype(kind)): np.dtype(kind) for kind in (np.float16, ml_dtypes.bfloat16)}
# The opsets from which the standard QuantizeLinear has an axis, and 4 and 16 bits. ONNX Runtime's own always has.
_AXIS_OPSET, _WIDE_OPSET = 13, 21


def code_type(format: IntFormat) -> np.dtype:
    name = container_of(format).name
    return np.dtype(getattr(ml_dtypes, name, name))


class Roundings:
    def __init__(self, builder: GraphBuilder) -> None:
        self._builder = builder
        self._parameters: dict[Affine, list[ir.Value]] = {}

    def encode(self, scope: ir.Graph, value: ir.Value, rounder: Rounder) -> ir.Value:
        if isinstance(rounder, FloatRounder) and rounder in _NARROW_FLOATS:
            kind = ir.DataType.from_numpy(_NARROW_FLOATS[rounder])
            return self._builder.add(scope, "Cast", [value], f"{value.name}_{rounder.format.name}", to=kind)
        codes = self._affine(scope, "QuantizeLinear", value, rounder, name := f"{value.name}_quantized")
        if not isinstance(rounder, Affine) or not isinstance(format := rounder.format, ClippedFormat):
            return codes
        ends = {"low": format.low, "high": format.high}
        limits = [self._builder.constant(f"{name}_{end}", np.asarray(ends[end], code_type(format))) for end in ends]
        return self._builder.add(scope, "Clip", [codes, *limits], f"{name}_clipped")

    def decode(self, scope: ir.Graph, value: ir.Value, rounder: Rounder, rank: int = 0) -> ir.Value:
        if isinstance(rounder, FloatRounder):
            return self._builder.add(scope, "Cast", [value], f"{value.name}_fp32", to=ir.DataType.FLOAT)
        name = f"{(value.name or '').removesuffix('_quantized')}_dequantized"
        return self._affine(scope, "DequantizeLinear", value, rounder, name, rank)

    def round(self, scope: ir.Graph, value: ir.Value, rounder: Rounder) -> ir.Value:
        if rounder == DYNAMIC_UINT8:
            parts = self._dynamic(scope, value)
            return self._builder.add(scope, "DequantizeLinear", parts, f"{value.name}_dequantized")
        return self.decode(scope, self.encode(scope, value, rounder), rounder)

    def weight(self, scope: ir.Graph, name: str, weight: Weight) -> ir.Value:
        if not isinstance(weight.rounder, Affine) or weight.rounder.block_size:
            return self._builder.constant(name, weight.decode())
        return self.decode(scope, self._codes(name, weight, weight.rounder), weight.rounder, len(weight.shape))

    def weight_decoded_at_load(self, scope: ir.Graph, name: str, weight: Weight) -> ir.Value:
        """For a float MatMul. ONNX Runtime folds these nodes as it loads, but runs a DequantizeLinear every time."""
        rounder, builder = weight.rounder, self._builder
        assert isinstance(rounder, Affine)
        layout = [-1 if axis == (rounder.axis or 0) % len(weight.shape) else 1 for axis in range(len(weight.shape))]

        def constant(kind: str, values: np.ndarray) -> ir.Value:
            return builder.constant(
                f"{name}_{kind}", values.astype(np.float32).reshape(layout if values.size > 1 else ())
            )

        value = builder.add(scope, "Cast", [self._codes(name, weight, rounder)], f"{name}_codes", to=ir.DataType.FLOAT)
        if rounder.zero_point.any():
            value = builder.add(scope, "Sub", [value, constant("offset", rounder.zero_point)], f"{name}_centred")
        return builder.add(scope, "Mul", [value, constant("step", rounder.scale)], f"{name}_in_float")

    def dynamic_integer_op(
        self, scope: ir.Graph, op: str, name: str, attributes: dict, value: ir.Value, weight: Weight
    ) -> ir.Value:
        """A MatMul or Conv in the form that ONNX Runtime's dynamic quantizer writes, and its optimizer fuses."""
        rounder, builder = weight.rounder, self._builder
        assert isinstance(rounder, Affine)
        codes, scale, zero = self._dynamic(scope, value)
        layout = (-1,) + (1,) * (len(weight.shape) - 2) if op == "Conv" else (-1,)
        scales = builder.constant(f"{name}_scale", rounder.scale.reshape(layout if rounder.scale.size > 1 else ()))
        offsets = np.unique(rounder.zero_point).astype(code_type(rounder.format))
        offset = offsets.reshape(()) if offsets.size == 1 else rounder.zero_point.astype(offsets.dtype).ravel()
        operands = [codes, self._codes(name, weight, rounder), zero, builder.constant(f"{name}_zero_point", offset)]
        sums = builder.add(scope, f"{op}Integer", operands, f"{name}_quant", **attributes)
        sums = builder.add(scope, "Cast", [sums], f"{name}_sums", to=ir.DataType.FLOAT)
        return builder.add(scope, "Mul", [sums, builder.add(scope, "Mul", [scale, scales], f"{name}_scales")], name)

    def _dynamic(self, scope: ir.Graph, value: ir.Value) -> list[ir.Value]:
        names = [f"{value.name}_{part}" for part in ("quantized", "scale", "zero_point")]
        return self._builder.add_many(scope, "DynamicQuantizeLinear", [value], names)

    def _codes(self, name: str, weight: Weight, rounder: Affine) -> ir.Value:
        codes = rounder.quantize(weight.decode()).astype(code_type(rounder.format))
        return self._builder.constant(f"{name}_quantized", codes)

    def _affine(
        self, scope: ir.Graph, op: str, value: ir.Value, rounder: Rounder, name: str, rank: int = 0
    ) -> ir.Value:
        if not isinstance(rounder, Affine) or rounder.block_size:
            raise CannotRun(f"the editor cannot write {rounder.label}")
        if rounder not in self._parameters:
            shape = () if rounder.axis is None or rounder.scale.size == 1 else (rounder.scale.size,)
            offsets = np.broadcast_to(rounder.zero_point.ravel(), rounder.scale.size).astype(np.int64)
            self._parameters[rounder] = [
                self._builder.constant(f"{name}_scale", rounder.scale.astype(np.float32).reshape(shape)),
                self._builder.constant(f"{name}_zero_point", offsets.astype(code_type(rounder.format)).reshape(shape)),
            ]
        attributes: dict = {}
        if rounder.axis is not None and rounder.scale.size > 1:
            attributes["axis"] = rounder.axis % rank if rank else rounder.axis
        needed = _WIDE_OPSET if container_of(rounder.format).bits in (4, 16) else _AXIS_OPSET if attributes else 0
        if self._builder.model.opset_imports.get("", 0) < needed:
            attributes["domain"] = MICROSOFT
        return self._builder.add(scope, op, [value, *self._parameters[rounder]], name, **attributes)

"""Writes a float graph in low precision, with each operator in int8, int16 or float."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from emulators.affine import INT8, INT16, INT32, Affine, DynamicAffine, IntFormat
from emulators.floats import FP16, FloatRounder
from emulators.rounder import Rounder
from tracer.backends.litert.graph import ACTIVATIONS, MOVES, WEIGHTED, LiteGraph, LiteTensor, Operator
from tracer.backends.litert.placement import role_of, same_grid
from tracer.core.errors import CannotRun

# "hybrid" has float activations, which its kernel rounds as it runs.
Precision = Literal["int8", "int16", "hybrid", "float"]

_INT16_HEADROOM = 2  # it costs one bit in sixteen, and other samples reach further
_LARGEST_BIAS_CODE = {"int8": 2**30, "int16": 2**40}  # the int16 kernels sum in 48 bits
# The rules of LiteRT's quantization specification.
_KEEPS_SCALE = (MOVES - {"RELU"}) | {"AVERAGE_POOL_2D", "RESIZE_BILINEAR"}
_FIXED_OUTPUTS: Mapping[str, tuple[tuple[float, int], float | None]] = {  # in int8, and the scale in int16
    "LOGISTIC": ((1 / 256, -128), 2.0**-15),
    "SOFTMAX": ((1 / 256, -128), 2.0**-15),
    "TANH": ((1 / 128, 0), 2.0**-15),
    "L2_NORMALIZATION": ((1 / 128, 0), None),
    "LOG_SOFTMAX": ((16 / 256, 127), None),
}
_IN_BOTH = (
    _KEEPS_SCALE
    | _FIXED_OUTPUTS.keys()
    | {"ADD", "BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "GELU", "LEAKY_RELU", "MEAN", "MUL"}
    | {"RELU", "RELU6", "SUB", "SUM", "TRANSPOSE_CONV", "HARD_SWISH", "RSQRT", "ABS"}
)
_KERNELS: Mapping[Precision, frozenset[str]] = {
    "int8": _IN_BOTH | {"PRELU", "RELU_N1_TO_1", "SQUARED_DIFFERENCE"},
    "int16": _IN_BOTH - {"L2_NORMALIZATION", "LOG_SOFTMAX"},
    "hybrid": frozenset({"CONV_2D", "FULLY_CONNECTED"}),
}
_FUSES_ACTIVATION = ("ADD", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "MUL", "SUB")


@dataclass(frozen=True)
class Scheme:
    """What to write. Operators go by their first output, and one that is left out is in float."""

    precisions: Mapping[str, Precision]
    grids: Mapping[str, Affine] = field(default_factory=dict)  # of activations in int8, and so their ranges
    # By constant: its format, and values that lie on it. One that is left out is FP32, or int8 in an integer kernel.
    weights: Mapping[str, tuple[Rounder, np.ndarray]] = field(default_factory=dict)
    integer_ports: bool = False  # inputs and outputs hold codes too


def int8_grid(low: float, high: float) -> Affine:
    return DynamicAffine(INT8).fit(np.array([low, high], np.float32))


def can_be(graph: LiteGraph, operator: Operator, precision: Precision) -> bool:
    """Whether LiteRT has such a kernel for it. One of a weight needs that weight as a constant."""
    tensors = [graph.tensors[name] for name in operator.reads]
    weight, bias, _ = WEIGHTED.get(operator.op, (None, None, None))
    constants = [operator.input(slot) for slot in (weight, bias) if operator.op != "BATCH_MATMUL"]
    return precision == "float" or (
        operator.op in _KERNELS[precision]
        and all(graph.tensors[name].is_real for name in operator.outputs)
        and not any(tensor.is_packed for tensor in tensors)
        and not any(map(graph.is_computed, filter(None, constants)))
    )


def with_fused_activations(graph: LiteGraph, kept: Iterable[str] = ()) -> LiteGraph:
    """A RELU of its own makes the operator before it spend half of its range on values that are thrown away."""
    kept, operators, gone = {*kept, *graph.outputs.values()}, [], set()
    for operator in graph.operators:
        readers = graph.readers.get(operator.outputs[0], ()) if operator.outputs else ()
        is_free = operator.op in _FUSES_ACTIVATION and operator.activation == 0 and operator.outputs[0] not in kept
        if is_free and len(readers) == 1 and readers[0].op in ACTIVATIONS:
            operator = replace(
                _with_options(operator, fusedActivationFunction=ACTIVATIONS[readers[0].op]), outputs=readers[0].outputs
            )
            gone.add(readers[0])
        if operator not in gone:
            operators.append(operator)
    return replace(graph, operators=operators)


def _with_options(operator: Operator, **changes: object) -> Operator:
    original = copy.copy(operator.original)
    original.builtinOptions = copy.copy(original.builtinOptions)
    for name, value in changes.items():
        setattr(original.builtinOptions, name, value)
    return replace(operator, original=original)


def quantize(graph: LiteGraph, scheme: Scheme) -> LiteGraph:
    """Every tensor keeps its name where an operator writes it. Raises CannotRun."""
    return _Quantizer(graph, scheme).run()


class _Quantizer:
    def __init__(self, graph: LiteGraph, scheme: Scheme) -> None:
        self._graph, self._scheme = graph, scheme
        self._tensors, self._operators = dict(graph.tensors), list[Operator]()
        self._forms: dict[str, list[LiteTensor]] = {}  # of each tensor, with the one that was written first

    def run(self) -> LiteGraph:
        graph, ports = self._graph, self._scheme.integer_ports
        for name in graph.inputs.values():
            is_coded = ports and graph.tensors[name].is_real and name in self._scheme.grids
            self._add(name, graph.tensors[name].held_as(self._scheme.grids[name]) if is_coded else graph.tensors[name])
        for operator in graph.operators:
            precision = self._scheme.precisions.get(operator.outputs[0], "float") if operator.outputs else "float"
            if precision in ("int8", "int16"):
                self._in_integers(operator, precision)
            else:
                self._in_float(operator, precision == "hybrid")
        outputs = {}
        for port, name in graph.outputs.items():
            is_plain = name not in self._forms or not graph.tensors[name].is_real
            outputs[port] = name if is_plain else self._as(name, self._forms[name][0].grid if ports else None).name
        return LiteGraph(self._tensors, self._operators, graph.inputs, outputs, graph.model)

    def _add(self, name: str, tensor: LiteTensor) -> LiteTensor:
        """Records another form of the graph's tensor `name`."""
        self._tensors[tensor.name] = tensor
        self._forms.setdefault(name, []).append(tensor)
        return tensor

    def _new_name(self, name: str, suffix: str) -> str:
        name = f"{name}_{suffix}"
        while name in self._tensors:
            name += "_"
        return name

    def _write(self, name: str, grid: Affine | None) -> str:
        """A float output of the model keeps its name for the DEQUANTIZE that follows."""
        tensor = self._graph.tensors[name]
        if not tensor.is_real:
            return self._add(name, tensor).name
        is_renamed = grid is not None and name in self._graph.outputs.values() and not self._scheme.integer_ports
        return self._add(name, tensor.held_as(grid, self._new_name(name, "codes") if is_renamed else name)).name

    def _as(self, name: str, grid: Affine | None) -> LiteTensor:
        """A computed tensor on a grid, or in float."""
        forms = self._forms[name]
        for form in forms:
            if form.grid is grid or (form.grid and grid and same_grid(form.grid, grid)):
                return form
        is_free = grid is None and all(form.name != name for form in forms)
        new_name = name if is_free else self._new_name(name, "float" if grid is None else grid.format.name)
        self._operators.append(Operator("QUANTIZE" if grid else "DEQUANTIZE", (forms[0].name,), (new_name,), version=2))
        return self._add(name, forms[0].held_as(grid, new_name))

    def _grid(self, name: str, precision: Precision) -> Affine:
        if (grid := self._scheme.grids.get(name)) is None:
            raise CannotRun(f"the range of {name!r} is not known")
        ends = grid.grid(np.zeros(1, np.float32))
        if precision == "int8":
            return grid if grid.format == INT8 else int8_grid(float(ends.low), float(ends.high))
        return _symmetric(INT16, _INT16_HEADROOM * max(-float(ends.low), float(ends.high)))

    def _read(self, name: str, precision: Precision) -> LiteTensor:
        """In the precision's type, on the grid that it has already if it has that type."""
        found = (form for form in self._forms[name] if form.grid and form.grid.format.name == precision)
        return next(found, None) or self._as(name, self._grid(name, precision))

    def _constant(self, name: str, values: np.ndarray, grid: Affine | None = None) -> LiteTensor:
        if grid is not None:
            values = grid.quantize(values).astype(grid.format.name)
        tensor = LiteTensor.holding(name, values, grid)
        for form in self._forms.get(name, ()):
            is_alike = form.type == tensor.type and (not form.grid or not grid or same_grid(form.grid, grid))
            if is_alike and form.content is not None and np.array_equal(form.codes(), values):
                return form
        return self._add(name, replace(tensor, name=self._new_name(name, "copy")) if name in self._forms else tensor)

    def _in_float(self, operator: Operator, is_hybrid: bool) -> None:
        inputs = []
        for name in operator.inputs:
            if self._graph.is_computed(name):
                name = self._as(name, None).name if self._graph.tensors[name].is_real else name
            elif name in self._scheme.weights:
                name = self._stored_weight(name, is_hybrid)
            elif (
                name
                and (tensor := self._graph.tensors[name]).content is not None
                and tensor.is_real
                and not tensor.is_packed
            ):
                name = self._constant(name, tensor.values()).name
            inputs.append(name)
        if is_hybrid and operator.op == "FULLY_CONNECTED":
            operator = _with_options(operator, asymmetricQuantizeInputs=True)
        outputs = tuple(self._write(name, None) for name in operator.outputs)
        self._operators.append(replace(operator, inputs=tuple(inputs), outputs=outputs))

    def _stored_weight(self, name: str, is_hybrid: bool) -> str:
        """A float kernel reads it through a DEQUANTIZE, so that the file stays small."""
        rounder, values = self._scheme.weights[name]
        if rounder == FloatRounder(FP16):
            stored = self._constant(name, values.astype(np.float16))
        elif isinstance(rounder, Affine) and rounder.format.bits <= 8 and not rounder.block_size:
            stored = self._constant(name, values, _in_int8(rounder))
        else:
            return self._constant(name, values).name
        if is_hybrid and stored.grid:
            return stored.name
        decoded = LiteTensor(self._new_name(name, "float"), self._graph.tensors[name].type, stored.shape)
        self._tensors[decoded.name] = decoded
        self._operators.append(Operator("DEQUANTIZE", (stored.name,), (decoded.name,), version=5 if stored.grid else 3))
        return decoded.name

    def _in_integers(self, operator: Operator, precision: Precision) -> None:
        graph = self._graph
        real = [name for name in operator.reads if graph.tensors[name].is_real]
        computed = [name for name in real if graph.is_computed(name)]
        if operator.op == "HARD_SWISH" and precision == "int16":
            self._spelled_hard_swish(operator)
            return
        shared = None
        if operator.op in _KEEPS_SCALE:
            is_alone = real == computed and len(real) == 1
            shared = self._read(real[0], precision).grid if is_alone else self._grid(operator.outputs[0], precision)
        forms = {name: self._as(name, shared) if shared else self._read(name, precision) for name in computed}
        if operator.op in WEIGHTED and operator.inputs[1] not in forms:
            forms |= self._weight_and_bias(operator, forms[computed[0]], precision)
        for name in (name for name in real if name not in forms):
            values = graph.tensors[name].values()
            own = DynamicAffine(INT8 if precision == "int8" else INT16, precision == "int16").fit(values)
            forms[name] = self._constant(name, values, shared or own)
        if precision == "int16" and "potScaleInt16" in operator.options:
            operator = _with_options(operator, potScaleInt16=False)
        inputs = tuple(forms[name].name if name in forms else name for name in operator.inputs)
        grids = [
            shared or _fixed_grid(operator.op, precision) or self._grid(name, precision) for name in operator.outputs
        ]
        self._operators.append(
            replace(operator, inputs=inputs, outputs=tuple(map(self._write, operator.outputs, grids)))
        )

    def _weight_and_bias(self, operator: Operator, x: LiteTensor, precision: Precision) -> dict[str, LiteTensor]:
        """A bias's scale is the input's times the weight's, so a nearly dead channel gets a larger scale."""
        assert x.grid is not None
        name, bias_name = operator.inputs[1], operator.input(WEIGHTED[operator.op][1])
        rounder, values = self._scheme.weights.get(name, (None, self._graph.tensors[name].values()))
        axis = None if operator.op == "BATCH_MATMUL" else role_of(operator, 1)[1]
        is_usable = isinstance(rounder, Affine) and not rounder.block_size and rounder.format.bits <= 8
        grid = _in_int8(rounder) if isinstance(rounder, Affine) and is_usable else None
        if grid is None or np.any(grid.zero_point) or (axis is None and grid.scale.size > 1):
            grid = DynamicAffine(INT8, symmetric=True, axis=axis).fit(values)
        grid = (
            replace(grid, scale=grid.scale.ravel(), zero_point=np.zeros(1, np.int32), axis=axis)
            if grid.scale.size > 1
            else replace(grid, scale=grid.scale.reshape(()), zero_point=np.zeros((), np.int32), axis=None)
        )
        if not bias_name:
            return {name: self._constant(name, values, grid)}
        bias = self._graph.tensors[bias_name].values()
        least = np.abs(bias) / (_LARGEST_BIAS_CODE[precision] * x.grid.scale)
        grid = replace(grid, scale=np.maximum(grid.scale, least if grid.scale.ndim else least.max()).astype(np.float32))
        codes = INT32 if precision == "int8" else IntFormat(64, True)
        bias_grid = Affine(
            codes,
            np.asarray(x.grid.scale * grid.scale, np.float32),
            np.zeros((), np.int32),
            0 if grid.scale.ndim else None,
        )
        return {name: self._constant(name, values, grid), bias_name: self._constant(bias_name, bias, bias_grid)}

    def _spelled_hard_swish(self, operator: Operator) -> None:
        """As x * (RELU6(x + 3) / 6), for which there are int16 kernels."""
        x, (name,) = self._read(operator.inputs[0], "int16"), operator.outputs
        shifted, gate = (
            self._add(part, x.held_as(_symmetric(INT16, peak), part))
            for part, peak in ((self._new_name(name, "shifted"), 6), (self._new_name(name, "gate"), 1))
        )
        three, sixth = (
            self._constant(f"hard_swish/{value:.3g}", np.full(1, value, np.float32), _symmetric(INT16, value))
            for value in (3, 1 / 6)
        )
        result = self._write(name, self._grid(name, "int16"))
        self._operators += [
            _binary("ADD", x.name, three.name, shifted.name, ACTIVATIONS["RELU6"]),
            _binary("MUL", shifted.name, sixth.name, gate.name),
            _binary("MUL", x.name, gate.name, result),
        ]


def _binary(op: str, left: str, right: str, result: str, activation: int = 0) -> Operator:
    original, kind = schema.OperatorT(), f"{op.capitalize()}Options"
    original.builtinOptionsType, original.builtinOptions = (
        getattr(schema.BuiltinOptions, kind),
        getattr(schema, f"{kind}T")(),
    )
    original.builtinOptions.fusedActivationFunction = activation
    if op == "ADD":
        original.builtinOptions.potScaleInt16 = False
    return Operator(op, (left, right), (result,), original, 4)


def _symmetric(format: IntFormat, peak: float) -> Affine:
    return Affine(format, np.asarray((peak or 1) / format.high, np.float32), np.zeros((), np.int32))


def _fixed_grid(op: str, precision: Precision) -> Affine | None:
    if op not in _FIXED_OUTPUTS:
        return None
    (scale, zero_point), wide = _FIXED_OUTPUTS[op]
    if precision == "int8":
        return Affine(INT8, np.asarray(scale, np.float32), np.asarray(zero_point, np.int32))
    return Affine(INT16, np.asarray(wide, np.float32), np.zeros((), np.int32))


def _in_int8(grid: Affine) -> Affine:
    """The same values, as signed codes of eight bits."""
    shift = 0 if grid.format.signed else 2 ** (grid.format.bits - 1)
    return replace(grid, format=INT8, zero_point=np.asarray(grid.zero_point).astype(np.int32) - shift)

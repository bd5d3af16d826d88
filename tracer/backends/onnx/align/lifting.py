"""Reads a low-precision graph as a float graph with roundings on its edges.

QDQ, QOperator, dynamic int8, MatMulNBits and fp16 Casts all come out in this one form, which can be
matched with the FP32 graph and run in exact arithmetic.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx

from emulators.affine import INT8, INT32, UINT8, Affine, ClippedFormat, DynamicAffine, container_of
from emulators.floats import rounder_for_dtype
from emulators.rounder import Rounder
from emulators.scaled import ScaledFloat
from tracer.backends.onnx.align import origins
from tracer.backends.onnx.align.lifted import UNBIASED, Chain, CodeView, Lifted, Misreading
from tracer.backends.onnx.align.schemas import NotUnderstood, require_readable
from tracer.backends.onnx.golden.weights import Scaled, Weight, block_weight, same_grid, scaled_rounder
from tracer.backends.onnx.graph import ops
from tracer.backends.onnx.graph.graph import Graph, Node, nested_nodes, subgraphs
from tracer.backends.onnx.opening.decoded_at_load import decoded_at_load
from tracer.core.protocols import Origin


def lift(target: Graph, float_inputs: set[str], model: Graph | None = None) -> Lifted:
    """`float_inputs` are the target's inputs that the FP32 model takes as floats.

    A quantizing node or a Cast that the `model` has too is a part of the function, and no rounding of it.
    """
    rounding = (node for node in target.nodes if ops.is_quantizing(node.op) or node.op == "Cast")
    shared = {node for node in rounding if model and _is_in(model, node, target)}
    own = {node.op for node in (model or target).nodes if _rounds_by_hand(model or target, node)}
    by_hand = {node for node in target.nodes if node.op not in own and _rounds_by_hand(target, node)}
    return _Lifter(target, float_inputs, shared, by_hand).run()


def _rounds_by_hand(graph: Graph, node: Node) -> bool:
    """Quantization spelled in ordinary operators, whose scale could be anywhere."""
    is_to_codes = node.op == "Cast" and graph.dtypes[node.outputs[0]].name in ("int8", "uint8", "int16", "uint16")
    return (node.op in ("Round", "Floor", "Ceil") or is_to_codes) and graph.is_float(node.inputs[0])


def _is_in(model: Graph, node: Node, target: Graph) -> bool:
    twin = model.producers.get(node.writes[0])
    if twin is None or (twin.op, twin.inputs, twin.settings) != (node.op, node.inputs, node.settings):
        return False
    constants = (name for name in node.reads if name in target.constants)
    return all(
        name in model.constants and np.array_equal(target.constants[name], model.constants[name]) for name in constants
    )


# The float operator, the slots of its quantized inputs (each followed by a scale and a zero point), the slot of
# the output's scale, and the slot of an int32 bias.
_QUANTIZED_OPS: Mapping[str, tuple[str, Sequence[int], int, int | None]] = {
    "QLinearConv": ("Conv", (0, 3), 6, 8),
    "QLinearMatMul": ("MatMul", (0, 3), 6, None),
    "QGemm": ("Gemm", (0, 3), 7, 6),
    "QLinearAdd": ("Add", (0, 3), 6, None),
    "QLinearMul": ("Mul", (0, 3), 6, None),
    "QLinearSigmoid": ("Sigmoid", (0,), 3, None),
    "QLinearLeakyRelu": ("LeakyRelu", (0,), 3, None),
    "QLinearSoftmax": ("Softmax", (0,), 3, None),
    "QLinearAveragePool": ("AveragePool", (0,), 3, None),
    "QLinearGlobalAveragePool": ("GlobalAveragePool", (0,), 3, None),
    "QLinearWhere": ("Where", (1, 4), 7, None),
    "QLinearConcat": ("Concat", (), 0, None),
}
_DYNAMIC_UINT8 = DynamicAffine(UINT8)
_INT8_ACTIVATIONS = 4  # MatMulNBits' accuracy_level
_ONE_AXIS_SOFTMAX = 13  # before this opset, a Softmax takes all axes from its own on


class _Lifter:
    def __init__(self, target: Graph, float_inputs: set[str], shared: set[Node], by_hand: set[Node]) -> None:
        self.real = target
        self.shared, self.by_hand = shared, by_hand
        self.float_inputs = float_inputs
        self.nodes: list[Node] = []
        self.weights: dict[str, Weight] = {}
        self.views: dict[str, CodeView] = {}
        self.codes: dict[str, CodeView] = {}  # dynamically quantized tensors, as integers
        self.chains: dict[Node, tuple[Chain, ...]] = {}
        self.born_rounded: set[str] = set()
        self.opaque: dict[Node, str] = {}
        self.origins: dict[CodeView, Origin] = {}
        self.misreadings: dict[Node, list[Misreading]] = {}
        self.faults: list[Misreading] = []  # of the node at hand
        self.absorbed: set[Node] = set()
        self.dtypes = dict(target.dtypes)

    def run(self) -> Lifted:
        for name, array in self.real.constants.items():
            self.weights[name] = Weight.plain(array)
            self.views[name] = CodeView(name)
        for spec in self.real.inputs:
            self._born(spec.name)
        readers: Mapping[str, Callable[[Node], None]] = {
            **dict.fromkeys(_QUANTIZED_OPS, self._quantized_op),
            "QuantizeLinear": self._quantize,
            "DequantizeLinear": self._dequantize,
            "DynamicQuantizeLinear": self._quantize_dynamically,
            "MatMulInteger": self._integer_op,
            "ConvInteger": self._integer_op,
            "MatMulIntegerToFloat": self._fused_integer_op,
            "DynamicQuantizeMatMul": self._fused_integer_op,
            "MatMulNBits": self._block_matmul,
            "GatherBlockQuantized": self._block_gather,
            "Cast": self._cast,
            "Transpose": self._transpose,
            **dict.fromkeys(("Clip", "Max", "Min"), self._clip),
        }
        for node in self.real.nodes:
            if node in self.shared:
                self._emit(node, [self._view(name) for name in node.inputs])
            elif node not in self.absorbed:
                self._read(node, readers.get(node.op, self._plain))
        outputs = {name: self.views[tensor].base for name, tensor in self.real.outputs.items()}
        nodes = self._needed(set(outputs.values()))
        names = dict.fromkeys(self.weights, np.empty(0))
        graph = Graph(nodes, names, self.real.inputs, outputs, self.real.opsets, self.dtypes)
        opaque = {node: self.opaque[node] for node in nodes if node in self.opaque}
        found = (self.born_rounded, opaque, self.origins, self.misreadings)
        return Lifted(self.real, graph, self.weights, self.views, self.chains, *found)

    def _read(self, node: Node, reader: Callable[[Node], None]) -> None:
        self.faults, start = [], len(self.nodes)
        try:
            if node in self.by_hand:
                raise NotUnderstood("it rounds where the model does not, without a QuantizeLinear")
            require_readable(node)
            reader(node)
        except NotUnderstood as error:
            lifted = self._emit(node, [self.codes.get(name, self._view(name)) for name in node.inputs])
            self.opaque[lifted] = f"{node.op} {node.name!r} is unread: {error}"
            return
        if self.faults and (emitted := self.nodes[start:]):
            self.misreadings[next((one for one in emitted if one.name == node.name), emitted[-1])] = self.faults

    def _needed(self, tensors: set[str]) -> tuple[Node, ...]:
        """Leaves out the arithmetic on scales, which the roundings now stand for."""
        needed = []
        for node in reversed(self.nodes):
            if not tensors.isdisjoint(node.writes):
                needed.append(node)
                tensors.update(node.reads)
        return tuple(reversed(needed))

    def _view(self, name: str) -> CodeView:
        return self.views.get(name, CodeView(name))

    def _constant(self, name: str) -> np.ndarray:
        if name not in self.real.constants:
            raise NotUnderstood(f"{name!r} is computed, and not a constant")
        return self.real.constants[name]

    def _rounder(self, node: Node, scale_slot: int, codes: str, axis: int | None = None) -> Scaled:
        """The rounder that the scale and zero point from `scale_slot` on describe."""
        zero_point = self._constant(node.input(scale_slot + 1)) if node.input(scale_slot + 1) else None
        rounder = scaled_rounder(
            self.real.dtypes[codes] if zero_point is None else zero_point.dtype,
            self._constant(node.input(scale_slot)),
            zero_point,
            axis,
            node.attribute("block_size", 0),
            bool(node.attribute("saturate", 1)),
        )
        if rounder is None:
            raise NotUnderstood("the type of its codes is not supported")
        return rounder

    def _born(self, name: str, rounder: Rounder | None = None) -> None:
        """Records a tensor that is its own base. One of a narrow type is rounded as it is written."""
        if rounder is None and name in self.real.dtypes:
            rounder = rounder_for_dtype(self.real.dtypes[name])
        self.views[name] = CodeView(name, () if rounder is None else (rounder,))
        if rounder is not None:
            self.dtypes[name] = ops.FLOAT32
            self.born_rounded.add(name)

    def _emit(self, node: Node, inputs: Sequence[CodeView], rounder: Rounder | None = None) -> Node:
        captures = [self._view(name) for name in node.captures]
        lifted = replace(
            node,
            inputs=tuple(view.base for view in inputs),
            captures=tuple(view.base for view in captures),
            attributes=tuple(map(_widened, node.attributes)),
        )
        self.nodes.append(lifted)
        self.chains[lifted] = tuple(view.chain for view in (*inputs, *captures))
        for name in node.writes:
            self._born(name, rounder if self.real.dtypes.get(name) != ops.INT64 else None)
        return lifted

    def _add_weight(self, name: str, weight: Weight) -> CodeView:
        self.weights[name] = weight
        self.dtypes[name] = ops.FLOAT32
        return CodeView(name)

    def _holds_codes(self, name: str) -> bool:
        view = self._view(name)
        return bool(view.chain) and "float16" not in self.real.dtypes[name].name and not self.real.is_float(name)

    def _plain(self, node: Node) -> None:
        bodies = [inner for body in subgraphs(node.attributes) for inner in nested_nodes(body.node)]
        is_narrow = any(self._view(name).chain for name in node.reads)
        if ops.is_quantizing(node.op):
            raise NotUnderstood("it rounds inside its kernel")
        if any(ops.is_quantizing(inner.op_type) for inner in bodies) or (bodies and is_narrow):
            raise NotUnderstood("it rounds inside its body")
        inputs = [self._view(name) for name in node.inputs]
        coded = [name for name in node.inputs if name and self._holds_codes(name)]
        if node.op == "Gather" and node.inputs[0] in self.real.constants and (rounder := self._rounder_after(node)):
            inputs[0] = self._decoded(node.inputs[0], rounder, node)
            self._emit(node, inputs, rounder)
        elif not coded or node.op in ops.READS_ONLY_SHAPE:
            self._emit(node, inputs)
        elif node.op in ops.MOVES | {"Resize"}:
            carried = self._view(coded[0]).chain[-1]
            if node.op == "Pad" and node.input(2) and isinstance(carried, Affine):
                inputs[2] = self._decoded(node.inputs[2], carried, node)
            self._emit(node, inputs, carried)
        else:
            raise NotUnderstood("it computes on integer codes")

    def _clip(self, node: Node) -> None:
        """A Clip of the codes leaves a format of fewer bits."""
        codes = next((name for name in node.inputs if name not in self.real.constants), node.inputs[0])
        view = self._view(codes)
        weight = self.weights.get(view.base)
        rounder = view.rounder if weight is None else weight.rounder
        if not isinstance(rounder, Affine) or self.real.is_float(codes):
            self._plain(node)
            return
        limits = [name and self._constant(name) for name in node.inputs if name != codes]
        if any(np.size(limit) != 1 for limit in limits) or (node.op != "Clip" and len(limits) != 1):
            raise NotUnderstood("it computes on integer codes")
        low, high, *_ = ("", *limits) if node.op == "Min" else (*limits, "", "")
        lowest = rounder.format.low if isinstance(low, str) else int(low.item())
        highest = rounder.format.high if isinstance(high, str) else int(high.item())
        clipped = replace(rounder, format=ClippedFormat.of(rounder.format, lowest, highest))
        if weight is not None:
            self.views[node.outputs[0]] = self._add_weight(node.outputs[0], weight.rounded_by(clipped))
            return
        is_born = view.base in self.born_rounded and len(view.chain) == 1
        narrowed = (view if is_born else CodeView(view.base, view.chain[:-1])).then(clipped)
        self.views[node.outputs[0]] = view if clipped.format == rounder.format else narrowed
        self.origins[narrowed] = origins.clip_origin(node)

    def _rounder_after(self, gather: Node) -> Scaled | None:
        """Rows of a quantized table are picked as codes, and only their reader has the scale."""
        output = gather.outputs[0]
        if self.real.dtypes[output].itemsize > 2 or self.real.dtypes[output].kind not in "iu":
            return None
        for reader in self.real.readers(output):
            if reader.op == "DequantizeLinear" or reader.op in _QUANTIZED_OPS:
                rounder = self._rounder(reader, reader.inputs.index(output) + 1, output, axis=-1)
                return rounder
        return None

    def _decoded(self, codes: str, rounder: Scaled, reader: Node) -> CodeView:
        """The float values that `reader` takes a quantized tensor for."""
        if codes in self.real.constants:
            return self._add_weight(f"{codes}#{reader.name}", Weight.coded(self.real.constants[codes], rounder))
        view = self._view(codes)
        if view.base in self.weights:
            return view
        if not view.chain and codes in self.float_inputs:
            self._born(codes, rounder)
            return self.views[codes]
        if not view.chain:
            raise NotUnderstood(f"the scale that {codes!r} was quantized with is not known")
        written = view.chain[-1]
        if written == _DYNAMIC_UINT8:
            raise NotUnderstood(f"it gives a fixed scale to {codes!r}, which has a dynamic one")
        if isinstance(written, Affine):
            written = replace(written, format=container_of(written.format))
        elif isinstance(written, ScaledFloat) and not same_grid(written, rounder):
            raise NotUnderstood(f"it reads {codes!r} with another scale than that was written with")
        if isinstance(written, Affine) and isinstance(rounder, Affine) and not same_grid(written, rounder):
            return self._reinterpreted(view, written, rounder, reader)
        return view

    def _reinterpreted(self, view: CodeView, written: Affine, read: Affine, reader: Node) -> CodeView:
        """Codes read with another scale than they were written with: a fault, which must stay in the graph."""
        if written.scale.size > 1 or read.scale.size > 1:
            raise NotUnderstood("it reads codes with other scales than they were written with")
        words = (
            f"{reader.op} {reader.name!r} reads its input with scale {read.scale.item():.4g} and zero point "
            f"{read.zero_point.item()}, but it was quantized with {written.scale.item():.4g} and "
            f"{written.zero_point.item()}"
        )
        self.faults.append(Misreading(words))
        offset = (written.zero_point.astype(np.float32) - read.zero_point.astype(np.float32)) * read.scale
        for op, operand in (("Mul", read.scale / written.scale), ("Add", offset)):
            name = f"{view.base}#{op}#{reader.name}"
            constant = self._add_weight(f"{name}#by", Weight.plain(np.asarray(operand, np.float32).reshape(())))
            self._emit(
                Node(f"{reader.name} (other scale, {op})", op, (), (name,), guard=reader.guard), [view, constant]
            )
            self.dtypes[name] = ops.FLOAT32
            view = CodeView(name)
        return view

    def _round_into(self, node: Node, rounder: Rounder, origin: Origin | None = None) -> None:
        source, output = self._view(node.inputs[0]), node.outputs[0]
        if source.base in self.weights:
            self.views[output] = self._add_weight(output, self.weights[source.base].rounded_by(rounder))
        else:
            self.views[output] = source.then(rounder)
            if origin is not None and self.views[output] != source:
                self.origins.setdefault(self.views[output], origin)

    def _quantize(self, node: Node) -> None:
        rounder = self._rounder(node, 1, node.outputs[0], node.attribute("axis", 1))
        self._round_into(node, rounder, origins.quantize_origin(node))

    def _quantize_dynamically(self, node: Node) -> None:
        """The node stays for readers that are not understood, and need the codes, the scale or the zero point."""
        source, codes = self._view(node.inputs[0]), f"{node.outputs[0]}#codes"
        self.opaque[self._emit(replace(node, outputs=(codes, *node.outputs[1:])), [source])] = ""
        self.dtypes[codes], self.codes[node.outputs[0]] = ops.UINT8, CodeView(codes)
        self._round_into(node, _DYNAMIC_UINT8)

    def _dequantize(self, node: Node) -> None:
        codes = node.inputs[0]
        if quantizer := self._dynamic_quantizer(codes):
            if node.inputs[1:] != quantizer.outputs[1:]:
                # It stays in the graph, to carry the fault.
                view = self._operand(node, 0, node.input(2), node.inputs[1])
                self._emit(Node(node.name, "Identity", (), node.outputs, guard=node.guard), [view])
            else:
                self.views[node.outputs[0]] = self._view(codes)
        else:
            rounder = self._rounder(node, 1, codes, node.attribute("axis", 1))
            self.views[node.outputs[0]] = self._decoded(codes, rounder, node)

    def _dynamic_quantizer(self, codes: str) -> Node | None:
        node = self.real.producers.get(codes)
        while node is not None and node.op in ops.MOVES - {"Concat", "If", "Pad"}:
            node = self.real.producers.get(node.inputs[0])
        return node if node is not None and node.op == "DynamicQuantizeLinear" and node not in self.shared else None

    def _operand(self, node: Node, slot: int, zero_point: str, scale: str | None = None) -> CodeView:
        """The computed codes in a slot, as this node takes them. Without `scale`, the caller checks that."""
        codes, view = node.inputs[slot], self._view(node.inputs[slot])
        if quantizer := self._dynamic_quantizer(codes):
            if scale not in (None, quantizer.outputs[1]):
                raise NotUnderstood(f"{scale!r} is not the scale of its input {codes!r}")
            if zero_point != quantizer.outputs[2]:
                if view.base in self.weights or (zero_point and np.size(self.real.constants.get(zero_point, ())) != 1):
                    raise NotUnderstood(f"it is not given the zero point of its input {codes!r}")
                given = int(self.real.constants[zero_point].item()) if zero_point else 0
                fault = f"takes {given} for" if zero_point else "lacks"
                words = f"{node.op} {node.name!r} {fault} the zero point of its input, {quantizer.outputs[2]!r}"
                self.faults.append(Misreading(words, slot, partial(_with_zero_point, given)))
            return view
        written = self.weights[view.base].rounder if view.base in self.weights else view.rounder
        if not isinstance(written, Affine):
            raise NotUnderstood(f"the scale that {codes!r} was quantized with is not known")
        zero = self._constant(zero_point).astype(np.int32) if zero_point else np.zeros((), np.int32)
        step = written.scale if scale is None else self._constant(scale)
        read = replace(written, format=container_of(written.format), scale=step, zero_point=zero)
        return self._decoded(codes, read, node)

    def _cast(self, node: Node) -> None:
        source, output = node.inputs[0], node.outputs[0]
        saturates = self.real.dtypes[output].itemsize == 1 and bool(node.attribute("saturate", 1))
        rounder = rounder_for_dtype(self.real.dtypes[output], saturate=saturates)
        from_float = source in self.real.dtypes and "float" in self.real.dtypes[source].name
        if from_float and rounder is not None and self.real.dtypes[source] != np.float64:
            self._round_into(node, rounder, origins.cast_origin(self.real, node))
        elif from_float and self.real.dtypes[source].itemsize < 4 and self.real.dtypes[output] == ops.FLOAT32:
            self.views[output] = self._view(source)
        elif decoded := decoded_at_load(self.real, node):
            name = decoded.nodes[-1].outputs[0]
            self.views[name] = self._add_weight(name, decoded.weight)
            self.absorbed.update(decoded.nodes)
        else:
            self._plain(node)

    def _transpose(self, node: Node) -> None:
        weight = self.weights.get(self._view(node.inputs[0]).base)
        if weight is None:
            self._plain(node)
        else:
            self.views[node.outputs[0]] = self._add_weight(node.outputs[0], weight.transposed(node.attribute("perm")))

    def _quantized_op(self, node: Node) -> None:
        op, slots, output_slot, bias_slot = _QUANTIZED_OPS[node.op]
        opsets = [version for version in (node.attribute("opset"), self.real.opsets.get("")) if version is not None]
        if opsets and min(opsets) < _ONE_AXIS_SOFTMAX <= max(opsets) and node.attribute("axis", -1) != -1:
            raise NotUnderstood(f"opset={opsets[0]} gives its axis another meaning than the graph's opset does")
        slots = slots or range(2, len(node.inputs), 3)
        float_node = replace(node, op=op, domain="", attributes=_without(node, "opset", "channels_last"))
        axes = [ops.weight_channel_axis(float_node, position) for position in range(len(slots))]
        rounders = [
            self._rounder(node, slot + 1, node.inputs[slot], axis) for slot, axis in zip(slots, axes, strict=True)
        ]
        inputs = [
            self._decoded(node.inputs[slot], rounder, node) for slot, rounder in zip(slots, rounders, strict=True)
        ]
        if op == "Where":
            inputs.insert(0, self._view(node.inputs[0]))
        if bias_slot is not None and node.input(bias_slot):
            scale = rounders[0].scale * rounders[1].scale * np.float32(node.attribute("alpha", 1.0))
            inputs.append(self._decoded(node.inputs[bias_slot], Affine(INT32, scale, np.zeros(()), -1), node))
        self._emit(
            float_node, inputs, self._rounder(node, output_slot, node.outputs[0]) if node.input(output_slot) else None
        )

    def _only_reader(self, tensor: str, op: str) -> Node:
        readers = self.real.readers(tensor)
        if len(readers) != 1 or readers[0].op != op:
            raise NotUnderstood("its sums do not go through a Cast and a Mul by the scales")
        return readers[0]

    def _integer_op(self, node: Node) -> None:
        """MatMulInteger or ConvInteger, then a Cast, then a Mul by each of the two scales or by their product."""
        cast = self._only_reader(node.outputs[0], "Cast")
        if self.real.dtypes[cast.outputs[0]] != ops.FLOAT32:
            raise NotUnderstood(f"its sums are cast to {self.real.dtypes[cast.outputs[0]]}")
        has_weight = node.inputs[1] in self.real.constants
        rescales, factors = self._rescales(cast.outputs[0])
        float_node = replace(node, op=node.op.removesuffix("Integer"), outputs=rescales[-1].outputs)
        left = self._other_factors(factors, node.inputs[: 1 if has_weight else 2])
        if not has_weight and not np.allclose(left, 1, 1e-5):
            raise NotUnderstood("its sums are not multiplied by the scales of its inputs")
        operands = [self._operand(node, 0, node.input(2))]
        if has_weight:
            operands.append(self._decoded(node.inputs[1], self._weight_rounder(node, 1, left, 3, float_node), node))
        else:
            operands.append(self._operand(node, 1, node.input(3)))
        self._emit(float_node, operands)
        self.absorbed |= {cast, *rescales}

    def _rescales(self, sums: str) -> tuple[list[Node], list[str]]:
        """The Muls that turn integer sums into values, and their factors. A Mul that the model has is none of them."""
        muls, factors = [self._only_reader(sums, "Mul")], list[str]()
        while True:
            scales = next((name for name in muls[-1].inputs if name != sums), sums)
            product = self.real.producers.get(scales)
            factors += product.inputs if product is not None and product.op == "Mul" else [scales]
            sums = muls[-1].outputs[0]
            readers = self.real.readers(sums)
            if len(factors) > 1 or sums in self.real.outputs.values() or [node.op for node in readers] != ["Mul"]:
                return muls, factors
            # One constant may be the product of two static scales, and the next Mul then a part of the function.
            is_open = scales not in self.real.constants or any(map(self._is_dynamic_scale, readers[0].inputs))
            if not is_open and not self._is_static_scale(scales, readers[0]):
                return muls, factors
            muls += readers

    def _is_dynamic_scale(self, name: str) -> bool:
        node = self.real.producers.get(name)
        return node is not None and node.op == "DynamicQuantizeLinear" and name == node.outputs[1]

    def _is_static_scale(self, name: str, following: Node) -> bool:
        """Whether this factor, or that of the following Mul, is the scale of a QuantizeLinear."""
        readers = (
            reader
            for one in (name, *following.inputs)
            for reader in self.real.readers(one)
            if one in self.real.constants
        )
        return any(reader.op == "QuantizeLinear" for reader in readers)

    def _other_factors(self, factors: list[str], operands: Sequence[str]) -> np.ndarray:
        """What is left of a product of scales without those that these codes were written with."""
        left = np.ones((), np.float32)
        for codes in operands:
            view, quantizer = self._view(codes), self._dynamic_quantizer(codes)
            written = self.weights[view.base].rounder if view.base in self.weights else view.rounder
            if quantizer is not None and quantizer.outputs[1] in factors:
                factors.remove(quantizer.outputs[1])
            elif isinstance(written, Affine):
                left = left * written.scale
            else:
                raise NotUnderstood(f"its sums are not multiplied by the scale of its input {codes!r}")
        return np.asarray(math.prod(map(self._constant, factors)) / left, np.float32)

    def _weight_rounder(self, node: Node, slot: int, scale: np.ndarray, zero_slot: int, float_node: Node) -> Scaled:
        zero_point = self._constant(node.input(zero_slot)) if node.input(zero_slot) else None
        axis = ops.weight_channel_axis(float_node, 1)
        rounder = scaled_rounder(self._constant(node.inputs[slot]).dtype, scale, zero_point, axis)
        if rounder is None:
            raise NotUnderstood("the type of its codes is not supported")
        return rounder

    def _fused_integer_op(self, node: Node) -> None:
        activation = self._view(node.inputs[0])
        scale_slot, zero_slot, bias_slot = (2, 3, 4) if node.op == "DynamicQuantizeMatMul" else (3, 5, 6)
        if node.op == "DynamicQuantizeMatMul":
            activation = activation.then(_DYNAMIC_UINT8)
        else:
            activation = self._operand(node, 0, node.input(4), node.inputs[2])
        scale = self._constant(node.inputs[scale_slot])
        rounder = self._weight_rounder(node, 1, scale, zero_slot, replace(node, op="MatMul"))
        self._matmul_with_bias(node, activation, self._decoded(node.inputs[1], rounder, node), node.input(bias_slot))

    def _block_matmul(self, node: Node) -> None:
        zero_points = self._constant(node.inputs[3]) if node.input(3) else None
        sizes = (node.attribute("K"), node.attribute("N"), node.attribute("bits", 4), node.attribute("block_size"))
        weight = block_weight(self._constant(node.inputs[1]), self._constant(node.inputs[2]), zero_points, *sizes)
        activation = self._view(node.inputs[0])
        if node.attribute("accuracy_level") == _INT8_ACTIVATIONS:
            activation = activation.then(DynamicAffine(INT8, symmetric=True, axis=-1, block_size=sizes[-1]))
            self.origins.setdefault(activation, origins.block_matmul_origin(node))
        self._matmul_with_bias(
            node, activation, self._add_weight(f"{node.inputs[1]}#{node.name}", weight), node.input(5)
        )

    def _block_gather(self, node: Node) -> None:
        codes, scales = self._constant(node.inputs[0]), self._constant(node.inputs[2])
        zero_points = self._constant(node.inputs[3]) if node.input(3) else None
        axis, block_size = node.attribute("quantize_axis", 1) % codes.ndim, node.attribute("block_size", 128)
        if codes.dtype != np.uint8:
            rounder = scaled_rounder(codes.dtype, scales, zero_points, axis, block_size)
            if not isinstance(rounder, Affine):
                raise NotUnderstood("the type of its codes is not supported")
            weight = Weight.coded(codes, rounder)
        elif codes.ndim == 2 and axis == 1:  # its rows are packed as the columns of a MatMulNBits are
            bits = node.attribute("bits", 4)
            sizes = codes.shape[1] * 8 // bits, len(codes), bits, block_size
            weight = block_weight(codes, scales, zero_points, *sizes).transposed()
        else:
            raise NotUnderstood("its packed table is not quantized along its rows")
        attributes = (onnx.helper.make_attribute("axis", node.attribute("gather_axis", 0)),)
        table = self._add_weight(f"{node.inputs[0]}#{node.name}", weight)
        self._emit(replace(node, op="Gather", domain="", attributes=attributes), [table, self._view(node.inputs[1])])

    def _matmul_with_bias(self, node: Node, activation: CodeView, weight: CodeView, bias: str) -> None:
        matmul = Node(node.name, "MatMul", (), node.outputs, guard=node.guard)
        if not bias:
            self._emit(matmul, [activation, weight])
            return
        unbiased = node.outputs[0] + UNBIASED
        self._emit(replace(matmul, outputs=(unbiased,)), [activation, weight])
        self.dtypes[unbiased] = ops.FLOAT32
        self._emit(replace(matmul, op="Add"), [CodeView(unbiased), self._view(bias)])


def _with_zero_point(zero_point: int, values: np.ndarray) -> np.ndarray:
    written = _DYNAMIC_UINT8.fit(values)
    return replace(written, zero_point=np.asarray(zero_point, np.int32)).dequantize(written.quantize(values))


def _without(node: Node, *names: str) -> tuple[onnx.AttributeProto, ...]:
    return tuple(attribute for attribute in node.attributes if attribute.name not in names)


def _widened(attribute: onnx.AttributeProto) -> onnx.AttributeProto:
    """The lifted graph computes in FP32, also where an attribute names a 16-bit type."""
    narrow = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
    if attribute.name in ("to", "dtype") and attribute.i in narrow:
        return onnx.helper.make_attribute(attribute.name, onnx.TensorProto.FLOAT)
    if attribute.HasField("t") and attribute.t.data_type in narrow:
        values = onnx.numpy_helper.to_array(attribute.t).astype(np.float32)
        return onnx.helper.make_attribute(attribute.name, onnx.numpy_helper.from_array(values))
    return attribute

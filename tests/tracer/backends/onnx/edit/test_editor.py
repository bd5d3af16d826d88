"""Edited targets of every form, run in default sessions, against the FP32 model and the emulation."""

import functools

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.quantization import QuantFormat, QuantType

from tests.support import onnx_models as models
from tests.support.commands import case_of
from tests.support.onnx_models import Net, rel_l2, run
from tracer.backends.onnx.align.strict import strict_run
from tracer.backends.onnx.edit.editor import NodePairing, edit
from tracer.backends.onnx.opening.file import open_onnx
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime
from tracer.planning.arguments import REMEDIES
from tracer.planning.groups import Layout, with_fixes
from tracer.planning.remedies import propose


def branches():
    net = Net(1)
    x = net.layer(net.input("x", net.normal(16, 32)), 32, 32)
    condition = net.op("Greater", net.op("ReduceMax", x, keepdims=0), 0.0)
    sides = [net.subgraph(lambda: [net.dense(net.layer(x, 32, 32), 32, 32)]) for _ in range(2)]
    y = net.op("If", condition, then_branch=sides[0], else_branch=sides[1])
    return net.model(net.dense(y, 32, 8)), net.data


def moves(opset=17):
    """Values that are only moved, a Clip that the quantizer folds, and an output that is read again."""
    net = Net(2, opset)
    x = net.op("Reshape", net.input("x", net.normal(16, 4, 8)), np.array([-1, 32]))
    rows = net.op("Gather", net.normal(20, 32), net.input("ids", net.rng.integers(20, size=16)))
    first = net.op("Clip", net.dense(x, 32, 32), np.float32(0), np.float32(1.5))
    joined = net.op("Concat", first, net.dense(rows, 32, 32), axis=1)
    y = net.op("Flatten", net.op("Transpose", net.op("Reshape", joined, np.array([-1, 8, 8])), perm=[0, 2, 1]))
    return net.model(net.op("Sigmoid", net.dense(y, 64, 8)), first), net.data


def unfolded():
    net = Net(3, 11)
    x = net.conv(net.input("x", net.normal(8, 3, 6, 6)), 3, 8)
    x = net.op("BatchNormalization", x, 1 + net.normal(8) / 9, net.normal(8), net.normal(8), 1 + net.rng.random(8))
    x = net.op("ReduceMean", net.conv(net.op("Relu", x), 8, 8), axes=[2, 3], keepdims=0)
    return net.model(net.op("Unsqueeze", net.dense(x, 8, 4), axes=[1])), net.data


def upgraded(model, data):
    return models.static(onnx.version_converter.convert_version(model, 18), data)


def per_tensor(model, data, **more):
    return models.static(model, data, per_channel=False, **more)


def signed(model, data):
    return per_tensor(model, data, activation_type=QuantType.QInt8, reduce_range=True)


def operators(model, data):
    return per_tensor(model, data, quant_format=QuantFormat.QOperator)


FORMS = {
    "qdq": (models.convnet, per_tensor),
    "qdq signed": (models.convnet, signed),
    "qdq moves": (moves, per_tensor),
    "qdq old opset": (unfolded, per_tensor),
    "qdq upgraded": (unfolded, upgraded),
    "qdq unnamed": (models.convnet, lambda model, data: models.scrambled(per_tensor(model, data))),
    "qoperator": (models.convnet, operators),
    "qoperator moves": (moves, operators),
    "dynamic": (models.mlp, lambda model, _: models.dynamic(model)),
    "dynamic conv": (models.convnet, lambda model, _: models.dynamic(model)),
    "dynamic moves": (moves, lambda model, _: models.dynamic(model)),
    "dynamic branches": (branches, lambda model, _: models.dynamic(model, extra_options={"EnableSubgraph": True})),
    "nbits": (models.mlp, lambda model, _: models.four_bit(model)),
    "nbits int8 inputs": (models.mlp, lambda model, _: models.four_bit(model, accuracy_level=4)),
    "fp16": (models.convnet, lambda model, _: models.half(model)),
    "fp16 moves": (moves, lambda model, _: models.half(model)),
}


class Subject:
    def __init__(self, model, data, target):
        self.model, self.data, self.target = model, data, target
        self.case = case_of(model, data, target)
        self.layout = Layout(self.case.model.units, self.case.setup.points, divisible=True)
        self.pairing = NodePairing(self.case.model, self.case.setup.target, self.case.setup.points)
        self.floats = self.layout.in_float(unit for unit in self.layout.units if not self.pairing.obstacle(unit))
        self.batch = self.case.data.load(tuple(range(len(self.case.data))))
        self.remedies = propose(self.case, [fix.group for fix in self.floats], REMEDIES, [self.batch.samples])

    def edited(self, fixes):
        model = ir.serde.serialize_model(
            edit(open_onnx(self.target, "target").editable(), self.pairing, self.layout.revise(fixes))
        )
        onnx.checker.check_model(model)
        for side in ("input", "output"):
            assert list(getattr(model.graph, side)) == list(getattr(self.target.graph, side))
        return model

    def emulated(self, fixes):
        points = {**self.case.setup.points, **self.layout.revise(fixes).points}
        free = self.case.model.follow(self.batch, lambda step: step.emulate([*filter(None, points[step.unit.name])]))
        return list(free.outputs().values())

    def fix(self, unit, part, remedy="float"):
        options = self.floats + self.remedies
        return next(fix for fix in options if (fix.group.unit, fix.group.part, fix.remedy) == (unit, part, remedy))


@functools.cache
def subject(form):
    build, convert = FORMS[form]
    model, data = build()
    return Subject(model, data, convert(model, data))


def kernels(model, tmp_path):
    options = ort.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 3, str(tmp_path / "optimized.onnx")
    ort.InferenceSession(model.SerializeToString(), options)
    return [node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node]


@pytest.mark.parametrize("form", FORMS)
def test_with_everything_kept_the_target_is_the_fp32_model_again(form):
    one = subject(form)
    expected = run(one.model, one.data)
    assert rel_l2(run(one.target, one.data)[0], expected[0]) > 1e-5
    for got, wanted in zip(run(one.edited(one.floats), one.data), expected, strict=True):
        assert rel_l2(got, wanted) < 2e-6


@pytest.mark.parametrize("form", [form for form in FORMS if form != "dynamic moves"])  # not all of it is emulated
@settings(max_examples=6)
@given(choices=st.data())
def test_any_plan_computes_what_its_rounding_points_say(form, choices):
    one = subject(form)
    picked = choices.draw(st.lists(st.sampled_from(one.floats + one.remedies), min_size=1, max_size=6))
    fixes = with_fixes(frozenset(), picked)
    model = one.edited(fixes)
    if form.startswith("fp16"):
        got = list(strict_run(open_onnx(model, "model").graph)(one.data).values())
    else:
        # The optimizer has roundings of its own: it gives a MatMul on 16-bit inputs a kernel with 8-bit ones.
        got = list(OnnxRuntime().load(model, optimize=False).run(one.data).values())
    for ours, emulated, golden in zip(got, one.emulated(fixes), run(one.model, one.data), strict=True):
        # A tie moves a few samples; a rounding too many or too few would move them all.
        off, usual = (np.median(list(map(rel_l2, *pair))) for pair in ((ours, emulated), (emulated, golden)))
        assert off <= 0.5 * usual + 2e-6


def test_wider_weights_end_the_rounding_inside_matmulnbits():
    one = subject("nbits int8 inputs")
    fixes = [one.fix("dense0", "operation", "int8")]
    assert [point.role for point in one.layout.revise(fixes).points["dense0"] if point] == ["weight"]
    assert rel_l2(run(one.edited(fixes), one.data)[0], run(one.target, one.data)[0]) > 1e-3


@pytest.mark.parametrize("form", ["qdq", "qoperator"])
@pytest.mark.parametrize(("remedy", "integer_convs"), [("float", 2), ("per_channel", 3)])
def test_a_kept_conv_stays_in_float_and_its_neighbours_do_not(form, remedy, integer_convs, tmp_path):
    one = subject(form)
    assert kernels(one.target, tmp_path).count("QLinearConv") == 3
    model = one.edited([one.fix("first", "operation", remedy)])
    assert kernels(model, tmp_path).count("QLinearConv") == integer_convs


def test_the_runtime_quantizes_a_conv_again_that_was_only_excluded(tmp_path):
    model, data = models.convnet()
    excluded = models.static(model, data, nodes_to_exclude=["second"])
    assert kernels(excluded, tmp_path).count("QLinearConv") == 3


def test_a_matmul_with_a_float_input_is_not_quantized_behind_our_back(tmp_path):
    one = subject("dynamic")
    ops = kernels(one.edited([one.fix("dense1", "input")]), tmp_path)
    assert "MatMulNBits" not in ops
    assert ops.count("DynamicQuantizeMatMul") + ops.count("MatMulIntegerToFloat") == 3


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("weight_type", [QuantType.QInt8, QuantType.QUInt8])
def test_a_float_product_keeps_its_small_weight_and_does_not_decode_it_on_every_run(per_channel, weight_type, tmp_path):
    model, data = models.mlp()
    one = Subject(model, data, models.dynamic(model, per_channel=per_channel, weight_type=weight_type))
    edited = one.edited([one.fix("dense1", "input")])
    assert edited.ByteSize() < 1.1 * one.target.ByteSize()
    assert {"DequantizeLinear", "Cast", "Sum"}.isdisjoint(kernels(edited, tmp_path))

    def weight(points):
        return next(point for point in points["dense1"] if point.role == "weight")

    before, after = weight(one.case.setup.points), weight(case_of(model, data, edited).setup.points)
    assert after.rounder.label == before.rounder.label
    assert np.array_equal(after.stored(), before.stored())


def test_per_channel_weights_keep_a_dynamic_kernel(tmp_path):
    one = subject("dynamic")
    model = one.edited([one.fix("dense1", "operation", "per_channel")])
    assert sorted(kernels(model, tmp_path)) == sorted(kernels(one.target, tmp_path))


def test_all_other_scales_and_weights_stay_as_they_were():
    one = subject("qdq")
    before = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in one.target.graph.initializer}
    edited = one.edited([one.fix("second", "operation")])
    after = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in edited.graph.initializer}
    replaced = tuple(f"{name}_" for name in models.node_named(one.model, "second").input[1:])
    for name, values in before.items():
        assert name not in after if name.startswith(replaced) else np.array_equal(after[name], values)


def test_no_cast_stands_between_kept_neighbours():
    one = subject("fp16")
    model = one.edited(one.layout.in_float(["first", "relu1", "second"]))
    writers = {node.output[0]: node.op_type for node in model.graph.node}
    assert [writers[models.node_named(model, name).input[0]] for name in ("first", "relu1", "second")] == [
        "Cast",
        "Conv",
        "Relu",
    ]


def test_a_target_with_fp16_inputs_and_outputs_keeps_them():
    model, data = models.mlp()
    one = Subject(model, data, models.half(model, keep_io_types=False))
    rounded = {"x": data["x"].astype(np.float16)}
    (got,) = run(one.edited(one.floats), rounded)
    assert rel_l2(got, run(model, {"x": rounded["x"].astype(np.float32)})[0].astype(np.float16)) < 3e-5


def test_weights_listed_as_inputs_do_not_stay_behind():
    model, data = models.mlp(opset=11)
    target = models.dynamic(model)
    target.graph.input.extend(
        onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in target.graph.initializer
    )
    target.ir_version = 3
    one = Subject(model, data, target)
    edited = edit(open_onnx(target, "target").editable(), one.pairing, one.layout.revise(one.floats))
    assert [value.name for value in edited.graph.inputs] == ["x"]
    assert rel_l2(run(ir.serde.serialize_model(edited), data)[0], run(model, data)[0]) < 2e-6

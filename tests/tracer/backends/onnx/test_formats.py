"""Targets in every form that tools write: each is aligned, and emulated as tightly as the runtime allows."""

import copy

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import QuantFormat, QuantType

import tracer
from tests.support.cpus import on_both_kinds_of_cpu, saturates
from tests.support.onnx_models import (
    Net,
    convnet,
    dynamic,
    four_bit,
    half,
    mlp,
    node_named,
    rel_l2,
    run,
    scrambled,
    static,
    with_weight,
)


def unit_named(report, name):
    return next(unit for unit in report.units if name in unit.nodes)


def assert_sound(report):
    assert not {finding.cause for finding in report.findings} & {"runtime", "graph_mismatch"}, report.findings
    for unit in report.units:
        if unit.target is not None:
            assert unit.rel_l2_target_vs_emu <= unit.rel_l2_emu / 4 + 1e-5, unit.name


def optimized(model, tmp_path, level=ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED):
    options = ort.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, str(tmp_path / "optimized.onnx")
    ort.InferenceSession(model.SerializeToString(), options)
    return onnx.load(tmp_path / "optimized.onnx")


TARGETS = {
    "per tensor": lambda model, data: static(model, data, per_channel=False),
    "int8, reduced range": lambda model, data: static(model, data, activation_type=QuantType.QInt8, reduce_range=True),
    "16 bits": lambda model, data: static(model, data, activation_type=QuantType.QUInt16, weight_type=QuantType.QInt16),
    "4-bit QDQ weights": lambda model, data: static(model, data, weight_type=QuantType.QInt4),
    "weights quantized in the graph": lambda model, data: static(
        model, data, weight_type=QuantType.QUInt8, extra_options={"AddQDQPairToWeight": True}
    ),
    "a pair for each reader": lambda model, data: static(model, data, extra_options={"DedicatedQDQPair": True}),
    "QOperator": lambda model, data: static(model, data, quant_format=QuantFormat.QOperator),
    "only the products": lambda model, data: static(model, data, op_types_to_quantize=["Conv", "MatMul"]),
    "dynamic": lambda model, data: dynamic(model),
    "fp16": lambda model, data: half(model),
    "fp16 inputs and outputs": lambda model, data: half(model, keep_io_types=False),
    "fp16 with nodes left out": lambda model, data: half(model, op_block_list=["Tanh", "Relu"]),
}


@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize("build", [mlp, convnet])
def test_a_target_is_emulated_tightly_and_its_error_is_the_plain_runs(build, kind):
    model, data = build(opset=21)
    target = TARGETS[kind](model, data)
    report = tracer.trace(model, data, target=target, batch_size=len(data["x"]))
    assert_sound(report)
    feed = {"x": data["x"].astype(np.float16)} if kind == "fp16 inputs and outputs" else data
    assert report.outputs[0].rel_l2 == pytest.approx(rel_l2(run(target, feed)[0], run(model, data)[0]), rel=0.005)
    assert sorted(node for unit in report.units for node in unit.nodes) == sorted(n.name for n in model.graph.node)


@pytest.mark.parametrize(
    "settings", [{}, {"is_symmetric": True}, {"accuracy_level": 4}, {"quant_format": QuantFormat.QDQ}]
)
def test_four_bit_blocks(settings):
    model, data = mlp(width=48, opset=21)
    report = tracer.trace(model, data, target=four_bit(model, block_size=32, **settings))
    assert_sound(report)
    assert "int4 with group size 32" in report.provenance.recipe


def test_a_fusion_that_rounds_the_activations_again_is_the_runtimes_doing():
    model, data = mlp(opset=21)
    (finding,) = tracer.trace(model, data, target=static(model, data, activation_type=QuantType.QUInt16)).findings
    assert finding.cause == "runtime"
    assert "qdq_matmulnbits_accuracy_level" in finding.remedy


def test_fp8_qdq():
    model, data = mlp(opset=21)
    target = copy.deepcopy(model)
    target.graph.initializer.extend(
        [
            numpy_helper.from_array(np.float32(0.01), "scale"),
            helper.make_tensor("zero", TensorProto.FLOAT8E4M3FN, [], [0]),
        ]
    )
    node = node_named(target, "dense1")
    target.graph.node.append(helper.make_node("QuantizeLinear", [node.input[0], "scale", "zero"], ["codes"]))
    target.graph.node.append(helper.make_node("DequantizeLinear", ["codes", "scale", "zero"], ["rounded"]))
    node.input[0] = "rounded"
    report = tracer.trace(model, data, target=target)
    assert_sound(report)
    assert 0.01 < unit_named(report, "dense1").rel_l2_emu < 0.05


def test_the_kernels_that_are_measured_are_the_fused_ones():
    model, data = convnet()
    report = tracer.trace(model, data, target=static(model, data))
    assert unit_named(report, "first").kernels == ("QLinearConv",)
    assert unit_named(report, "first").nodes == ("first", "relu1")


def test_a_node_that_the_whole_target_leaves_unfused_is_measured_unfused(tmp_path):
    model, data = convnet()
    target = static(model, data, activation_type=QuantType.QInt8)
    whole = {node.name: node.op_type for node in optimized(target, tmp_path).graph.node}
    report = tracer.trace(model, data, target=target)
    assert [unit_named(report, name).kernels for name in ("stem", "first", "second")] == [
        (whole[name],) for name in ("stem", "first", "second")
    ]


@on_both_kinds_of_cpu
def test_saturating_kernels_are_a_finding_where_they_saturate_and_a_warning_elsewhere(cpu, monkeypatch):
    is_saturating = saturates(cpu, monkeypatch)
    model, data = convnet()
    report, unsigned = (
        tracer.trace(model, data, target=static(model, data, weight_type=kind))
        for kind in (QuantType.QInt8, QuantType.QUInt8)
    )
    faults = [finding for finding in report.findings if finding.cause == "runtime"]
    warnings = [warning for warning in report.warnings if "VNNI" in warning]
    ratio = report.outputs[0].rel_l2 / unsigned.outputs[0].rel_l2
    if is_saturating:
        assert len(faults) == 1 and "VNNI" in faults[0].advice and not warnings
        assert ratio > 2
    else:
        assert len(warnings) == 1 and "not measured" in warnings[0] and not faults
        assert ratio < 2


@pytest.mark.parametrize("disguise", [lambda target: target, scrambled])
def test_a_batch_norm_that_the_target_folded(tmp_path, disguise):
    net = Net()
    x = net.conv(net.input("x", net.normal(16, 3, 8, 8)), 3, 12, name="conv")
    x = net.op("BatchNormalization", x, np.geomspace(0.01, 3, 12), net.normal(12) * 0.01, net.normal(12), np.ones(12))
    x = net.op("Div", net.op("Relu", x), np.geomspace(0.01, 3, 12)[:, None, None])
    model = net.model(net.conv(x, 12, 4))
    folded = optimized(model, tmp_path, ort.GraphOptimizationLevel.ORT_ENABLE_BASIC)
    report = tracer.trace(model, net.data, target=disguise(dynamic(folded)))
    assert_sound(report)
    assert (report.findings[0].cause, report.findings[0].units) == ("weight_range", ("conv",))


def test_a_factor_moved_between_two_layers_is_no_mismatch():
    model, data = convnet()
    factors = np.geomspace(0.5, 2, 12)
    equalized = with_weight(model, "first", lambda weight: weight * factors[:, None, None, None])
    equalized = with_weight(equalized, "first", lambda bias: bias * factors, slot=2)
    equalized = with_weight(equalized, "second", lambda weight: weight / factors[:, None, None])
    report = tracer.trace(model, data, target=static(equalized, data))
    assert report.findings == ()
    assert {"first", "relu1", "second"} <= set(unit_named(report, "first").nodes)


@pytest.mark.parametrize("disguise", [lambda target: target, scrambled])
@pytest.mark.parametrize("lower", [lambda model: model, dynamic, half])
def test_a_fused_target_against_an_unfused_model(tmp_path, lower, disguise):
    net = Net(opset=13)
    x = net.op("Add", net.dense(net.input("x", net.normal(8, 4, 32)), 32, 32), net.normal(32))
    x = net.op("Mul", net.op("Mul", x, net.op("Add", net.op("Erf", net.op("Div", x, 2**0.5), name="erf"), 1.0)), 0.5)
    model = net.model(net.dense(x, 32, 8))
    fused = optimized(model, tmp_path)
    assert "BiasGelu" in {node.op_type for node in fused.graph.node}
    target = lower(fused, extra_options={"DefaultTensorType": TensorProto.FLOAT}) if lower is dynamic else lower(fused)
    report = tracer.trace(model, net.data, target=disguise(target))
    assert_sound(report)
    assert len(unit_named(report, "erf").nodes) == 6


def test_codes_read_with_the_wrong_scale_are_a_mismatch():
    model, data = mlp()
    target = with_weight(static(model, data), "dense1_out_DequantizeLinear", lambda scale: scale)
    target.graph.initializer.append(numpy_helper.from_array(np.float32(0.05), "wrong"))
    node_named(target, "dense1_out_DequantizeLinear").input[1] = "wrong"
    first = tracer.trace(model, data, target=target).findings[0]
    assert (first.cause, first.units) == ("graph_mismatch", ("bias1",))


def test_weights_in_constant_nodes_and_shared_weights():
    net = Net()
    weight = net.op("Constant", value=numpy_helper.from_array((net.normal(16, 16) / 4).astype(np.float32)))
    x = net.op("Tanh", net.op("MatMul", net.input("x", net.normal(16, 16)), weight, name="once"))
    model = net.model(net.op("MatMul", x, net.op("Transpose", weight), name="twice"))
    for target in (static(model, net.data, per_channel=False), half(model)):
        report = tracer.trace(model, net.data, target=target)
        assert_sound(report)
        assert all("weight" in {point.role for point in unit_named(report, name).points} for name in ("once", "twice"))


@pytest.mark.parametrize("opset", [7, 9, 11])
def test_old_opsets_without_node_names(opset):
    model, data = convnet(opset=opset)
    for node in model.graph.node:
        node.name = ""
    report = tracer.trace(model, data, target=static(model, data, per_channel=False))
    assert_sound(report)
    assert report.findings == ()
    assert "stem_out" in report.units[0].tensors


def test_nhwc_with_a_fixed_batch_size():
    net = Net()
    x = net.op("Transpose", net.input("x", net.normal(8, 8, 8, 3)), perm=[0, 3, 1, 2])
    model = net.model(net.op("Transpose", net.op("Relu", net.conv(x, 3, 8)), perm=[0, 2, 3, 1]))
    target = static(model, net.data)
    for proto in (model, target):
        proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 2
    report = tracer.trace(model, net.data, target=target)
    assert_sound(report)
    assert (report.samples, report.batch_size) == (8, 2)


def test_external_weights(tmp_path):
    model, data = mlp()
    expected = tracer.trace(model, data, target=dynamic(model))
    for name, proto in (("target", dynamic(model)), ("float", model)):
        onnx.save(
            proto, tmp_path / f"{name}.onnx", save_as_external_data=True, location=f"{name}.bin", size_threshold=0
        )
    assert tracer.trace(tmp_path / "float.onnx", data, target=tmp_path / "target.onnx").units == expected.units

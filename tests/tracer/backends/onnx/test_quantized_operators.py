"""Quantization is read in full or called unread, and what is wrong in the graph is never blamed on a kernel."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from onnxruntime.capi import onnxruntime_pybind11_state
from onnxruntime.quantization import QuantType

import tracer
from tests.support.onnx_models import Net, convnet, four_bit, node_named, rel_l2, run, static, with_weight
from tracer.backends.onnx.align.schemas import READINGS

WIDTH = 32


def pair(layer, prepare=lambda net, x: x, opset=21, scale=1.0):
    """A model with one MatMul, and a target in which `layer` makes that from the input and the weight."""
    models = []
    for build in (lambda net, x, weight: net.op("MatMul", x, weight, name="layer"), layer):
        net = Net(opset=opset)
        x = prepare(net, net.input("x", (net.normal(16, 3, WIDTH) + 0.5) * scale))
        weight, head = net.normal(WIDTH, WIDTH) / 6 / scale, net.normal(WIDTH, 8)
        models.append(
            net.model(net.op("MatMul", net.op("Tanh", build(net, x, weight), name="tanh"), head, name="head"))
        )
    return *models, net.data


def trace(*arguments, **settings):
    model, target, data = pair(*arguments, **settings)
    report = tracer.trace(model, data, target=target, batch_size=16)
    return report, rel_l2(run(target, data)[0], run(model, data)[0])


def integer_sums(net, codes, weight, zero_point):
    scale = np.float32(np.abs(weight).max() / 127)
    stored = np.uint8(np.rint(weight / scale) + 128)
    return net.op("Cast", net.op("MatMulInteger", codes, stored, zero_point, np.uint8(128)), to=1), scale


@pytest.mark.parametrize("op", READINGS)
def test_every_attribute_and_input_of_a_schema_is_accounted_for(op):
    schemas = [s for s in onnxruntime_pybind11_state.get_all_operator_schema() if s.name == op]
    schemas = [s for s in schemas if s.domain in ("", "com.microsoft")]
    reading = READINGS[op]
    assert {name for s in schemas for name in s.attributes} <= {*reading.attributes.split(), *reading.only}
    assert reading.inputs in (None, max(len(s.inputs) for s in schemas))


@pytest.mark.parametrize("order", ["input first", "weight first", "product"])
@pytest.mark.parametrize("is_dynamic", [True, False])
def test_scales_may_be_applied_in_any_order(order, is_dynamic):
    def layer(net, x, weight):
        if is_dynamic:
            codes, scale, zero_point = net.op("DynamicQuantizeLinear", x, outputs=3)
        else:
            scale, zero_point = net.constant(0.035), net.constant(np.uint8(115))
            codes = net.op("QuantizeLinear", x, scale, zero_point)
        sums, weight_scale = integer_sums(net, codes, weight, zero_point)
        if order == "product":
            return net.op("Mul", sums, net.op("Mul", scale, weight_scale), name="layer")
        first, second = (scale, weight_scale) if order == "input first" else (weight_scale, scale)
        return net.op("Mul", net.op("Mul", sums, first), second, name="layer")

    report, error = trace(layer)
    assert (report.verdict, report.findings) == ("ok", ())
    assert report.units[0].impact == pytest.approx(error, rel=0.01)
    assert report.units[0].rel_l2_target_vs_emu < 1e-5


def test_a_factor_that_a_later_node_takes_back_is_no_fault():
    def layer(net, x, weight):
        return net.op("Div", net.op("MatMul", x, weight * 50, name="layer"), 50.0)

    assert trace(layer)[0].findings == ()


@pytest.mark.parametrize(("given", "words"), [("", "lacks the zero point"), (np.uint8(3), "takes 3 for the zero")])
def test_a_dropped_zero_point_is_the_graphs_fault(given, words):
    def layer(net, x, weight):
        codes, scale, _ = net.op("DynamicQuantizeLinear", x, outputs=3)
        sums, weight_scale = integer_sums(net, codes, weight, given)
        return net.op("Mul", sums, net.op("Mul", scale, weight_scale), name="layer")

    (finding,) = trace(layer)[0].findings
    assert (finding.cause, finding.units) == ("graph_mismatch", ("layer",))
    assert words in finding.evidence


@pytest.mark.parametrize(("shift", "words"), [(1, "is 129, not 128"), (np.eye(12)[5] * 2, "in 1 of its 12 channels")])
def test_a_wrong_zero_point_of_a_weight_is_the_graphs_fault(shift, words):
    model, data = convnet()
    target = static(model, data)
    reader = next(node for node in target.graph.node if node_named(target, "first").input[1] in node.output)
    (finding, *_) = tracer.trace(model, data, target=with_weight(target, reader.name, lambda z: z + shift, 2)).findings
    assert (finding.cause, finding.units) == ("graph_mismatch", ("first",))
    assert words in finding.evidence


@pytest.mark.parametrize(("limit", "label"), [(7, "int4"), (3, "int3")])
def test_clipped_codes_are_read_as_fewer_bits(limit, label):
    def layer(net, x, weight):
        grid = net.constant(4.5 / limit), net.constant(np.int8(0))
        codes = net.op("Clip", net.op("QuantizeLinear", x, *grid), np.int8(-limit), np.int8(limit))
        return net.op("MatMul", net.op("DequantizeLinear", codes, *grid), weight, name="layer")

    report, error = trace(layer)
    assert label in report.provenance.recipe
    assert [(f.cause, f.impact) for f in report.findings] == [("resolution", pytest.approx(error, rel=0.01))]


@pytest.mark.parametrize(("op", "step", "verdict"), [("Round", 0.01, "incomplete"), ("Floor", 1.0, "lost")])
def test_rounding_by_hand_is_called_unread(op, step, verdict):
    def layer(net, x, weight):
        return net.op("MatMul", net.op("Mul", net.op(op, net.op("Div", x, step)), step), weight, name="layer")

    report, _ = trace(layer)
    assert report.verdict == verdict
    assert "unread" in report.not_checked[0]
    assert {finding.blame for finding in report.findings} == ({"unknown"} if verdict == "lost" else set())


def in_steps(weight, steps):
    return np.rint(weight / steps) * steps


SIMULATED = {
    "bf16": lambda weight: weight.astype(ml_dtypes.bfloat16).astype(np.float32),
    "uint4 per tensor": lambda weight: in_steps(weight, np.ptp(weight) / 14),
    "int8 per channel": lambda weight: in_steps(weight, np.abs(weight).max(0) / 127),
    "int3 with group size 16": lambda weight: in_steps(
        weight, np.abs(weight).reshape(2, 16, -1).max(1).repeat(16, 0) / 3
    ),
}


@pytest.mark.parametrize("label", SIMULATED)
def test_a_weight_that_was_rounded_and_saved_as_floats_is_the_formats_doing(label):
    report, error = trace(
        lambda net, x, weight: net.op("MatMul", x, SIMULATED[label](np.float32(weight)), name="layer")
    )
    assert report.provenance.recipe == f"weights {label}"
    assert [finding.blame for finding in report.findings] == (["format"] if error > 0.05 else [])


@pytest.mark.parametrize(
    ("op", "usual", "changed"), [("Add", 0, 3), ("Mul", 1, 0), ("Mul", 1, 2), ("Add", np.linspace(-0.01, 0.01, 64), 3)]
)
def test_a_plain_constant_with_one_changed_value_is_the_graphs_fault_though_it_lies_on_a_grid(op, usual, changed):
    exact = np.broadcast_to(usual, 64).astype(float)
    stored = np.where(np.arange(64) == 5, changed, np.rint(exact))
    models = []
    for constant in (exact, stored):
        net = Net()
        x = net.op(op, net.dense(net.input("x", net.normal(16, 64)), 64, 64), constant, name="changed")
        models.append(net.model(net.dense(net.op("Tanh", x), 64, 8)))
    first = tracer.trace(models[0], net.data, target=models[1]).findings[0]
    assert (first.cause, first.blame, first.units[0]) == ("graph_mismatch", "graph", "changed")
    assert ("all zeros in the model, and reaches 3 " in first.evidence) == (not exact.any())


@pytest.mark.parametrize("bits", [None, 4, 8])
def test_a_table_quantized_in_groups_is_read(bits):
    net = Net(opset=21)
    table, ids = net.normal(40, 64), net.input("ids", net.rng.integers(0, 40, (16, 6)))
    model = net.model(net.op("Gather", table, ids, name="table"))
    if bits is None:
        target = four_bit(model, block_size=32, op_types_to_quantize=("Gather",), quant_axes=(("Gather", 1),))
    else:
        net.nodes, net.initializers, middle = [], [], 2 ** (bits - 1)
        scales = np.abs(table).reshape(40, 2, 32).max(2) / (middle - 1)
        codes = np.uint8(np.rint(table / scales.repeat(32, 1)) + middle)
        packed = codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
        settings = {"bits": bits, "block_size": 32, "domain": "com.microsoft", "name": "table"}
        target = net.model(net.op("GatherBlockQuantized", packed, ids, scales, **settings))
    report = tracer.trace(model, net.data, target=target)
    assert report.not_checked == ()
    assert report.units[0].rel_l2_target_vs_emu < 1e-6
    assert report.units[0].rel_l2_emu == pytest.approx(rel_l2(run(target, net.data), run(model, net.data)), rel=1e-3)


def test_an_attribute_that_is_not_read_makes_the_node_unread():
    def layer(net, x, weight):
        codes = net.rng.integers(0, 256, (WIDTH, 1, WIDTH // 2), np.uint8)
        settings = {"K": WIDTH, "N": WIDTH, "bits": 4, "block_size": WIDTH, "accuracy_level": 2}
        return net.op("MatMulNBits", x, codes, np.full(WIDTH, 0.05), name="layer", domain="com.microsoft", **settings)

    report, _ = trace(layer)
    assert "accuracy_level=2" in report.not_checked[0]
    assert {finding.blame for finding in report.findings} == {"unknown"}


@pytest.mark.parametrize(("to", "scale"), [(TensorProto.FLOAT8E4M3FN, 200.0), (TensorProto.FLOAT8E5M2, 30_000.0)])
def test_a_cast_that_does_not_saturate_overflows(to, scale):
    def layer(net, x, weight):
        narrow = net.op("Cast", x, to=to, saturate=0, name="narrow")
        return net.op("MatMul", net.op("Cast", narrow, to=1), weight, name="layer")

    (finding,) = trace(layer, scale=scale)[0].findings
    assert (finding.cause, finding.units) == ("overflow", ("layer",))
    assert "Set saturate=1 on 'narrow'" in finding.remedy


def test_a_pair_of_casts_between_fp32_nodes_is_named():
    def layer(net, x, weight):
        narrow = net.op("Cast", x, to=TensorProto.FLOAT16, name="down")
        return net.op("MatMul", net.op("Cast", narrow, to=1, name="up"), weight, name="layer")

    (finding,) = trace(layer, scale=40_000.0)[0].findings
    assert finding.cause == "overflow"
    assert "Remove the Cast 'down' and the Cast back after it, 'up'" in finding.remedy


def test_an_omitted_output_does_not_hide_clipping():
    def normalize(net, x):
        settings = {"domain": "com.microsoft", "outputs": 4, "name": "norm"}
        normal, *_, total = net.op("SkipLayerNormalization", x, x, np.ones(WIDTH), **settings)
        net.nodes[-1].output[1:3] = "", ""
        return net.op("Add", normal, total, name="sum")

    def layer(net, x, weight):
        codes = net.op("QuantizeLinear", x, 0.005, "", output_dtype=TensorProto.INT8)
        return net.op("MatMul", net.op("DequantizeLinear", codes, 0.005, ""), weight, name="layer")

    assert [finding.cause for finding in trace(layer, normalize)[0].findings] == ["clipping"]


def test_a_quantized_model_against_itself_is_equal():
    target = static(*convnet())
    report = tracer.trace(target, convnet()[1], target=target)
    assert (report.verdict, report.findings, report.outputs[0].rel_l2) == ("ok", (), 0)
    assert "FP32" not in report.provenance.recipe


@pytest.mark.parametrize(("reduce_range", "is_warned"), [(False, True), (True, False)])
def test_weights_of_seven_bits_cannot_saturate(reduce_range, is_warned):
    model, data = convnet()
    target = static(model, data, weight_type=QuantType.QInt8, reduce_range=reduce_range)
    assert ("VNNI" in str(tracer.trace(model, data, target=target))) == is_warned

"""Control flow, random nodes, shapes that depend on values, and values that are no tensors."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tracer
from tests.support.onnx_models import Net, dynamic, half, mlp, run, scrambled, static, with_weight
from tracer.backends.onnx.graph.noise import pin_noise


def info(name, code=TensorProto.FLOAT, shape=None):
    return helper.make_tensor_value_info(name, code, shape)


def unit_named(report, name):
    return next(unit for unit in report.units if name in unit.nodes)


def start(opset=17):
    net = Net(opset=opset)
    return net, net.op("Tanh", net.dense(net.input("x", net.normal(8, 5, 16)), 16, 16, "before"))


def loop():
    net, x = start()
    state = [info("i", TensorProto.INT64, []), info("go", TensorProto.BOOL, []), info("h")]
    body = net.subgraph(
        lambda: [net.op("Identity", "go", name="again"), net.op("Tanh", net.op("Add", net.dense("h", 16, 16), x))],
        state,
        {"again_out": TensorProto.BOOL},
    )
    return net, net.op("Loop", np.int64(3), "", x, body=body, name="odd")


def scan():
    net, x = start()
    body = net.subgraph(lambda: [net.op("Tanh", net.dense("row", 16, 16))], [info("row")])
    return net, net.op("Scan", x, body=body, num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1], name="odd")


def nested_if():
    net, x = start()
    yes = net.op("Greater", net.op("ReduceMax", x, keepdims=0), 0.0)

    def choice(then, **name):
        return net.op(
            "If",
            yes,
            then_branch=net.subgraph(lambda: [then()]),
            else_branch=net.subgraph(lambda: [net.dense(x, 16, 16)]),
            **name,
        )

    return net, choice(lambda: choice(lambda: net.dense(x, 16, 16, "odd")))


def recurrent(op, gates):
    def build():
        net, x = start()
        weights = [net.normal(1, gates * 16, 16) / 4 for _ in range(2)]
        steps = net.op(op, net.op("Transpose", x, perm=[1, 0, 2]), *weights, hidden_size=16, name="odd")
        return net, net.op("Transpose", net.op("Squeeze", steps, [1]), perm=[1, 0, 2])

    return build


def sequence():
    net, x = start()
    return net, net.op("ConcatFromSequence", net.op("SplitToSequence", x, axis=1, name="odd"), axis=1)


def noisy():
    net, x = start()
    return net, net.op("Add", x, net.op("RandomNormalLike", x, name="odd"))


def dropout():
    net, x = start()
    return net, net.op("Dropout", x, 0.3, np.bool_(True), name="odd")


def resized():
    """Enough nodes that a segment ends between the computed sizes and their reader."""
    net, x = start()
    sizes = net.op("Shape", x)
    for _ in range(6):
        x = net.op("Tanh", x)
    return net, net.op("Resize", net.op("Slice", x, [0], [8], [2]), "", "", sizes, name="odd")


ODD = {
    "Loop": loop,
    "Scan": scan,
    "nested If": nested_if,
    "LSTM": recurrent("LSTM", 4),
    "GRU": recurrent("GRU", 3),
    "sequence": sequence,
    "noise": noisy,
    "Dropout": dropout,
    "computed sizes": resized,
}


def finished(kind):
    net, x = ODD[kind]()
    return net.model(net.dense(x, 16, 8, "after")), net.data


@pytest.mark.parametrize("kind", ODD)
def test_a_model_against_itself_has_no_error(kind):
    model, data = finished(kind)
    report = tracer.trace(model, data, target=model)
    assert report.findings == ()
    assert report.outputs[0].rel_l2 < 1e-6
    assert unit_named(report, "odd").rel_l2_target == 0


@pytest.mark.parametrize("lower", [lambda model: dynamic(model, extra_options={"EnableSubgraph": True}), half])
@pytest.mark.parametrize("kind", ODD)
def test_a_fault_after_the_odd_part_is_found(kind, lower):
    model, data = finished(kind)
    if lower is half and kind in ("sequence", "noise", "Dropout", "LSTM", "GRU"):
        pytest.skip("ONNX Runtime cannot load what its converter makes of this")
    report = tracer.trace(model, data, target=lower(with_weight(model, "after", np.negative)))
    assert [(finding.cause, finding.units) for finding in report.findings] == [("graph_mismatch", ("after",))]
    assert unit_named(report, "odd").target is not None


@pytest.mark.parametrize("kind", ODD)
def test_a_recipe_runs(kind):
    model, data = finished(kind)
    assert 1e-4 < tracer.trace(model, data, recipe="bf16").outputs[0].rel_l2 < 0.03


def test_rounding_that_cannot_be_emulated_is_said_so_and_still_ranked():
    model, data = finished("LSTM")
    report = tracer.trace(model, data, target=dynamic(model))
    unit = unit_named(report, "odd")
    assert unit.emulated is None
    assert unit.impact > 0
    assert any("odd" in entry.nodes for entry in report.unaligned)


@pytest.mark.parametrize("disguise", [lambda target: target, scrambled])
def test_a_branch_that_is_never_taken_is_listed(disguise):
    model, data = finished("nested If")
    report = tracer.trace(model, data, target=disguise(dynamic(model, extra_options={"EnableSubgraph": True})))
    (idle,) = report.unaligned
    assert (len(idle.nodes), report.findings) == (2, ())
    assert "never taken" in idle.reason
    assert unit_named(report, "odd").impact > 0


def test_local_functions_are_opened():
    net, x = start()
    model = net.model(net.op("Block", x, net.normal(16, 16) / 4, domain="local"))
    nodes = [helper.make_node("MatMul", ["a", "w"], ["p"], "inner"), helper.make_node("Tanh", ["p"], ["y"])]
    model.functions.append(
        helper.make_function("local", "Block", ["a", "w"], ["y"], nodes, [helper.make_opsetid("", 17)])
    )
    report = tracer.trace(model, net.data, target=with_weight(model, "block3", np.transpose))
    assert [unit.op for unit in report.units if unit.name in report.findings[0].units] == ["MatMul"]


def test_maps_and_strings_among_the_outputs():
    net = Net()
    scores = net.op("Softmax", net.dense(net.input("x", net.normal(16, 16)), 16, 3, "scores"))
    names = ["a", "b", "c"]
    label = net.op(
        "LabelEncoder",
        net.op("ArgMax", scores, axis=1, keepdims=0),
        keys_int64s=[0, 1, 2],
        values_strings=names,
        domain="ai.onnx.ml",
    )
    table = net.op("ZipMap", scores, classlabels_strings=names, domain="ai.onnx.ml")
    model = net.model(label, table)
    next(entry for entry in model.opset_import if entry.domain).version = 2
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in (label, table))
    report = tracer.trace(model, net.data, target=with_weight(model, "scores", np.negative))
    assert report.outputs[0].flip_share == 1
    assert report.outputs[1].rel_l2 > 0.5
    assert report.findings[0].units == ("scores",)


@pytest.mark.parametrize("opset", [9, 17])
def test_pinned_noise_keeps_its_distribution(opset):
    net = Net(opset=opset)
    x = net.input("x", np.zeros((300, 300)))
    model = net.model(
        net.op("RandomNormalLike", x, mean=2.0, scale=3.0), net.op("RandomUniformLike", x, low=-1.0, high=0.0)
    )
    assert pin_noise(model)
    (normal, uniform), again = run(model, net.data), run(model, net.data)
    assert (normal.mean(), normal.std()) == pytest.approx((2, 3), abs=0.05)
    assert (uniform.min(), uniform.mean(), uniform.max()) == pytest.approx((-1, -0.5, 0), abs=0.01)
    assert np.array_equal(normal, again[0])


def test_pinned_dropout_and_multinomial_keep_their_distributions():
    net = Net()
    x = net.input("x", np.ones((200, 100)))
    logits = net.input("logits", np.log(np.tile([0.1, 0.2, 0.7], (200, 1))))
    dropped, mask = net.op("Dropout", x, 0.25, np.bool_(True), outputs=2)
    model = net.model(dropped, mask, net.op("Multinomial", logits, sample_size=100))
    assert pin_noise(model)
    values, kept, picks = run(model, net.data)
    assert np.allclose(values, kept / 0.75)
    assert kept.mean() == pytest.approx(0.75, abs=0.01)
    assert np.bincount(picks.ravel()) / picks.size == pytest.approx([0.1, 0.2, 0.7], abs=0.01)


def test_a_dropout_that_is_switched_off_is_no_noise():
    net, x = start()
    assert not pin_noise(net.model(net.op("Dropout", x, 0.25, np.bool_(False))))


def test_a_model_in_fp16_is_rounded_too():
    model, data = mlp(samples=4)
    errors = [tracer.trace(one, data, recipe="mxfp4").outputs[0].rel_l2 for one in (model, half(model))]
    assert errors[1] == pytest.approx(errors[0], rel=0.2)


@pytest.mark.parametrize("recipe", ["bf16", "int8-weights"])
def test_an_operator_that_does_not_load_is_not_blamed_on_the_data(recipe):
    net, x = start()
    with pytest.raises(tracer.InputError, match="--custom-ops") as raised:
        tracer.trace(net.model(net.op("Mine", x, domain="my.ops")), net.data, recipe=recipe)
    assert "data" not in str(raised.value)


def test_a_16_bit_model_that_does_not_load_is_sent_to_a_recipe():
    net = Net()
    x = net.op("Cast", net.input("x", net.normal(4, 8)), to=TensorProto.BFLOAT16)
    model = net.model(net.op("Cast", net.op("Softplus", x), to=TensorProto.FLOAT))
    with pytest.raises(tracer.InputError, match="Export it in FP32, and give that with --recipe bf16"):
        tracer.trace(model, net.data, recipe="mxfp4")


def test_decisions_are_judged_by_their_flips():
    net = Net()
    scores = net.dense(net.input("x", net.normal(256, 16)), 16, 50, "scores")
    model = net.model(
        net.op("ArgMax", scores, axis=1, name="pick"), net.op("TopK", scores, [5], outputs=2, name="top")[1]
    )
    target = dynamic(model)
    report = tracer.trace(model, net.data, target=target, batch_size=256)
    flips = [
        np.mean(got != expected) for got, expected in zip(run(target, net.data), run(model, net.data), strict=True)
    ]
    assert [output.flip_share for output in report.outputs] == pytest.approx(flips)
    assert unit_named(report, "pick").cumulative.flip_share == pytest.approx(flips[0])
    assert unit_named(report, "top").cumulative.flip_share == pytest.approx(flips[1])
    assert unit_named(report, "scores").impact == pytest.approx(max(flips))


def detector(threshold):
    net = Net()
    x = net.input("x", net.normal(6, 200, 16))
    corners = net.op("Sigmoid", net.dense(x, 16, 2))
    boxes = net.op("Concat", corners, net.op("Add", corners, 0.05), axis=2)
    scores = net.op("Transpose", net.op("Sigmoid", net.dense(x, 16, 1, "scores")), perm=[0, 2, 1])
    kept = net.op("NonMaxSuppression", boxes, scores, [200], [0.3], [threshold], name="nms")
    picked = net.op("Gather", boxes, net.op("Gather", kept, np.int64(2), axis=1), axis=1)
    return net.model(net.dense(picked, 4, 4, "after")), net.data


def test_the_unit_where_the_shapes_part_is_named_and_the_rest_still_ranked():
    model, data = detector(0.5)
    report = tracer.trace(model, data, target=dynamic(model), batch_size=1)
    assert report.outputs[0].missing["rel_l2"] == "shape_mismatch"
    assert any("shapes diverge at nms" in note for note in report.notes)
    assert 0 < unit_named(report, "after").impact < 0.05
    assert unit_named(report, "scores").impact_missing == "shape_mismatch"
    assert not {finding.cause for finding in report.findings} & {"runtime", "graph_mismatch"}


def test_no_boxes_at_all():
    model, data = detector(2.0)
    report = tracer.trace(model, data, target=static(model, data, nodes_to_quantize=["scores"]), batch_size=1)
    assert report.findings == ()
    assert unit_named(report, "scores").rel_l2_target > 0


def test_an_empty_cache():
    net = Net()
    x = net.dense(net.input("x", net.normal(4, 1, 16)), 16, 16)
    keys = net.op("Concat", net.input("past", np.zeros((4, 0, 16))), x, axis=1)
    model = net.model(net.op("MatMul", x, net.op("Transpose", keys, perm=[0, 2, 1])), keys)
    assert tracer.trace(model, net.data, target=dynamic(model)).findings == ()


def test_a_lone_sample_and_a_constant_output():
    model, data = mlp(samples=1)
    model.graph.output.append(info("w1"))
    assert tracer.trace(model, data, target=dynamic(model)).outputs[1].rel_l2 == 0


def test_inputs_of_one_fixed_shape_are_fed_as_they_are():
    net = Net()
    x, rows = (
        net.input("x", net.normal(3, 2) * [[1], [1], [100]]),
        net.input("rows", np.int64([[2, 0], [1, 2], [0, 1]])),
    )
    shape = net.input("shape", np.int64([2, 1, 3]))
    for value in net.inputs:
        value.type.tensor_type.shape.dim[0].dim_value = 3
    picked = net.op("GatherElements", x, rows)
    model = net.model(picked, net.op("MatMul", net.op("Reshape", picked, shape), net.normal(3, 4)))
    assert tracer.trace(model, net.data, recipe="bf16").verdict == "ok"


def test_a_scan_whose_body_takes_its_axes_from_outside():
    net = Net()
    x, axes = net.input("x", net.normal(4, 5, 8)), net.constant([1])
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("sum", "row")]

    def body():
        total = net.op("Add", "sum", net.op("Unsqueeze", "row", axes))
        return [total, net.op("Squeeze", total, axes)]

    start, graph = net.op("ReduceMean", x, axes=[1]), net.subgraph(body, inputs)
    model = net.model(*net.op("Scan", start, x, body=graph, num_scan_inputs=1, scan_input_axes=[1], outputs=2))
    assert tracer.trace(model, net.data, target=model).verdict == "ok"

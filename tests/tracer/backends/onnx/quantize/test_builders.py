import logging
import tracemalloc
from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization as ortq

from emulators.recipe_files import recipe_to_toml
from tests.support import onnx_models as models
from tests.support.onnx_models import Net, convnet, mlp, rel_l2
from tracer import InputError
from tracer.backends.onnx.opening.file import open_onnx
from tracer.backends.onnx.quantize import Builder, is_buildable, storing
from tracer.core.recipes import read_recipe
from tracer.data import load_data

EXACT_INT8 = "int8:weights=uint8"  # no CPU saturates on it
FAMILIES = (EXACT_INT8, "int8-dynamic:weights=uint8", "int8-weights", "int4-weights", "fp16")


@pytest.fixture
def build(tmp_path):
    def build(model, data, recipe):
        dataset = load_data(data, open_onnx(model, "model").inputs)
        path = Builder(model, dataset).build(read_recipe(recipe), tmp_path / "built.onnx")
        onnx.checker.check_model(path)  # among other things, that the nodes are sorted
        return onnx.load(path)

    return build


def run(model, data):
    return ort.InferenceSession(model.SerializeToString()).run(None, data)[0]


def kernels(model, folder):
    """What a default session really runs."""
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "optimized.onnx"), 4
    ort.InferenceSession(model.SerializeToString(), options)
    return Counter(node.op_type for node in onnx.load(folder / "optimized.onnx").graph.node)


def weights(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


@pytest.mark.parametrize(
    ("options", "stock"),
    [
        ("", {"per_channel": True}),
        ("per=tensor", {"per_channel": False}),
        ("activations=int8", {"per_channel": True, "activation_type": ortq.QuantType.QInt8}),
        ("reduce_range=true", {"per_channel": True, "reduce_range": True}),
        ("ops=Conv", {"per_channel": True, "op_types_to_quantize": ["Conv"]}),
    ],
)
def test_static_int8_computes_what_the_stock_quantizer_gives(build, options, stock):
    model, data = convnet()
    expected = models.static(model, data, **{"weight_type": ortq.QuantType.QInt8} | stock)
    assert rel_l2(run(build(model, data, f"int8:{options}"), data), run(expected, data)) < 2e-3


@pytest.mark.parametrize("per", ["tensor", "channel"])
def test_dynamic_int8_computes_what_the_stock_quantizer_gives(build, tmp_path, per):
    model, data = mlp()
    ortq.quantize_dynamic(model, tmp_path / "stock.onnx", per_channel=per == "channel")
    built = build(model, data, f"int8-dynamic:per={per}")
    assert np.array_equal(run(built, data), run(onnx.load(tmp_path / "stock.onnx"), data))
    inputs = {len(node.input) for node in built.graph.node if node.op_type == "MatMulInteger"}
    assert inputs == ({3} if per == "channel" else {4})  # no zero point for each column, which is slower


def test_the_default_runs_on_integer_kernels(build, tmp_path):
    found = kernels(build(*convnet(), "int8"), tmp_path)
    assert (found["QLinearConv"], found["QGemm"], found["Conv"] + found["FusedConv"]) == (3, 1, 0)


def test_16_bit_activations_are_closer(build):
    model, data = mlp()
    narrow, wide = (build(model, data, f"{EXACT_INT8},activations={kind}") for kind in ("uint8", "uint16"))
    assert rel_l2(run(wide, data), run(model, data)) < 0.7 * rel_l2(run(narrow, data), run(model, data))


def three_convs():
    net = Net()
    x = net.input("x", net.normal(8, 16, 6, 6))
    x = net.op("Relu", net.conv(x, 16, 16, name="first"))
    x = net.op("Relu", net.conv(x, 16, 16, size=1, name="middle"))
    return net.model(net.conv(x, 16, 16, name="last")), net.data


@pytest.mark.parametrize(("option", "integer_convs"), [("keep=mid*", 1), ("min_weight_size=300", 2)])
def test_a_conv_left_in_float_is_in_float_in_a_default_session(build, tmp_path, option, integer_convs):
    model, data = three_convs()
    target = build(model, data, f"{EXACT_INT8},{option}")
    assert kernels(target, tmp_path)["QLinearConv"] == integer_convs
    name = models.node_named(target, "middle").input[1]
    assert np.array_equal(weights(target)[name], weights(model)[name])


def test_a_kept_nodes_result_is_not_rounded_for_its_reader(build):
    net = Net()
    mask = net.input("mask", np.where(net.normal(16, 8) > 0.5, -3e38, 0))
    masked = net.op("Add", net.dense(net.input("x", net.normal(16, 8)), 8, 8), mask, name="masked")
    model = net.model(net.op("Softmax", net.op("Reshape", masked, np.array([-1, 8]))))
    errors = [
        rel_l2(run(build(model, net.data, EXACT_INT8 + keep), net.data), run(model, net.data))
        for keep in ("", ",keep=masked")
    ]
    assert errors[0] > 0.3 and errors[1] < 0.03


def test_a_rule_can_leave_only_the_models_output_unrounded(build, tmp_path):
    (tmp_path / "r.toml").write_text(f'base = "{EXACT_INT8}"\n[[rules]]\nname = "head"\noutput = "fp32"\n')
    model, data = mlp()
    got = run(build(model, data, tmp_path / "r.toml"), data)
    assert len(np.unique(got)) > 256 and rel_l2(got, run(model, data)) < 0.05


@pytest.mark.parametrize("recipe", FAMILIES)
def test_a_weight_and_an_input_shared_with_a_kept_node_stay_exact_there(build, recipe):
    net = Net()
    x, shared = net.input("x", net.normal(8, 32)), net.constant(net.normal(32, 32))
    model = net.model(net.op("MatMul", x, shared, name="kept"), net.op("MatMul", x, shared))
    target = build(model, net.data, f"{recipe}{',' if ':' in recipe else ':'}keep=kept")
    assert np.array_equal(run(target, net.data), run(model, net.data))


def test_a_saved_plan_builds_with_its_units_in_float(build, tmp_path):
    (tmp_path / "plan.toml").write_text(recipe_to_toml(read_recipe("int8-dynamic").keeping(["dense1", "head"])))
    target = build(*mlp(), tmp_path / "plan.toml")
    assert [node.name for node in target.graph.node if node.op_type == "MatMul"] == ["dense1", "head"]


@settings(max_examples=40)
@given(
    kind=st.sampled_from(["MatMul", "Gemm", "Conv"]),
    bits=st.sampled_from([4, 8]),
    per=st.sampled_from(["per=tensor", "per=channel", "block=16", "block=5"]),
    symmetric=st.booleans(),
    depth=st.sampled_from([3, 16, 41, 150]),
)
def test_weights_alone_are_rounded_as_worked_out_here(tmp_path_factory, kind, bits, per, symmetric, depth):
    net = Net()
    weight = net.normal(7, depth).astype(np.float32)
    if kind == "Conv":
        y = net.op(kind, net.input("x", np.eye(depth)[..., None]), weight[..., None])
    else:
        x = net.input("x", np.eye(depth))
        y = net.op(kind, x, weight.T) if kind == "MatMul" else net.op(kind, x, weight, np.zeros(7), transB=1)
    recipe = read_recipe(f"int{bits}-weights:{per},symmetric={symmetric}")
    path = Builder(net.model(y), load_data(net.data, ())).build(recipe, tmp_path_factory.mktemp("built") / "built.onnx")
    size = int(per[6:]) if per.startswith("block") else depth
    expected = weight.copy()
    for group in (
        [expected] if per == "per=tensor" else [row[at : at + size] for row in expected for at in range(0, depth, size)]
    ):
        low, high = min(group.min(), 0), max(group.max(), 0)
        step = max(-low, high) / (2 ** (bits - 1) - 1) if symmetric else (high - low) / (2**bits - 1)
        lowest = -(2 ** (bits - 1)) if symmetric else np.rint(low / step)
        group[...] = np.clip(np.rint(group / step), lowest, lowest + 2**bits - 1) * step
    np.testing.assert_allclose(run(onnx.load(path), net.data).reshape(depth, 7).T, expected, atol=1e-5)


def test_a_weights_only_product_leaves_its_input_unrounded(build):
    net = Net()
    model = net.model(net.op("MatMul", net.input("x", net.normal(8, 64)), np.eye(64)))
    assert rel_l2(run(build(model, net.data, "int8-weights"), net.data), net.data["x"]) < 1e-6


def test_fp16_has_no_cast_between_kept_neighbours(build):
    net = Net()
    x = net.dense(net.input("x", net.normal(4, 8) * 1000), 8, 8)
    root = net.op("Sqrt", net.op("Mul", x, x, name="norm/square"), name="norm/root")
    model = net.model(net.dense(root, 8, 8))
    target = build(model, net.data, "fp16:keep=norm/*")
    assert " ".join(node.op_type for node in target.graph.node) == "Cast MatMul Cast Mul Sqrt Cast MatMul Cast"
    assert 0 < rel_l2(run(target, net.data), run(model, net.data)) < 2e-3


def test_fp16_keeps_a_mask_finite_and_an_epsilon_above_zero(build):
    net = Net()
    x = net.input("x", np.zeros((2, 4)))
    target = build(net.model(net.op("Div", net.op("Mul", x, -3.4e38), net.op("Add", x, 1e-12))), net.data, "fp16")
    assert sorted(map(float, weights(target).values())) == [-65504, 2**-24]


@pytest.mark.parametrize("recipe", FAMILIES)
def test_branches_and_resize_survive(build, recipe):
    net = Net()
    x = net.conv(net.input("x", net.normal(4, 3, 4, 4)), 3, 4)
    x = net.op("Resize", x, "", np.array([1, 1, 2, 2.0]))
    branches = [net.subgraph(lambda: [net.dense(x, 8, 8)]) for _ in range(2)]
    is_large = net.op("Greater", net.op("ReduceMax", x, keepdims=0), 0.0)
    model = net.model(net.op("Add", net.op("If", is_large, then_branch=branches[0], else_branch=branches[1]), x))
    assert (
        0
        < rel_l2(run(build(model, net.data, recipe), net.data), run(model, net.data))
        < (0.2 if "4" in recipe else 0.04)
    )


@pytest.mark.parametrize("recipe", FAMILIES)
def test_an_opset_7_model_without_names_is_upgraded(build, recipe):
    net = Net(opset=7)
    weight = net.op("Constant", value=numpy_helper.from_array(net.normal(8, 1, 3, 3).astype(np.float32)))
    x = net.op("Conv", net.input("x", net.normal(8, 8, 6, 6)), weight, group=8)
    x = net.op("BatchNormalization", x, net.normal(8), net.normal(8), net.normal(8), 1 + net.normal(8) ** 2)
    model = net.model(net.op("Clip", x, min=0.0, max=6.0))
    model.ir_version = 3
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )
    for node in model.graph.node:
        node.name = ""
    target = build(model, net.data, recipe)
    assert [value.name for value in target.graph.input] == ["x"]
    assert 0 < rel_l2(run(target, net.data), run(model, net.data)) < (0.2 if "4" in recipe else 0.05)


def test_quantizing_goes_on_after_an_operator_that_onnx_cannot_type(build, tmp_path):
    net = Net()
    x = net.op("Gelu", net.input("x", net.normal(8, 16)), domain="com.microsoft")
    model = net.model(net.dense(net.dense(x, 16, 16), 16, 4))
    model.graph.output[0].CopyFrom(
        helper.make_tensor_value_info(model.graph.output[0].name, TensorProto.FLOAT, [None, 4])
    )
    assert kernels(build(model, net.data, "int8"), tmp_path)["QLinearMatMul"] == 2


@pytest.mark.parametrize("recipe", FAMILIES)
def test_external_weights_are_read_and_nothing_is_written_beside_them(tmp_path, recipe, capfd):
    model, data = mlp(width=64)
    expected = run(model, data)
    theirs, handlers = tmp_path / "theirs", list(logging.getLogger().handlers)
    theirs.mkdir()
    onnx.save(model, theirs / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    before = theirs.stat().st_mtime_ns
    path = Builder(theirs / "m.onnx", load_data(data, ())).build(read_recipe(recipe), tmp_path / "built.onnx")
    assert rel_l2(run(onnx.load(path), data), expected) < 0.3
    inside = Builder(mlp(width=64)[0], load_data(data, ())).build(read_recipe(recipe), tmp_path / "inside.onnx")
    assert rel_l2(run(onnx.load(path), data), run(onnx.load(inside), data)) < 0.01
    assert path.stat().st_size < storing.weights_file(path).stat().st_size
    assert (theirs.stat().st_mtime_ns, capfd.readouterr(), logging.getLogger().handlers) == (before, ("", ""), handlers)


def test_weights_too_large_for_one_file_go_beside_it(build, tmp_path, monkeypatch):
    monkeypatch.setattr(storing, "_MOST_BYTES_IN_ONE_FILE", 100)
    model, data = mlp()
    sizes = []
    for _ in range(2):
        assert rel_l2(run(build(model, data, "fp16"), data), run(model, data)) < 2e-3
        sizes.append((tmp_path / "built.onnx.data").stat().st_size)
    assert sizes[0] == sizes[1] >= 3 * 32 * 32 * 2


def one_conv():
    net = Net()
    x = net.input("x", np.abs(net.normal(100, 2, 500)))
    net.inputs[0].type.tensor_type.shape.dim[2].dim_param = "length"
    net.data["x"][0, 0, 0] = 1000
    return net.model(net.op("Conv", x, net.normal(4, 2, 3))), net.data


def input_range(model):
    quantizer = next(node for node in model.graph.node if node.input[0] == "x")
    return 255 * float(weights(model)[quantizer.input[1]])


def test_percentile_calibration_takes_100_samples_at_batch_64(tmp_path):
    model, data = one_conv()
    recipe = read_recipe("int8:ops=Conv,per=channel,calibration=percentile,percentile=99.99")
    paths = [Builder(model, load_data(data, ()), size).build(recipe, tmp_path / f"{size}.onnx") for size in (64, 7)]
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert input_range(onnx.load(paths[0])) == pytest.approx(np.percentile(data["x"], 99.995), rel=0.02)


@pytest.mark.parametrize(
    ("method", "low", "high"), [("minmax", 999, 1001), ("percentile", 2, 999), ("entropy", 1, 40), ("mse", 1, 1001)]
)
def test_each_method_takes_samples_of_different_lengths(build, method, low, high):
    model, data = one_conv()
    feeds = [{"x": data["x"][at : at + 10, :, : 500 - at]} for at in range(0, 100, 10)]
    assert low < input_range(build(model, feeds, f"int8:calibration={method}")) < high


def test_calibration_memory_does_not_grow_with_the_samples(tmp_path):
    model, _ = one_conv()
    peaks = []
    for count in (16, 16, 160):  # the first pays for imports
        np.save(tmp_path / "x.npy", np.random.default_rng(0).random((count, 2, 20_000), np.float32))
        data = load_data(tmp_path / "x.npy", open_onnx(model, "model").inputs)
        tracemalloc.start()
        Builder(model, data, 2).build(read_recipe("int8:calibration=percentile"), tmp_path / "m.onnx")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 144 * 2 * 20_000 * 4 / 2


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("int8:keep=nothing*", "no node of the model matches: name nothing"),
        ("int8:ops=Conv", "changes nothing"),
        ("bf16", "cannot be built"),
        ("fp16:rounding=truncate", "cannot be built"),
        ("int8:per_chanel=true", "unknown key 'per_chanel'"),
        ("int8:percentile=0.9999", "above 50"),
        ("int8:calibration=mse,percentile=99", "no meaning"),
        ("int8:activations=int8,weights=uint8", "no kernel"),
        ("int4-weights:ops=Add", "cannot quantize 'Add'"),
        ("int4-weights:per=tensor,block=32", "no meaning"),
    ],
)
def test_a_recipe_that_cannot_be_built_says_why(build, recipe, message):
    with pytest.raises(InputError, match=message):
        build(*mlp(), recipe)


def test_a_rule_that_no_builder_honours_is_only_emulated(tmp_path):
    for format, expected in (("int8:per=tensor", True), ("uint16", True), ("bf16", False), ("int4:block=32", False)):
        (tmp_path / "r.toml").write_text(f'base = "int8"\n[[rules]]\nweight = "{format}"\n')
        assert is_buildable(read_recipe(tmp_path / "r.toml")) == expected


def test_a_rule_can_widen_one_tensor(build, tmp_path):
    (tmp_path / "r.toml").write_text('base = "int8"\n[[rules]]\nname = "bias1"\noutput = "uint16"\n')
    target = build(*mlp(), tmp_path / "r.toml")
    assert [t.name for t in target.graph.initializer if t.data_type == TensorProto.UINT16] == ["bias1_out_zero_point"]


@pytest.mark.parametrize("recipe", FAMILIES)
def test_an_output_of_maps_keeps_its_type(build, recipe):
    net = Net()
    scores = net.dense(net.input("x", net.normal(8, 16)), 16, 3)
    model = net.model(scores)
    model.graph.node.append(helper.make_node("ZipMap", [scores], ["table"], "zip", None, "ai.onnx.ml"))
    model.graph.node[-1].attribute.append(helper.make_attribute("classlabels_int64s", [0, 1, 2]))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    row = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    model.graph.output[0].CopyFrom(helper.make_value_info("table", helper.make_sequence_type_proto(row)))
    target = build(model, net.data, recipe)
    assert target.graph.output == model.graph.output
    got, expected = (np.array([list(row.values()) for row in run(one, net.data)]) for one in (target, model))
    assert 0 < rel_l2(got, expected) < 0.2


@pytest.mark.parametrize("recipe", ["int8-dynamic:weights=uint8", "int8-weights", "fp16"])
def test_nodes_that_a_recipe_leaves_alone_are_written_as_they_were(build, recipe):
    net = Net()
    x = net.op("Gemm", net.input("x", net.normal(8, 16)), net.normal(16, 16), net.normal(16), name="kept/gemm")
    x = net.op("BatchNormalization", x, *(1 + net.normal(16) ** 2 for _ in range(4)), name="kept/norm")
    model = net.model(net.dense(net.op("Dropout", x, name="kept/drop"), 16, 16))
    models.node_named(model, "kept/drop").output.append("unused_mask")
    target = build(model, net.data, f"{recipe}{',' if ':' in recipe else ':'}keep=kept/*")
    assert target.graph.node[:3] == model.graph.node[:3]


def test_a_weight_that_is_read_with_and_without_transposing(build):
    net = Net()
    x, shared = net.input("x", net.normal(8, 32)), net.constant(net.normal(32, 32))
    model = net.model(net.op("Gemm", net.op("MatMul", x, shared), shared, transB=1))
    assert rel_l2(run(build(model, net.data, "int8-weights:per=tensor"), net.data), run(model, net.data)) < 0.03

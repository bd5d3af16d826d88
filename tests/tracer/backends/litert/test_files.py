"""Files as they are published, files that cannot be used, and the commands besides trace and plan."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import tracer
from tests.support import lite_models as lite
from tests.support.commands import tracer_command
from tests.support.lite_models import schema
from tracer.backends.litert.graph import TYPES, LiteTensor, Operator
from tracer.backends.litert.reading import open_tflite
from tracer.core.errors import InputError


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    net, graph = lite.convnet(samples=3)
    model = lite.save(graph, tmp_path_factory.mktemp("litert") / "float.tflite")
    return model, net.data, lite.quantized(model, net.data)


@pytest.fixture
def pair(originals, tmp_path):
    model, data, target = originals
    return Path(shutil.copy(model, tmp_path)), data, Path(shutil.copy(target, tmp_path))


def assert_sound(model, data, target, **options):
    report = tracer.trace(model, data, target=target, **options)
    assert (report.verdict, report.findings) == ("ok", ())
    assert all(unit.target is not None for unit in report.units)
    return report


def test_old_files_with_no_signature(pair):
    def age(model):
        model.signatureDefs = None
        for code in model.operatorCodes:
            code.builtinCode = 0

    model, data, target = pair
    report = assert_sound(lite.edit_flatbuffer(model, age), data, lite.edit_flatbuffer(target, age))
    assert {"CONV_2D", "HARD_SWISH"} <= {unit.op for unit in report.units}


def test_a_target_whose_tensors_have_other_names_is_paired_in_the_same_way(pair):
    def rename(model):
        model.signatureDefs = None
        for at, tensor in enumerate(model.subgraphs[0].tensors):
            tensor.name = b"t%d" % (at // 2)

    before = assert_sound(*pair)
    after = assert_sound(*pair[:2], lite.edit_flatbuffer(pair[2], rename))
    assert [(unit.nodes, unit.impact) for unit in after.units] == [(unit.nodes, unit.impact) for unit in before.units]
    assert ("stem", "relu") in [unit.nodes for unit in after.units]


def test_an_operator_that_the_target_spells_out_is_not_paired_with_a_later_one(tmp_path):
    net = lite.LiteNet()
    x = net.op("HARD_SWISH", net.dense(net.input("x", net.normal(8, 6, 32)), 32), name="swish")
    x = net.op("MUL", x, net.op("LOGISTIC", net.dense(x, 32)))
    model = lite.save(net.graph(y=net.dense(x, 32)), tmp_path / "float.tflite")
    report = assert_sound(model, net.data, lite.quantized(model, net.data, "int8:activations=int16"))
    assert len(report.units) == len(net.operators)


def test_integer_inputs_and_outputs(pair):
    def strip(graph):
        first, *middle, last = graph.operators
        return replace(graph, operators=middle, inputs={"x": first.outputs[0]}, outputs={"y": last.inputs[0]})

    model, data, target = pair
    error = lite.error_of(target, model, data)
    report = assert_sound(model, data, lite.edit(target, strip))
    assert open_tflite(target, "target").has_integer_ports
    assert report.outputs[0].rel_l2 == pytest.approx(error, rel=0.05)


@pytest.mark.parametrize(("recipe", "held"), [("fp16", "fp16"), ("int8-weights", "int8")])
def test_a_float_file_whose_weights_are_rounded_is_named(pair, recipe, held):
    model = lite.quantized(*pair[:2], recipe, "published")
    report = assert_sound(model, pair[1], lite.quantized(model, pair[1]))
    assert any(f"in {held}" in note and "not measured" in note for note in report.notes)


def test_mediapipes_transposed_convolution_pairs_with_the_builtin_one(tmp_path):
    net = lite.LiteNet()
    x, weight = net.conv(net.input("x", net.normal(8, 4, 4, 3)), 32), net.normal(8, 2, 2, 32) / 6
    y = net.op("Convolution2DTransposeBias", x, weight, net.normal(8), name="up", shape=(1, 8, 8, 8))
    net.operators[-1].original.customOptions = np.array([1, 2, 2], np.int32).view(np.uint8)
    model = lite.save(net.graph(y=y), tmp_path / "float.tflite")
    target = lite.quantized(model, net.data)
    assert_sound(model, net.data, model)
    assert lite.error_of(target, model, net.data) == pytest.approx(
        assert_sound(model, net.data, target).outputs[0].rel_l2, 1e-3
    )


def test_sparse_weights(pair, tmp_path):
    model, data, target = pair
    graph = open_tflite(model, "model").graph
    weight, rows = graph.tensors["head/constant1"], schema.DimensionMetadataT()
    packed, columns = replace(weight, name="packed", original=schema.TensorT()), schema.DimensionMetadataT()
    (rows.denseSize, width), columns.format = weight.shape, schema.DimensionType.SPARSE_CSR
    columns.arraySegmentsType = columns.arrayIndicesType = schema.SparseIndexVector.Int32Vector
    columns.arraySegments, columns.arrayIndices = schema.Int32VectorT(), schema.Int32VectorT()
    columns.arraySegments.values = np.arange(rows.denseSize + 1, dtype=np.int32) * width
    columns.arrayIndices.values = np.tile(np.arange(width, dtype=np.int32), rows.denseSize)
    packed.original.sparsity = sparsity = schema.SparsityParametersT()
    sparsity.traversalOrder, sparsity.dimMetadata = [0, 1], [rows, columns]
    tensors = {**graph.tensors, "packed": packed, weight.name: replace(weight, content=None)}
    operators = [Operator("DENSIFY", ("packed",), (weight.name,)), *graph.operators]
    assert_sound(lite.save(replace(graph, tensors=tensors, operators=operators), model), data, target)


def test_a_weight_with_scales_by_block_runs_and_is_named_as_not_emulated(pair):
    def in_blocks(model):
        subgraph = model.subgraphs[0]
        weight = next(tensor for tensor in subgraph.tensors if tensor.name == b"head/constant1")
        values = model.buffers[weight.buffer].data.view(np.float32).reshape(24, 2, 32)
        steps = (np.abs(values).max(2, keepdims=True) / 7).astype(np.float16)
        codes = np.rint(values / steps).astype(np.int8).view(np.uint8).reshape(-1, 2) & 15
        model.buffers[weight.buffer].data, weight.type = codes[:, 0] | codes[:, 1] << 4, TYPES.INT4
        subgraph.tensors.append(scales := schema.TensorT())
        model.buffers.append(buffer := schema.BufferT())
        vars(scales).update(name=b"scales", shape=[24, 2], type=TYPES.FLOAT16, buffer=len(model.buffers) - 1)
        buffer.data, weight.quantization = steps.reshape(-1).view(np.uint8), schema.QuantizationParametersT()
        weight.quantization.detailsType = schema.QuantizationDetails.BlockwiseQuantization
        weight.quantization.details = details = schema.BlockwiseQuantizationT()
        details.scales, details.zeroPoints, details.blockSize = len(subgraph.tensors) - 1, -1, 32

    model, data, target = pair
    report = tracer.trace(model, data, target=lite.edit_flatbuffer(Path(shutil.copy(model, target)), in_blocks))
    (head,) = (unit for unit in report.units if unit.name == "head")
    assert head.emulated is None and head.target.rel_l2 == pytest.approx(report.outputs[0].rel_l2, rel=0.01)
    assert "scales by block" in " ".join(report.not_checked)
    with pytest.raises(InputError, match="formats that a plan cannot write again"):
        tracer.plan(model, data, target=target)


def test_several_signatures(pair):
    def add_another(model):
        model.subgraphs.append(model.subgraphs[0])
        model.signatureDefs.append(other := schema.SignatureDefT())
        vars(other).update(vars(model.signatureDefs[0]), signatureKey=b"other", subgraphIndex=1)

    model, data, target = pair
    for path in (model, target):
        lite.edit_flatbuffer(path, add_another)
    report = tracer.trace(model, data, target=target)
    assert report.verdict == "incomplete" and "not other" in " ".join(report.not_checked)
    assert_sound(model, data, target, signature="other")
    with pytest.raises(InputError, match=r"no signature 'third'. It has serving_default, other"):
        tracer.trace(model, data, target=target, signature="third")


def test_control_flow_is_one_unit(tmp_path):
    net = lite.LiteNet()
    x = net.dense(net.input("x", net.normal(12, 6, 16)), 16)
    is_high = net.op("GREATER", net.op("MEAN", x, [0, 1, 2], shape=(1, 1, 1), keepDims=True), np.zeros(1))
    net.tensors[is_high] = replace(net.tensors[is_high], type=TYPES.BOOL)
    chosen = net.op("IF", is_high, x, name="choice", shape=(1, 6, 16), thenSubgraphIndex=1, elseSubgraphIndex=2)

    def with_bodies(model):
        for op in ("NEG", "ABS"):
            body = lite.LiteNet()
            body_file = lite.save(body.graph(body.op(op, body.input("x", np.zeros((1, 6, 16))))), tmp_path / "body")
            part = schema.ModelT.InitFromPackedBuf(body_file.read_bytes(), 0)
            part.subgraphs[0].operators[0].opcodeIndex = len(model.operatorCodes)
            model.operatorCodes += part.operatorCodes
            model.subgraphs += part.subgraphs

    model = lite.edit_flatbuffer(lite.save(net.graph(y=net.dense(chosen, 24)), tmp_path / "f.tflite"), with_bodies)
    report = assert_sound(model, net.data, lite.quantized(model, net.data, "int8-weights:min_weight_size=1"))
    assert ("choice", "IF") in [(unit.name, unit.op) for unit in report.units]


def test_an_operator_that_cannot_run_is_named(pair):
    def with_custom(graph):
        custom = Operator("HomeMade", (graph.outputs["y"],), ("z",))
        tensors = {**graph.tensors, "z": LiteTensor("z", TYPES.FLOAT32, (1, 16, 24))}
        return replace(graph, tensors=tensors, operators=[*graph.operators, custom], outputs={"y": "z"})

    model, data, target = pair
    with pytest.raises(InputError, match=r"The target .* does not run: .*HomeMade"):
        tracer.trace(model, data, target=lite.edit(target, with_custom))
    with pytest.raises(InputError, match=r"The model .* does not run: .*HomeMade"):
        tracer.trace(lite.edit(model, with_custom), data, recipe="int8")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda content: content[: len(content) // 2], "damaged, cut short"),
        (lambda content: content[:8], "damaged, cut short"),
        (lambda content: b"", "is empty"),
        (lambda content: b"<html>Not found</html>", "is no LiteRT model"),
    ],
)
@pytest.mark.parametrize("side", [0, 2])
def test_a_damaged_file_gets_one_error(pair, spoil, words, side, tmp_path, capfd):
    pair[side].write_bytes(spoil(pair[side].read_bytes()))
    np.savez(tmp_path / "inputs.npz", **pair[1])
    outcome = tracer_command("trace", pair[0], "--target", pair[2], "--data", tmp_path / "inputs.npz")
    assert outcome.status == 2 and words in outcome.words and pair[side].name in outcome.words
    assert capfd.readouterr().err == ""


def test_wrong_pairs_and_options_are_refused(pair, tmp_path):
    model, data, target = pair
    with pytest.raises(InputError, match=r"is quantized. Give the float file as the model"):
        tracer.trace(target, data, target=model)
    with pytest.raises(InputError, match="seems to come from another model"):
        tracer.trace(lite.save(lite.convnet(seed=1)[1], tmp_path / "other.tflite"), data, target=target)
    with pytest.raises(InputError, match="Give xnnpack, builtin, reference"):
        tracer.trace(model, data, target=target, kernels="gpu")
    with pytest.raises(InputError, match="--provider"):
        tracer.trace(model, data, target=target, provider="cpu")


def test_check_and_sweep_give_what_stock_litert_gives(pair):
    model, data, target = pair
    error = lite.error_of(target, model, data)
    assert tracer.check(model, data, target=target, goal=f"rel_l2<={1.5 * error}").passed
    assert not tracer.check(model, data, target=target, goal=f"rel_l2<={0.9 * error}").passed
    report = tracer.sweep(model, data, target=[target], recipe=["fp16"])
    assert [row.size_bytes for row in report.rows[:2]] == [model.stat().st_size, target.stat().st_size]
    assert not any(row.latency_ms for row in report.rows) and not any("timed" in note for note in report.notes)


def test_a_recipe_can_be_emulated(pair):
    report = tracer.trace(*pair[:2], recipe="int4-weights", emulate=True)
    assert report.verdict == "lost" and report.units[0].op in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")


def test_an_extracted_unit_runs_without_the_tracer(pair, tmp_path):
    model, data, target = pair
    tracer.extract(model, data, target=target, unit="project", output=tmp_path / "unit")
    (script,) = (tmp_path / "unit").glob("*.py")
    printed = subprocess.run([sys.executable, script.name], cwd=script.parent, capture_output=True, text=True).stdout
    assert float(printed.split()[-1]) < 0.01


@pytest.fixture
def converted(tmp_path):
    source, data, graph = lite.converted()
    onnx.save(source, tmp_path / "source.onnx")
    return tmp_path / "source.onnx", data, graph


def test_a_conversion_is_checked_against_its_source(converted, tmp_path):
    source, data, graph = converted
    target = lite.save(graph, tmp_path / "float.tflite")
    assert tracer.check(source, data, target=target).passed
    assert tracer.trace(source, data, target=target).verdict == "ok"
    int8 = lite.quantized(target, np.moveaxis(data["image"], 1, -1))
    assert tracer.check(source, data, target=int8, goal="rel_l2<=0.1").passed
    with pytest.raises(InputError, match=r"starts from the model as a float .tflite file"):
        tracer.plan(source, data, target=int8, output=tmp_path / "fixed.tflite")


def test_a_fault_of_the_conversion_is_found(converted, tmp_path):
    source, data, graph = converted
    weight = graph.tensors["conv1/constant1"]
    turned = LiteTensor.holding(weight.name, weight.values().swapaxes(1, 2))
    target = lite.save(replace(graph, tensors={**graph.tensors, weight.name: turned}), tmp_path / "float.tflite")
    assert not tracer.check(source, data, target=target).passed
    report = tracer.trace(source, data, target=target)
    assert report.verdict == "lost" and "/conv1" in report.findings[0].units


def test_a_module_is_checked_against_its_conversion(converted, tmp_path):
    torch = pytest.importorskip("torch")
    _, data, graph = converted
    layers = []
    for layer in range(3):
        weight, bias = (torch.tensor(graph.tensors[f"conv{layer}/constant{slot}"].values()) for slot in (1, 2))
        layers += [conv := torch.nn.Conv2d(weight.shape[-1], len(weight), 3, padding=1), torch.nn.Tanh()]
        conv.load_state_dict({"weight": weight.permute(0, 3, 1, 2), "bias": bias})
    module, target = torch.nn.Sequential(*layers).eval(), lite.save(graph, tmp_path / "float.tflite")
    assert tracer.check(module, data["image"], target=target).passed
    assert tracer.trace(module, data["image"], target=target).verdict == "ok"

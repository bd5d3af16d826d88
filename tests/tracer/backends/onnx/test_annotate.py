import numpy as np
import onnx
import onnxruntime
import pytest

import tracer
from tests.support import records

MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
model (float[2] x, bool flag) => (float[2] y) <float[2] w = {2, 3}> {
    scaled = Mul(x, w)
    y = If(flag) <
        then_branch = yes () => (float[2] up) { up = Relu(scaled) },
        else_branch = no () => (float[2] down) { down = Neg(scaled) }
    >
}
"""
REPORT = records.report(
    records.unit("first", 2, 0.25, nodes=("",), tensors=("scaled",)),
    records.unit("second", 1, None, impact_missing="not_finite", nodes=("",), tensors=("up",)),
    findings=(records.finding("second", cause="overflow"),),
)


@pytest.fixture
def model(tmp_path):
    proto = onnx.parser.parse_model(MODEL)
    proto.graph.node[0].doc_string = "the author's words"
    proto.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32([2, 3]), "w"))
    onnx.save(proto, tmp_path / "float.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    return tmp_path / "float.onnx"


def annotated(model, name="copy.onnx", report=REPORT):
    tracer.show(report, netron=model.with_name(name), model=model)
    return model.with_name(name)


def figures(node):
    return {entry.key: entry.value for entry in node.metadata_props}


def test_nodes_without_names_and_in_branches_get_their_figures(model):
    scale, choice = onnx.load(annotated(model)).graph.node
    taken, other = (attribute.g.node[0] for attribute in choice.attribute)
    assert (figures(scale)["tracer.impact"], figures(scale)["tracer.rel_l2_target"]) == ("0.25", "0.013")
    assert scale.doc_string == "precision-tracer: rank 2 of 2, impact 0.25.\nthe author's words"
    assert (figures(taken)["tracer.impact"], figures(taken)["tracer.cause"]) == ("NaN or infinity", "overflow")
    assert figures(other) == {}


def test_the_copy_computes_the_same(model):
    session = onnxruntime.InferenceSession(annotated(model))
    assert session.run(None, {"x": np.float32([1, -1]), "flag": np.array(True)})[0].tolist() == [2, 0]


def test_annotating_twice_adds_nothing(model):
    once = annotated(model)
    assert annotated(once, "twice.onnx").read_bytes() == once.read_bytes()


def test_another_model_is_refused(model):
    with pytest.raises(tracer.InputError, match="only 0 of the report's 5 units"):
        annotated(model, report=records.transformer(1))


@pytest.mark.parametrize("name", ["float.onnx", "weights.bin"])
def test_the_model_and_its_weights_are_never_overwritten(model, name):
    with pytest.raises(tracer.InputError, match="would overwrite"):
        annotated(model, name)

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat

import tracer
from tests.support.onnx_models import convnet, dynamic, half, rel_l2, run, static

TARGETS = {
    "QDQ": static,
    "QOperator": lambda model, data: static(model, data, quant_format=QuantFormat.QOperator),
    "dynamic": lambda model, data: dynamic(model),
    "fp16": lambda model, data: half(model),
}


@pytest.mark.parametrize("kind", TARGETS)
def test_both_models_stand_alone_and_give_what_was_saved(tmp_path, kind):
    model, data = convnet()
    folder = tracer.extract(model, data, tmp_path / "bug", unit="first", target=TARGETS[kind](model, data))
    for name, inputs, outputs in (
        ("target", "inputs", "actual"),
        ("target", "inputs", "expected"),
        ("float", "float_inputs", "golden"),
    ):
        part = onnx.load(folder / f"{name}.onnx")
        onnx.checker.check_model(part)
        (result,) = run(part, dict(np.load(folder / f"{inputs}.npz")))
        assert rel_l2(result, np.load(folder / f"{outputs}.npz")[part.graph.output[0].name]) < 1e-3


def test_the_sample_is_the_worst_and_the_script_runs(tmp_path):
    model, data = convnet()
    target = static(model, data)
    data["x"][11] *= 5
    folder = tracer.extract(model, data, tmp_path / "bug", unit="relu0", target=target)
    assert "sample 11" in (folder / "README.txt").read_text("utf-8")
    assert (
        "rel-L2" in subprocess.run([sys.executable, "reproduce.py"], cwd=folder, capture_output=True, text=True).stdout
    )


def test_a_wrong_name_leaves_nothing_behind(tmp_path):
    model, data = convnet()
    with pytest.raises(tracer.InputError, match="such as first"):
        tracer.extract(model, data, tmp_path / "bug", unit="frist", target=half(model))
    assert list(tmp_path.iterdir()) == []

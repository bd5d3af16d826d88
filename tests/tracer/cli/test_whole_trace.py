"""The command line on a real trace."""

import csv
import json

import numpy as np
import onnx
import pytest

import tracer
from tracer.cli import main

# The square of 300 passes fp16's largest value, 65504.
MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
model (float[N, M] x) => (float[N, M] y) {
    [square] squared = Mul(x, x)
    [root] y = Sqrt(squared)
}
"""


@pytest.fixture
def trace(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(MODEL), "float.onnx")

    def trace(options):
        with pytest.raises(SystemExit) as stop:
            main(["trace", "float.onnx", "--recipe", "fp16", *options.split()])
        return stop.value.code, *capsys.readouterr()

    return trace


def test_an_overflow_reaches_every_form(trace, tmp_path):
    np.savez("inputs.npz", x=np.linspace(1, 300, 64, dtype=np.float32).reshape(4, 16))
    status, out, _ = trace("--emulate --data inputs.npz --json r.json --html r.html --csv r.csv --netron copy.onnx")
    assert status == 0
    assert out.startswith("ACCURACY LOST IN EMULATION")
    finding = json.loads((tmp_path / "r.json").read_text("utf-8"))["findings"][0]
    assert (finding["cause"], finding["units"][0]) == ("overflow", "square")
    assert tracer.show("r.json").to_html() == (tmp_path / "r.html").read_text("utf-8")
    row = next(csv.DictReader((tmp_path / "r.csv").read_text("utf-8").splitlines()))
    assert "rel_l2_emu:not_finite" in row["missing"]
    assert "finding 1" in onnx.load("copy.onnx").graph.node[0].doc_string


def test_random_inputs_follow_the_shape_and_the_seed(trace):
    assert "--shape x=" in trace("--random")[2]
    first, again, other = (trace(f"--random --shape x=1x16 --samples 3 --seed {seed}")[1] for seed in (1, 1, 2))
    assert "over 3 samples" in first
    assert "random" in first
    assert first == again
    assert first.partition("Model ")[0] != other.partition("Model ")[0]

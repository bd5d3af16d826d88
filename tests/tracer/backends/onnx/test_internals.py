"""A release of ONNX Runtime that lacks a private part gives a clear error."""

import re
import sys

import onnxruntime as ort
import pytest
from onnxruntime.quantization import onnx_model, onnx_quantizer, quant_utils

import tracer
from tests.support.onnx_models import mlp
from tracer.backends.onnx.internals import NEWEST_TESTED, OLDEST_SUPPORTED


def assert_refused(recipe, part):
    words = f"onnxruntime {ort.__version__} lacks {part}, .* {OLDEST_SUPPORTED} to {re.escape(NEWEST_TESTED)}"
    with pytest.raises(tracer.InputError, match=words):
        tracer.trace(*mlp(), recipe=recipe)


@pytest.mark.parametrize(
    ("recipe", "owner", "part"),
    [
        ("int8", quant_utils, "add_infer_metadata"),
        ("int8", onnx_model.ONNXModel, "replace_input_of_all_nodes"),
        ("int8-dynamic", onnx_quantizer, "ONNXQuantizer"),
    ],
)
def test_a_quantizer_without_a_part(monkeypatch, recipe, owner, part):
    monkeypatch.delattr(owner, part)
    assert_refused(recipe, part)


def test_a_module_that_has_moved(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime.quantization.onnx_quantizer", None)
    assert_refused("int8-dynamic", "quantization.onnx_quantizer")


def test_a_session_that_keeps_its_bytes_under_another_name(monkeypatch):
    class Session(ort.InferenceSession):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            del self._model_bytes

    monkeypatch.setattr(ort, "InferenceSession", Session)
    assert_refused("bf16", "_model_bytes")

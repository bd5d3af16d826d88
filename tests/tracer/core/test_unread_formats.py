import pytest

import tracer
from tests.support.onnx_models import mlp
from tracer.core.errors import InputError


@pytest.mark.parametrize(
    ("name", "words"),
    [("a.xml", "OpenVINO IR"), ("a.mlpackage/", "Core ML"), ("a.pte", "ExecuTorch"), ("a.ENGINE", "TensorRT")],
)
def test_a_format_that_is_not_read_is_named_with_the_way_in(name, words, tmp_path):
    model, data = mlp()
    path = f"{tmp_path}/{name}"
    (tmp_path / name).mkdir() if name.endswith("/") else (tmp_path / name).write_text("anything")
    with pytest.raises(InputError, match=f"{words}.*a callback or a dump"):
        tracer.trace(model, data, target=path)
    with pytest.raises(InputError, match=f"{words}.*that it was made from"):
        tracer.sweep(path, data)

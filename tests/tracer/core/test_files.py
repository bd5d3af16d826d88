import os
import sys

import pytest

from tracer.core.errors import InputError
from tracer.core.files import is_function_reference, load_function, require_file


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.mkdir(), "is a folder"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.symlink_to("gone"), "links to gone"),
        (os.mkfifo, "is a pipe"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"), "git lfs pull"),
    ],
)
def test_an_unusable_file_is_refused_with_its_cause(tmp_path, make, cause):
    make(tmp_path / "model.onnx")
    with pytest.raises(InputError, match=cause):
        require_file(tmp_path / "model.onnx", "model")


def test_function_references_are_told_from_paths():
    assert all(map(is_function_reference, ["m.py:f", r"C:\models\m.py:f"]))
    assert not any(map(is_function_reference, ["m.py", "a:b.onnx", "m.py:old/x.onnx", None]))


def test_a_loaded_file_imports_its_neighbours_once_and_hides_no_module(tmp_path):
    (tmp_path / "neighbour_of_json.py").write_text("ANSWER = 42")
    (tmp_path / "json.py").write_text("from neighbour_of_json import ANSWER\ndef answer(): return ANSWER")
    function = load_function(f"{tmp_path}/json.py:answer")
    assert function() == 42
    assert load_function(f"{tmp_path}/json.py:answer") is function
    assert hasattr(sys.modules["json"], "dumps")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def other(): ...", "no function 'make'. It defines: other"),
        ("make = 3", "not a function"),
        ("def make(:", "SyntaxError"),
        ("\nimport no_such_package", "ModuleNotFoundError at line 2"),
        ("raise SystemExit(0)", "SystemExit"),
    ],
)
def test_a_broken_function_file_gives_one_error(tmp_path, source, cause):
    (tmp_path / "model.py").write_text(source)
    with pytest.raises(InputError, match=cause):
        load_function(f"{tmp_path}/model.py:make")

import errno
import os
import sys

import pytest

from tracer.core.errors import InputError
from tracer.core.files import atomic_output, check_output, is_function_reference, load_function, require_file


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


def test_an_output_appears_only_when_it_is_whole_and_keeps_its_mode(tmp_path):
    output = tmp_path / "report.json"
    output.write_text("old")
    output.chmod(0o640)
    with atomic_output(output) as temporary:
        temporary.write_text("new")
        assert output.read_text() == "old"
    assert (output.read_text(), output.stat().st_mode & 0o777) == ("new", 0o640)
    assert list(tmp_path.iterdir()) == [output]


@pytest.mark.parametrize(
    ("fault", "raised", "message"),
    [(KeyboardInterrupt(), KeyboardInterrupt, None), (OSError(errno.ENOSPC, "No space"), InputError, "disk is full")],
)
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, fault, raised, message):
    output = tmp_path / "report.json"
    output.write_text("old")
    with pytest.raises(raised, match=message), atomic_output(output) as temporary:
        temporary.write_text("half")
        raise fault
    assert output.read_text() == "old"
    assert list(tmp_path.iterdir()) == [output]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("model.onnx", "would overwrite"),
        ("feeds/../model.onnx", "would overwrite"),
        ("soft.onnx", "would overwrite"),
        ("hard.onnx", "would overwrite"),
        ("feeds/out.json", "lies in the input folder"),
        ("missing/out.json", "does not exist"),
        (".", "is a folder"),
    ],
)
def test_an_output_that_would_harm_an_input_or_fail_is_refused(tmp_path, name, cause):
    model, feeds = tmp_path / "model.onnx", tmp_path / "feeds"
    model.write_text("weights")
    feeds.mkdir()
    (tmp_path / "soft.onnx").symlink_to(model)
    (tmp_path / "hard.onnx").hardlink_to(model)
    with pytest.raises(InputError, match=cause):
        check_output(tmp_path / name, [model, feeds])
    assert check_output(tmp_path / "feeds.json", [model, feeds]) == tmp_path / "feeds.json"


def test_the_file_of_a_function_is_an_input_too(tmp_path):
    (tmp_path / "model.py").write_text("def make(): ...")
    with pytest.raises(InputError, match="would overwrite"):
        check_output(tmp_path / "model.py", [f"{tmp_path}/model.py:make"])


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


@pytest.mark.parametrize(("code", "is_full"), [(errno.ENOSPC, True), (errno.EACCES, False)])
def test_making_room_is_advised_only_for_a_full_disk(tmp_path, code, is_full):
    with pytest.raises(InputError) as raised, atomic_output(tmp_path / "report.json"):
        raise OSError(code, os.strerror(code))
    assert ("Make room" in str(raised.value)) == is_full

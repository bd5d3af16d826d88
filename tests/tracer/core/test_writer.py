import errno
import os
from pathlib import Path

import pytest

from tracer.core.errors import InputError
from tracer.core.writer import Writer


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def write_model(folder, version, name="m.onnx"):
    """A model whose weights lie in a side file."""
    (drafts := folder.parent / "drafts").mkdir(exist_ok=True)
    (weights := drafts / "m.data").write_bytes(b"weights " + version)
    writer = Writer()
    writer.write(writer.reserve(folder / name, "--output", [folder / weights.name]), b"graph " + version, [weights])


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def test_an_output_keeps_its_mode_and_leaves_nothing_else(out):
    (output := out / "report.json").write_text("old")
    output.chmod(0o640)
    Writer().write(output, b"new")
    assert (output.read_text(), output.stat().st_mode & 0o777, list(out.iterdir())) == ("new", 0o640, [output])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("model.onnx", "would overwrite"),
        ("feeds/../model.onnx", "would overwrite"),
        ("soft.onnx", "would overwrite"),
        ("hard.onnx", "would overwrite"),
        ("weights", "would overwrite"),
        ("feeds/out.json", "lies in the input folder"),
        ("missing/out.json", "does not exist"),
        (".", "is a folder"),
    ],
)
def test_an_output_that_would_harm_an_input_or_fail_is_refused(tmp_path, name, cause):
    model, feeds = tmp_path / "model.onnx", tmp_path / "feeds"
    for file in (model, tmp_path / "weights"):
        file.write_text("weights")
    feeds.mkdir()
    (tmp_path / "soft.onnx").symlink_to(model)
    (tmp_path / "hard.onnx").hardlink_to(model)
    writer = Writer([model, feeds], lambda: [tmp_path / "weights"])
    with pytest.raises(InputError, match=cause):
        writer.reserve(tmp_path / name, "--json")
    assert writer.reserve(tmp_path / "feeds.json", "--json") == tmp_path / "feeds.json"


def test_a_report_cannot_take_the_place_of_a_side_file(out):
    writer = Writer()
    writer.reserve(out / "m.data", "--json")
    with pytest.raises(InputError, match="--json and --output both write"):
        writer.reserve(out / "m.onnx", "--output", [out / "m.data"])


def test_a_side_file_is_replaced_only_if_it_is_our_own_for_the_same_output(out):
    write_model(out, b"1")
    write_model(out, b"2")
    assert contents(out) == {"m.onnx": b"graph 2", "m.data": b"weights 2"}
    with pytest.raises(InputError, match="not an earlier output of ours"):
        write_model(out, b"3", "other.onnx")
    (out / "m.data").write_bytes(b"weights 9")
    with pytest.raises(InputError, match="not an earlier output of ours"):
        write_model(out, b"3")
    assert contents(out) == {"m.onnx": b"graph 2", "m.data": b"weights 9"}


def test_a_link_into_another_folder_cannot_part_a_model_from_its_weights(out):
    (out / "m.onnx").symlink_to(out.parent / "elsewhere.onnx")
    with pytest.raises(InputError, match="Give the real path"):
        write_model(out, b"1")


@pytest.mark.parametrize("is_after", [False, True])
@pytest.mark.parametrize("step", range(4))
@pytest.mark.parametrize("was_there", [False, True])
def test_an_interrupt_at_any_rename_leaves_the_old_model_or_the_new(out, monkeypatch, was_there, step, is_after):
    if was_there:
        write_model(out, b"1")
    before, calls, replace = contents(out), iter(range(99)), Path.replace

    def interrupted(source, destination):
        is_due = next(calls) == step % (4 if was_there else 2)
        if is_after or not is_due:
            replace(source, destination)
        if is_due:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_model(out, b"2")
    is_done = is_after and step % (4 if was_there else 2) == (3 if was_there else 1)
    assert contents(out) == ({"m.onnx": b"graph 2", "m.data": b"weights 2"} if is_done else before)


@pytest.mark.parametrize(("code", "is_full"), [(errno.ENOSPC, True), (errno.EACCES, False)])
def test_a_failed_write_leaves_the_old_file_and_advises_room_only_for_a_full_disk(out, monkeypatch, code, is_full):
    def fail(_):
        raise OSError(code, os.strerror(code))

    write_model(out, b"1")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(InputError) as raised:
        write_model(out, b"2")
    assert ("Make room" in str(raised.value)) == is_full
    assert contents(out) == {"m.onnx": b"graph 1", "m.data": b"weights 1"}

"""What Windows does differently, played on any system."""

import pathlib
import sys

from tracer.commands.suggestions import shell_line
from tracer.core.writer import Writer


def test_a_suggested_command_has_the_quotes_of_cmd(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    words = ["tracer", r"C:\my models\a.onnx", r"data\x.npz", "--goal", "agreement>=0.97", "a&b\\"]
    assert shell_line(words) == r'tracer "C:\my models\a.onnx" data\x.npz --goal "agreement>=0.97" "a&b\\"'


def test_a_folder_takes_the_place_of_an_empty_one(tmp_path, monkeypatch):
    def refusing(source, destination):
        if destination.exists():
            raise PermissionError(13, "Access is denied")
        return source.rename(destination)

    monkeypatch.setattr(pathlib.Path, "replace", refusing)
    (tmp_path / "taps").mkdir()
    with Writer().folder(tmp_path / "taps") as folder:
        (folder / "one").write_text("1")
    assert (tmp_path / "taps/one").read_text() == "1"

import io
import re
import time
from concurrent.futures import ThreadPoolExecutor

from tracer.cli import streams


class Screen(io.StringIO):
    def isatty(self):
        return True


def test_a_log_gets_a_plain_line_only_when_a_stage_is_long(capsys, monkeypatch):
    with streams.progress_bar() as progress:
        progress("impact", 1, 4)
        assert capsys.readouterr().err == ""
        monkeypatch.setattr(streams, "_LOG_SECONDS", 0)
        progress("impact", 2, 4)
    assert re.fullmatch(r"\[\d+ s\] impact, 2 of 4\n", capsys.readouterr().err)


def test_a_terminal_gets_a_bar_from_any_thread(monkeypatch):
    screen = Screen()
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr("os.environ", {"TERM": "xterm"})
    monkeypatch.setattr(streams, "_QUIET_SECONDS", 0)
    with streams.progress_bar() as progress, ThreadPoolExecutor() as pool:
        pool.submit(progress, "[/bold]impact", 1, 4).result()
        deadline = time.monotonic() + 30
        while "25%" not in screen.getvalue() and time.monotonic() < deadline:
            time.sleep(0.02)
    assert "[/bold]impact" in screen.getvalue()
    assert "25%" in screen.getvalue()


def test_quick_work_gets_no_bar(monkeypatch):
    screen = Screen()
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(streams, "_QUIET_SECONDS", 600)
    with streams.progress_bar() as progress:
        progress("impact", 0, 0)
    assert screen.getvalue() == ""

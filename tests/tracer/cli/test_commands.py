import importlib
import json
import os
import subprocess
import sys
from dataclasses import replace
from unittest.mock import MagicMock

import pytest

import tracer
from tests.support import records
from tests.support.commands import tracer_command
from tracer.cli import build_app, main

REPORT = records.transformer(2)
TRACE = ("trace", "float.onnx", "--target", "int8.onnx", "--data", "inputs.npz")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "report.json").write_text(REPORT.to_json(), "utf-8")
    (tmp_path / "float.onnx").write_bytes(b"model")
    (tmp_path / "int8.onnx").write_bytes(b"target")
    return tmp_path


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def traces(monkeypatch):
    """The requests that get as far as the work, which answers each with REPORT."""
    calls, module = [], importlib.import_module("tracer.commands.trace")

    def work(cases, how, workers):
        calls.append((judge.call_args.args[0], how))
        return [REPORT]

    monkeypatch.setattr(module, "Judge", judge := MagicMock())
    monkeypatch.setattr(module, "run_traces", work)
    monkeypatch.setattr(module, "announce", lambda forecast, count: None)
    monkeypatch.setattr(module, "as_served", lambda judge, candidate, report, spell: report)
    monkeypatch.setattr(module, "require_generating", lambda judge, candidate: None)
    monkeypatch.setattr(module, "with_commands", lambda judge, report, *rest: report)
    return calls


def test_trace_passes_its_options_on_and_saves_each_form(run, traces, folder):
    options = "--samples 8 --batch-size 2 --exact --block a* --block b --tolerance 0.01"
    status, out, err = run(*TRACE, *f"{options} --json r.json --html r.html --markdown r.md --csv r.csv".split())
    assert (status, err) == (0, "")
    assert out.startswith("ACCURACY LOST")
    ((request, how),) = traces
    assert (request.model.value, request.target.value, request.data) == ("float.onnx", "int8.onnx", "inputs.npz")
    assert request.settings == {"samples": 8, "batch_size": 2, "tolerance": 0.01}
    assert (how.exact, list(how.blocks)) == (True, ["a*", "b"])
    assert tracer.show("r.json") == REPORT
    saved = [(folder / name).read_text("utf-8") for name in ("r.html", "r.md", "r.csv")]
    assert saved == [REPORT.to_html(), REPORT.to_markdown(), REPORT.to_csv()]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--json float.onnx", "would overwrite the input"),
        ("--netron ./int8.onnx", "would overwrite the input"),
        ("--html nowhere/r.html", "does not exist"),
        ("--json r.out --csv ./r.out", "--json and --csv both write"),
        ("--json -", "Give it a file name"),
        ("--random", "takes the place of --data"),
        ("--seed 1", "apply to --random only"),
        ("--top 0", "1 or more"),
        ("--top 3 --all", "contradict"),
    ],
)
def test_a_bad_option_is_refused_before_the_work(run, traces, options, message):
    status, out, err = run(*TRACE, *options.split())
    assert (status, out, traces) == (2, "", [])
    assert message in err
    assert err.count("\n") == 1


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        (KeyboardInterrupt(), (130, "", "Interrupted. No file is left half-written.\n")),
        (tracer.InputError("bad\x1b[2J name"), (2, "", "Error: bad\\x1b[2J name\n")),
    ],
)
def test_an_interrupt_or_bad_input_leaves_no_traceback_and_no_file(run, monkeypatch, folder, problem, expected):
    def fail(*inputs, **options):
        raise problem

    monkeypatch.setitem(vars(tracer), "trace", fail)
    assert run(*TRACE, "--json", "r.json") == expected
    assert not (folder / "r.json").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("show gone.json", "does not exist"),
        ("show float.onnx", "not a JSON report"),
        ("show report.json --unit lin2", "fits 2 units"),
        ("show report.json --html report.json", "would overwrite the input"),
        ("show report.json --html float.onnx", "would overwrite the input"),
        ("show report.json --netron copy.onnx --model moved.onnx", "--model"),
        ("diff report.json report.json --threshold -1", "threshold"),
        ("trace float.onnx", "--target"),
    ],
)
def test_bad_input_gets_one_message(run, arguments, message):
    status, out, err = run(*arguments.split())
    assert (status, out) == (2, "")
    assert message in err


def test_show_prints_what_trace_printed(run, traces):
    assert run("show", "report.json", "--all", "--order", "EXECUTION") == run(*TRACE, "--all", "--order", "execution")


def test_diff_fails_on_a_regression_only(run, folder):
    (folder / "worse.json").write_text(replace(REPORT, outputs=(records.output(0.9),)).to_json(), "utf-8")
    status, out, _ = run("diff", "report.json", "worse.json", "--json", "diff.json")
    assert (status, out.split()[0]) == (1, "WORSE")
    assert json.loads((folder / "diff.json").read_text("utf-8"))["kind"] == "diff"
    assert run("show", "diff.json")[1] == out
    assert run("diff", "report.json", "worse.json", "--threshold", "0.5")[0] == 0
    assert run("diff", "worse.json", "report.json")[0] == 0
    assert "Only traces can be compared" in run("diff", "diff.json", "report.json")[2]
    assert run("show", "diff.json", "--html", "diff.html")[0] == 0
    assert "<title>Worse" in (folder / "diff.html").read_text("utf-8")


def test_the_functions_take_records_and_raise_input_errors():
    assert tracer.diff(REPORT, "report.json").regressions == ()
    with pytest.raises(tracer.InputError, match="not a JSON report"):
        tracer.show("float.onnx")
    with pytest.raises(tracer.InputError, match="dict is not a report"):
        tracer.show({})


@pytest.mark.parametrize("name", [command.callback.__name__ for command in build_app().registered_commands])
def test_each_help_has_an_example(run, name):
    status, out, _ = run(name, "--help")
    assert status == 0
    assert f"  tracer {name}" in out.partition("Example")[2]


@pytest.mark.parametrize("name", ["trace", "plan", "sweep", "check"])
def test_help_starts_with_the_common_options(run, name):
    common, _, rest = run(name, "--help")[1].partition("Common options:")[2].partition("\n\n")
    assert all(f"  {flag} " in common for flag in ("--target", "--data", "--json"))
    assert "--session-option" in rest and "--session-option" not in common


def test_the_version(run):
    assert run("--version")[1].startswith("precision-tracer 0.")


def test_the_shell_completes_options(run, monkeypatch):
    for name, value in {
        "_TRACER_COMPLETE": "complete_bash",
        "COMP_WORDS": "tracer show --un",
        "COMP_CWORD": "2",
    }.items():
        monkeypatch.setenv(name, value)
    assert run()[1].split() == ["--unit"]


def test_help_loads_no_runtime():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tracer", "--help"], capture_output=True, text=True
    )
    loaded = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0
    assert "typer" in loaded
    assert not loaded & {"numpy", "onnx", "onnxruntime", "torch"}


def test_a_closed_pipe_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    process = subprocess.run(
        [sys.executable, "-m", "tracer", "show", "report.json"], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (process.returncode, process.stderr) == (0, b"")


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [(("trace", "float.onnx"), "Put --target or --data before it"), (("show", "report.json"), "Leave it out")],
)
def test_an_argument_too_many_is_refused_with_its_fix(arguments, fix):
    outcome = tracer_command(*arguments, "int8.onnx")
    assert outcome.status == 2 and not outcome.out
    assert f"'int8.onnx' is one argument too many. {fix}" in outcome.words

"""Real processes that are interrupted, killed or out of disk in the middle of their work."""

import os
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest

import tracer
from tests.support import onnx_models as models
from tracer.core.writer import Writer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs signals, limits and unnamed files")

# Runs a command. At the `count`th call of a function it sends itself a signal, or finds every file limited in size.
_CHILD = """
import os, pkgutil, resource, sys
from tracer.cli import main
place, count, fault, *arguments = sys.argv[1:]
owner, _, name = place.rpartition(".")
owner, left = pkgutil.resolve_name(owner), int(count)
real = getattr(owner, name)
def faulty(*args, **kwargs):
    global left
    left -= 1
    if left == 0 and fault.startswith("disk"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(fault[4:]),) * 2)
    elif left == 0:
        os.kill(os.getpid(), int(fault))
    return real(*args, **kwargs)
setattr(owner, name, faulty)
main(arguments)
"""
GIVEN = "float.onnx --data inputs.npz --json out/report.json"
PLAN = f"plan {GIVEN} --target int4.onnx --goal rel_l2<=0.1 --output out/int8.onnx"
SWEEP = f"sweep {GIVEN} --recipe int8 --no-latency --keep out"
CHECK = f"check {GIVEN} --recipe int8 --junit out/junit.xml"
SCORING, SYNCING = "tracer.metrics.outputs:GoldenOutputs.judge", "os.fsync"
EARLIER = {"int8.onnx": b"an earlier model", "int8.onnx.data": b"its weights", "report.json": b"an earlier report"}


def heed_signals():
    """A background job ignores these, and so would its children."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


@pytest.fixture
def run_with(tmp_path):
    model, data = models.mlp(width=64)
    np.savez(tmp_path / "inputs.npz", **data)
    for name, proto in (("int4.onnx", models.four_bit(model)), ("float.onnx", model)):
        onnx.save(proto, tmp_path / name, save_as_external_data=True, location=f"{name}.bin")
    for name in ("out", "temporary"):
        (tmp_path / name).mkdir()
    (tmp_path / "out/report.json").write_bytes(EARLIER["report.json"])
    (weights := tmp_path / "int8.onnx.data").write_bytes(EARLIER[weights.name])
    writer = Writer()
    writer.write(writer.reserve(tmp_path / "out/int8.onnx", "--keep", is_kept=True), EARLIER["int8.onnx"], [weights])
    inputs = contents(tmp_path)

    def run(command, place, count, fault):
        done = subprocess.run(
            [sys.executable, "-c", _CHILD, place, str(count), str(fault), *command.split()],
            cwd=tmp_path,
            env=os.environ | {"TMPDIR": str(tmp_path / "temporary")},
            preexec_fn=heed_signals,
            capture_output=True,
            text=True,
        )
        assert contents(tmp_path) == inputs
        assert fault == signal.SIGKILL or not any((tmp_path / "temporary").iterdir())
        return done, contents(tmp_path / "out")

    return run


@pytest.mark.parametrize(
    ("command", "place", "stop", "word"),
    [
        (PLAN, "tracer.planning.proof.part_result", signal.SIGINT, "Interrupted"),
        (PLAN, "tracer.planning.evidence:RoundingSensitivity.measure", signal.SIGTERM, "Terminated"),
        (CHECK, SCORING, signal.SIGHUP, "Hung up"),
        (PLAN, "pathlib:Path.replace", signal.SIGTERM, "Terminated"),
        (SWEEP, SYNCING, signal.SIGINT, "Interrupted"),
        (CHECK, SCORING, signal.SIGINT, "Interrupted"),
    ],
)
def test_an_interrupt_is_one_line_and_leaves_what_was_there(run_with, command, place, stop, word):
    done, out = run_with(command, place, 1, stop)
    assert (done.returncode, done.stderr, out) == (128 + stop, f"{word}. No file is left half-written.\n", EARLIER)


def test_ctrl_c_in_a_plans_search_still_gives_a_model(run_with, tmp_path):
    done, out = run_with(PLAN, "tracer.planning.repair:Repair._try_out", 2, signal.SIGINT)
    assert (done.returncode in (0, 1), done.stderr, out.keys()) == (True, "", EARLIER.keys())
    assert tracer.show(tmp_path / "out/report.json").stopped == "interrupted"
    onnx.checker.check_model(tmp_path / "out/int8.onnx")


@pytest.mark.parametrize(("command", "count"), [(PLAN, 2), (SWEEP, 1), (CHECK, 1)])
def test_a_kill_while_writing_leaves_no_part_of_a_file(run_with, tmp_path, command, count):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_RDWR))
    except OSError:
        pytest.skip("this file system has no unnamed files")
    done, out = run_with(command, SYNCING, count, signal.SIGKILL)
    assert (done.returncode, out) == (-signal.SIGKILL, EARLIER)


def test_a_kill_between_a_models_two_files_leaves_no_model_with_the_wrong_weights(run_with):
    _, out = run_with(PLAN, "pathlib:Path.replace", 4, signal.SIGKILL)
    assert out["int8.onnx.data"] != EARLIER["int8.onnx.data"] and "int8.onnx" not in out
    assert set(EARLIER.values()) <= set(out.values())  # the old files lie aside


@pytest.mark.parametrize(
    ("command", "place", "limit"),
    [
        (PLAN, "tracer.core.files.scratch_folder", 300),
        (PLAN, "tracer.planning.evidence:RoundingSensitivity.measure", 300),
        (PLAN, "tracer.planning.proof.hidden_channels", 5000),  # room for the model, and not for its weights
        (SWEEP, "tracer.core.files.scratch_folder", 0),
        (CHECK, "tracer.core.files.scratch_folder", 300),
        (CHECK, SCORING, 300),
    ],
)
def test_a_full_disk_is_one_error_and_no_verdict_on_the_model(run_with, command, place, limit):
    done, out = run_with(command, place, 1, f"disk{limit}")
    assert (done.returncode, out) == (2, EARLIER)
    assert done.stderr.count("\n") == 1 and "Make room" in done.stderr

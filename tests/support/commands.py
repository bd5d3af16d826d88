"""Runs the command line in this process, and puts a model with its data on disk."""

import contextlib
import io
from dataclasses import dataclass

import numpy as np
import onnx
import pytest

from tracer.cli import main
from tracer.commands.resolving import resolve
from tracer.commands.trace import open_case


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str

    @property
    def words(self):
        """The output, free of where its lines wrap."""
        return " ".join((self.out + self.err).split())


def tracer_command(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return Outcome(stop.value.code, out.getvalue(), err.getvalue())


def save_pair(folder, model, data):
    onnx.save(model, folder / "float.onnx")
    np.savez(folder / "inputs.npz", **data)


def request_of(model, data, target=None, **options):
    return resolve("trace", dict(options, model=model, data=data, target=target))


def case_of(model, data, target=None, **options):
    return open_case(request_of(model, data, target, **options))

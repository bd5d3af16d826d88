"""Both kinds of x86 CPU on one machine: those whose uint8 by int8 kernels saturate, and those with VNNI."""

import sys

import onnxruntime as ort
import pytest

from tracer.backends.onnx.align.target import cpu_saturates

on_both_kinds_of_cpu = pytest.mark.parametrize("cpu", ["this one", "as with VNNI"])


def saturates(cpu, monkeypatch):
    """Whether the kernels saturate. As with VNNI, every session gets exact ones, and the probe says so."""
    if cpu == "this one":
        return cpu_saturates()
    start, probe = ort.InferenceSession.__init__, cpu_saturates

    def start_exact(session, model, sess_options=None, *arguments, **keywords):
        options = sess_options or ort.SessionOptions()
        options.add_session_config_entry("session.x64quantprecision", "1")
        start(session, model, options, *arguments, **keywords)

    monkeypatch.setattr(ort.InferenceSession, "__init__", start_exact)
    # The modules that ask the probe are imported late, and must not keep the stand-in.
    import tracer.backends.onnx.edit.plan_backend  # noqa: F401

    for name, module in list(sys.modules.items()):
        if name.startswith("tracer.") and vars(module).get("cpu_saturates") is probe:
            monkeypatch.setattr(module, "cpu_saturates", lambda: False)
    return False

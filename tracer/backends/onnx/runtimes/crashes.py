"""Tries a model in another process first, where loading it is known to be able to take the process down.

On x86, ONNX Runtime's CPU provider can crash as it optimizes an fp16 Transpose in front of a MatMul.
"""

import json
import signal
import subprocess
import sys
from collections.abc import Container
from pathlib import Path

from tracer.backends.onnx.runtimes.protocols import Runtime
from tracer.backends.onnx.runtimes.sessions import CPU, OnnxRuntime
from tracer.core.errors import CannotRun
from tracer.core.files import scratch_folder

_LOAD = """
import json, sys, onnxruntime
options = onnxruntime.SessionOptions()
for entry in json.loads(sys.argv[1]).items():
    options.add_session_config_entry(*entry)
onnxruntime.InferenceSession(sys.argv[2] or sys.stdin.buffer.read(), options, ["CPUExecutionProvider"])
"""
_CRASHES = (-signal.SIGSEGV, 0xC0000005)  # the second is Windows's


def refuse_fp16_crash(model: Path | bytes, ops: Container[str], runtime: Runtime, folder: Path | None = None) -> None:
    """Raises CannotRun. `ops` are the model's, and `folder` holds the external weights of one in memory."""
    if not isinstance(runtime, OnnxRuntime) or runtime.provider != CPU or "Transpose" not in ops or "MatMul" not in ops:
        return
    config, path, content = dict(runtime.config), "", b""
    if isinstance(model, Path):
        path = str(model.absolute())
    else:
        content = model
        config |= {"session.model_external_initializers_file_folder_path": str(folder)} if folder else {}
    with scratch_folder() as scratch:  # for a core dump
        command = [sys.executable, "-c", _LOAD, json.dumps(config), path]
        status = subprocess.run(command, input=content, capture_output=True, cwd=scratch, check=False).returncode
    if status in _CRASHES:
        raise CannotRun(
            "ONNX Runtime crashes as it optimizes this fp16 graph for the CPU. "
            "The session option optimization.disable_specified_optimizers=NchwcTransformer goes round that"
        )

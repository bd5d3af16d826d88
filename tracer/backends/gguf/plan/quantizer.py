"""llama-quantize: the sizes of its presets, and the files that it writes."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from gguf import GGMLQuantizationType as Type

from tracer.backends.gguf.file import GgufFile, open_gguf
from tracer.backends.gguf.llama_cpp import QUANTIZER, last_words
from tracer.core.errors import BrokenModel, CannotRun, InputError
from tracer.execution.workers import cores

# Those that publishers offer. Of two with one size, the more accurate comes first, and Q4_0 never does.
PRESETS = (
    *("IQ2_XS", "IQ2_M", "Q2_K", "IQ3_XXS", "IQ3_M", "Q3_K_M", "Q3_K_L", "IQ4_XS", "IQ4_NL"),
    *("Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0"),
)
_SIZE = re.compile(r"quant size\s*=\s*[\d.]+ \w+ \(([\d.]+) BPW\)")
_TYPE_FILE = "tensor-types.txt"


def type_file(types: Mapping[str, Type]) -> str:
    """For --tensor-type-file, whose patterns are not anchored."""
    return "".join(f"^{re.escape(name)}$={kind.name.lower()}\n" for name, kind in types.items())


class LlamaQuantize:
    def __init__(self, model: GgufFile, folder: Path, imatrix: Path) -> None:
        """It runs in `folder`. The path of `imatrix` goes into each file's metadata, so it may be relative to that."""
        self._model, self._folder, self._imatrix = model, folder, imatrix
        self._program = os.path.abspath(shutil.which(QUANTIZER) or QUANTIZER)

    def _run(self, *arguments: str | Path) -> str:
        environment = {"GGML_NO_BACKTRACE": "1", **os.environ}
        command = [self._program, *arguments]
        done = subprocess.run(command, cwd=self._folder, env=environment, capture_output=True, stdin=subprocess.DEVNULL)
        log = (done.stdout + done.stderr).decode("utf-8", "replace")
        if done.returncode:
            raise CannotRun(f"{QUANTIZER} fails ({last_words(log) or f'exit status {done.returncode}'})")
        return log

    def nearest_preset(self, bits: float) -> str:
        """To so many bits for each weight. Where rows do not take its types, a preset is larger than its name says."""
        sizes = {}
        for preset in PRESETS:
            try:
                found = _SIZE.search(self._run("--dry-run", self._model.paths[0], preset))
            except CannotRun as error:
                raise InputError(
                    f"{self._model.label} cannot be quantized: {error}. Check that llama.cpp loads the file, and that "
                    f"{QUANTIZER} is new enough to have --dry-run."
                ) from None
            if found is None:
                raise InputError(f"{QUANTIZER} --dry-run tells no size. Install another build of llama.cpp.")
            sizes[preset] = float(found[1])
        return min(sizes, key=lambda preset: abs(sizes[preset] - bits))

    def write(self, name: str, preset: str, types: Mapping[str, Type]) -> GgufFile:
        """Raises CannotRun. A pattern that the quantizer ignores is no error to it, so the file is read back."""
        (self._folder / _TYPE_FILE).write_text(type_file(types), "utf-8")
        options = ["--tensor-type-file", _TYPE_FILE] if types else []
        self._run("--imatrix", self._imatrix, *options, self._model.paths[0], name, preset, str(cores()))
        try:
            file = open_gguf(self._folder / name, "quantized file")
        except BrokenModel as error:
            raise CannotRun(f"what {QUANTIZER} wrote is broken: {error}") from None
        for tensor, kind in types.items():
            if (written := file.tensors[tensor].type) != kind:
                raise CannotRun(f"{QUANTIZER} wrote {tensor} as {written.name}, and not as {kind.name}")
        return file

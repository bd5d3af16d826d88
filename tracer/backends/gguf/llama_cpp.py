"""llama.cpp, as it is found on the PATH. Its library runs in a process of its own, so a crash ends only one call."""

import contextlib
import functools
import math
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from gguf import GGMLQuantizationType as Type

from tracer.backends.gguf.file import GgufFile, GgufTensor
from tracer.core.errors import CannotRun
from tracer.execution.workers import cores

HOW_TO_GET = "Install it (conda install -c conda-forge llama.cpp, or brew install llama.cpp), and put it on the PATH."
QUANTIZER = "llama-quantize"
_LIBRARIES = ("libllama.so", "libllama.dylib", "llama.dll")
_SMALL_FILE = 16 * 2**20
_MOST_CRASHES = 2  # of one kind of call, which is then not tried again


def find_library() -> Path | None:
    """Beside llama.cpp's programs, or in the `lib` folder of their prefix."""
    for program in filter(None, map(shutil.which, (QUANTIZER, "llama-cli", "llama-server"))):
        folder = Path(program).resolve().parent
        for place in (folder, folder.parent / "lib", folder.parent / "lib64"):
            if found := [place / name for name in _LIBRARIES if (place / name).is_file()]:
                return found[0]
    return None


def why_missing() -> str:
    if shutil.which(QUANTIZER):
        return "llama.cpp is on the PATH without its shared library"
    return "llama.cpp is not on the PATH"


def last_words(log: str) -> str:
    """Of a log of llama.cpp's: its first line on a failure."""
    lines = (line.strip() for line in log.splitlines())
    return next(
        (
            line[-240:]
            for line in lines
            if any(w in line.lower() for w in ("error", "assert", "failed", "does not divide"))
        ),
        "",
    )


class LlamaCrash(CannotRun):
    """Its process ended in the middle of a call."""


class LlamaCpp:
    """Each method raises CannotRun. One process serves one model."""

    def __init__(self, library: Path, cache_types: Sequence[Type] = ()) -> None:
        """`cache_types` are those of the keys and the values, in place of llama.cpp's F16."""
        self._library, self.cache_types, self._lock = library, cache_types, threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._log: IO[bytes] | None = None
        self._crashes, self._reason = Counter[Hashable](), ""

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            with contextlib.suppress(OSError), process:
                pass
        if self._log is not None:
            self._log.close()

    def _start(self) -> subprocess.Popen[bytes]:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("worker.py")), str(self._library)]
        # Threads that spin would take the cores from PyTorch between calls. A backtrace would start a debugger.
        environment = {"OMP_WAIT_POLICY": "passive", "GGML_NO_BACKTRACE": "1", **os.environ}
        pipe = subprocess.PIPE
        command += [str(cores()), *(str(int(kind)) for kind in self.cache_types)]
        # ggml also loads backends from the working folder, which must not be one of the user's.
        return subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=self._log, env=environment, cwd=self._library.parent
        )

    def _ask(self, name: str, *arguments: Any, kind: Hashable = None) -> np.ndarray:
        with self._lock:
            if self._crashes[name, kind] >= _MOST_CRASHES:
                raise LlamaCrash(self._reason)
            process = self._process = self._process or self._start()
            assert process.stdin is not None and process.stdout is not None and self._log is not None
            logged = os.fstat(self._log.fileno()).st_size
            try:
                pickle.dump((name, arguments), process.stdin, pickle.HIGHEST_PROTOCOL)
                process.stdin.flush()
                if isinstance(answer := pickle.load(process.stdout), str):
                    raise CannotRun(f"llama.cpp fails: {answer}{self._said(logged)}")
                data = np.empty(answer, np.uint8)
                if process.stdout.readinto(data) < answer:  # type: ignore[attr-defined]
                    raise EOFError
                return data
            except (EOFError, OSError, pickle.UnpicklingError):
                status = process.wait()
                how = signal.Signals(-status).name if status < 0 else f"the exit status {status}"
                self._reason = f"llama.cpp crashed with {how}{self._said(logged)}"
                self._crashes[name, kind] += 1
                self.close()
                raise LlamaCrash(self._reason) from None

    def _said(self, start: int) -> str:
        assert self._log is not None
        self._log.seek(start)
        words = last_words(self._log.read().decode("utf-8", "replace"))
        return f" ({words})" if words else ""

    def load(self, file: GgufFile) -> None:
        self._ask("load", str(file.paths[0]))

    def tokenize(self, file: GgufFile, text: str, with_special: bool) -> list[int]:
        answer = self._ask("tokenize", str(file.paths[0]), text.encode("utf-8", "replace"), with_special)
        return answer.view(np.int32).tolist()

    def spell(self, file: GgufFile, ids: Sequence[int]) -> str:
        answer = self._ask("spell", str(file.paths[0]), np.array(ids, np.int32).tobytes())
        return answer.tobytes().decode("utf-8", "replace")

    def is_slow_for(self, file: GgufFile) -> bool:
        """Whether this build's kernels take minutes over so large a file."""
        return file.size_bytes > _SMALL_FILE and self._is_slow

    @functools.cached_property
    def _is_slow(self) -> bool:
        return bool(self._ask("is_slow")[0])

    def rotated_cache(self, file: GgufFile) -> tuple[bool, bool]:
        """Whether it rotates keys, and values, before it quantizes them. It confirms the cache's types too."""
        self._ask("start", str(file.paths[0]), 1)
        assert self._log is not None
        self._log.seek(0)
        log = self._log.read().decode("utf-8", "replace")
        for side, kind in zip("KV", self.cache_types, strict=False):
            if f"{side} ({kind.name.lower()})" not in log:
                raise CannotRun(f"llama.cpp does not say that it keeps {side} in {kind.name.lower()}")
        return bool(re.search(r"attn_rot_k\s*= 1", log)), bool(re.search(r"attn_rot_v\s*= 1", log))

    def stop_ids(self, file: GgufFile) -> frozenset[int]:
        return frozenset(self._ask("stop_ids", str(file.paths[0])).view(np.int32).tolist())

    def prefill(self, file: GgufFile, ids: np.ndarray, count: int = 0, with_logits: bool = True) -> np.ndarray:
        """The logits of one text: a row for each token, or for the last `count`."""
        answer = self._ask("prefill", str(file.paths[0]), _as_bytes(ids), count := count or len(ids), with_logits)
        return answer.view(np.float32).reshape(count, len(answer) // 4 // count)

    def prefill_in_parts(self, file: GgufFile, parts: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        """The logits of each part of one text."""
        self._ask("start", str(file.paths[0]), sum(map(len, parts)))
        for ids in parts:
            yield self._ask("go_on", str(file.paths[0]), _as_bytes(ids)).view(np.float32).reshape(len(ids), -1)

    def decode(self, file: GgufFile, ids: np.ndarray, count: int) -> np.ndarray:
        """The logits of the last `count` tokens, which run one by one."""
        return self._ask("decode", str(file.paths[0]), _as_bytes(ids), count).view(np.float32).reshape(count, -1)

    def generate(self, file: GgufFile, ids: np.ndarray, most: int) -> list[int]:
        return self._ask("generate", str(file.paths[0]), _as_bytes(ids), most).view(np.int32).tolist()

    def kernel(self, weight: GgufTensor) -> str:
        return f"{weight.type.name} {self._ask('kernel', *_place(weight), kind=weight.type).tobytes().decode()}"

    def multiply(self, x: np.ndarray, weight: GgufTensor) -> np.ndarray:
        answer = self._ask("multiply", x.astype(np.float32, copy=False).tobytes(), *_place(weight), kind=weight.type)
        return answer.view(np.float32).reshape(*x.shape[:-1], -1)

    def quantize(self, rows: np.ndarray, kind: Type, importance: np.ndarray | None) -> np.ndarray:
        """The bytes that llama-quantize would write."""
        weights = None if importance is None else importance.astype(np.float32).tobytes()
        answer = self._ask("quantize", rows.astype(np.float32).tobytes(), int(kind), rows.shape[1], weights, kind=kind)
        return answer.reshape(len(rows), -1)


def _as_bytes(ids: np.ndarray) -> bytes:
    return ids.astype(np.int32).tobytes()


def _place(weight: GgufTensor) -> tuple[Any, ...]:
    return str(weight.path), weight.offset, int(weight.type), math.prod(weight.shape[:-1]), weight.shape[-1]

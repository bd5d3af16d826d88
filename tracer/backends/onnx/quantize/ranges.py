"""Calibration: the ranges of a model's tensors, streamed through it a few nodes at a time.

Memory holds the live tensors of a few batches, however many samples and nodes there are.
"""

import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto
from onnx.external_data_helper import uses_external_data

from emulators.calibration import Calibrator, Method
from tracer.backends.onnx.graph.noise import pin_noise
from tracer.backends.onnx.quantize import protos, storing
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime, Session, make_model
from tracer.data import Dataset

_NODES_AT_ONCE = 12
_MOST_THREADS = 4


@dataclass(frozen=True)
class Wanted:
    """One tensor's range, by one method, for one kind of integer."""

    tensor: str
    method: Method
    percentile: float
    bits: int
    symmetric: bool


Range = tuple[float, float] | None  # None for a tensor that is not float32


def measure_ranges(
    model: ModelProto, wanted: list[Wanted], data: Dataset, batch_size: int, progress: Callable[[int, int], None]
) -> dict[Wanted, Range]:
    """`wanted` names each tensor once."""
    calibrators = {
        w.tensor: Calibrator(w.method, percentile=w.percentile, bits=w.bits, symmetric=w.symmetric) for w in wanted
    }
    locks = {name: threading.Lock() for name in calibrators}
    floats: set[str] = set()

    def see(values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if name in calibrators and isinstance(value, np.ndarray) and value.dtype == np.float32:
                with locks[name]:
                    floats.add(name)
                    calibrators[name].update(value)

    stages = _Stages(model, set(calibrators))
    groups = data.split(range(len(data)), batch_size)
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    try:
        for done, _ in enumerate(pool.map(lambda group: stages.run(data.load(group).feed, see), groups), 1):
            progress(done, len(groups))
    finally:
        pool.shutdown(cancel_futures=True)
    return {w: calibrators[w.tensor].range() if w.tensor in floats else None for w in wanted}


class _Stages:
    """The model as a row of small sessions, each made when the types and ranks of its inputs are first seen."""

    def __init__(self, model: ModelProto, watched: set[str]) -> None:
        skeleton = ModelProto(opset_import=model.opset_import, graph=onnx.GraphProto(node=model.graph.node))
        pin_noise(skeleton)  # so that building twice gives the same model
        nodes = list(skeleton.graph.node)
        self._stages = [nodes[start : start + _NODES_AT_ONCE] for start in range(0, len(nodes), _NODES_AT_ONCE)]
        self._reads = [dict.fromkeys(n for node in stage for n in protos.reads(node)) for stage in self._stages]
        self._last_read = {name: index for index, names in enumerate(self._reads) for name in names}
        self._weights = {t.name: t for t in model.graph.initializer if not uses_external_data(t)}
        # These are fed, or the sessions together would hold a copy of the whole model.
        self._external = {t.name: t for t in model.graph.initializer if uses_external_data(t)}
        self._opsets = {entry.domain: entry.version for entry in model.opset_import}
        self._watched = watched
        self._sessions: dict[tuple[int, ...], Session] = {}
        self._lock = threading.Lock()

    def run(self, feed: Mapping[str, Any], see: Callable[[Mapping[str, Any]], None]) -> None:
        live = dict(feed)
        see(live)
        for index, stage in enumerate(self._stages):
            inputs = {name: live[name] for name in self._reads[index] if name in live}
            written = (name for node in stage for name in node.output if name)
            outputs = [name for name in written if name in self._watched or self._last_read.get(name, -1) > index]
            if outputs:
                inputs |= {n: storing.values_of(self._external[n]) for n in self._reads[index] if n in self._external}
                results = self._session(index, stage, inputs, outputs).run(inputs)
                see(results)
                live |= results
            live = {name: value for name, value in live.items() if self._last_read.get(name, -1) > index}

    def _session(self, index: int, stage: list[NodeProto], inputs: Mapping[str, Any], outputs: list[str]) -> Session:
        key = index, *(np.ndim(value) for value in inputs.values() if isinstance(value, np.ndarray))
        with self._lock:
            if key not in self._sessions:
                part = make_model([], {}, inputs, outputs, self._opsets)
                part.graph.node.extend(stage)
                part.graph.initializer.extend(self._weights[n] for n in self._reads[index] if n in self._weights)
                self._sessions[key] = OnnxRuntime().load(part, optimize=False)
            return self._sessions[key]

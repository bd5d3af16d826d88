"""Calibration: the ranges of a model's tensors, streamed through it a few nodes at a time.

Memory holds the live tensors of a few batches, however many samples and nodes there are.
"""

import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from emulators.calibration import Calibrator, Method
from tracer.backends.onnx.graph.graph import Node, names_read
from tracer.backends.onnx.graph.noise import pin_noise
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime, Session, make_model
from tracer.core.errors import CannotRun
from tracer.core.progress import Progress
from tracer.data import Dataset

if TYPE_CHECKING:
    import onnx_ir as ir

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
See = Callable[[str, np.ndarray], None]


class Ranges:
    """Those of one model on its calibration data. None is measured twice."""

    def __init__(self, data: Dataset, batch_size: int, progress: Progress, feeds_weights: bool) -> None:
        """With `feeds_weights`, no session holds a large weight: together they would hold the whole model."""
        self._data, self._batch_size, self._progress, self._feeds_weights = data, batch_size, progress, feeds_weights
        self._known: dict[Wanted, Range] = {}
        self._peaks: dict[str, np.ndarray] = {}

    def of(self, model: "ir.Model", wanted: list[Wanted]) -> Mapping[Wanted, Range]:
        """`wanted` names each tensor once."""
        if missing := [one for one in wanted if one not in self._known]:
            self._known |= _measure(missing, partial(self.stream, model))
        return self._known

    def channel_peaks(self, model: "ir.Model", tensors: set[str]) -> Mapping[str, np.ndarray]:
        """The largest size in each channel of the last axis."""

        def see(name: str, value: np.ndarray) -> None:
            peaks = np.abs(value).max(tuple(range(value.ndim - 1)), initial=0)
            self._peaks[name] = np.maximum(peaks, self._peaks.get(name, 0))

        if missing := tensors - self._peaks.keys():
            self.stream(model, missing, see)
        return self._peaks

    def stream(self, model: "ir.Model", tensors: set[str], see: See) -> None:
        """Shows each float32 value of these tensors, one value of a tensor at a time."""
        stages, data = _Stages(model, tensors, self._feeds_weights), self._data
        locks = {name: threading.Lock() for name in tensors}

        def see_all(values: Mapping[str, Any]) -> None:
            for name, value in values.items():
                if name in locks and isinstance(value, np.ndarray) and value.dtype == np.float32:
                    with locks[name]:
                        see(name, value)

        groups = data.split(range(len(data)), self._batch_size)
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
        try:
            for done, _ in enumerate(pool.map(lambda group: stages.run(data.load(group).feed, see_all), groups), 1):
                self._progress("calibrating", done, len(groups))
        except CannotRun as error:
            raise CannotRun(f"the model does not run on {data.label}: {error}") from None
        finally:
            pool.shutdown(cancel_futures=True)


def _measure(wanted: list[Wanted], stream: Callable[[set[str], See], None]) -> dict[Wanted, Range]:
    calibrators = {
        w.tensor: Calibrator(w.method, percentile=w.percentile, bits=w.bits, symmetric=w.symmetric) for w in wanted
    }
    floats: set[str] = set()

    def see(name: str, value: np.ndarray) -> None:
        floats.add(name)
        calibrators[name].update(value)

    stream(set(calibrators), see)
    return {w: calibrators[w.tensor].range() if w.tensor in floats else None for w in wanted}


class _Stages:
    """The model as a row of small sessions, each made when the types and ranks of its inputs are first seen."""

    def __init__(self, model: "ir.Model", watched: set[str], feeds_weights: bool) -> None:
        import onnx_ir as ir  # slow to import

        self._opsets = dict(model.opset_imports)
        skeleton = make_model([], {}, {}, [], self._opsets)
        skeleton.graph.node.extend(ir.to_proto(node) for node in model.graph)
        pin_noise(skeleton)  # so that building twice gives the same model
        nodes = list(skeleton.graph.node)
        self._stages = [nodes[start : start + _NODES_AT_ONCE] for start in range(0, len(nodes), _NODES_AT_ONCE)]
        self._reads = [dict.fromkeys(n for node in stage for n in names_read(node)) for stage in self._stages]
        self._last_read = {name: index for index, names in enumerate(self._reads) for name in names}
        self._weights = {name: v.const_value for name, v in model.graph.initializers.items() if v.const_value}
        self._fed = {name for name, t in self._weights.items() if feeds_weights and isinstance(t, ir.LazyTensor)}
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
                inputs |= {name: self._weights[name].numpy() for name in self._reads[index] if name in self._fed}
                results = self._session(index, stage, inputs, outputs).run(inputs)
                see(results)
                live |= results
            live = {name: value for name, value in live.items() if self._last_read.get(name, -1) > index}

    def _session(
        self, index: int, stage: list[onnx.NodeProto], inputs: Mapping[str, Any], outputs: list[str]
    ) -> Session:
        key = index, *(np.ndim(value) for value in inputs.values() if isinstance(value, np.ndarray))
        with self._lock:
            if key not in self._sessions:
                nodes = [Node(n.name, n.op_type, (*n.input,), (*n.output,), (*n.attribute,), n.domain) for n in stage]
                part = make_model(nodes, {}, inputs, outputs, self._opsets)
                for name in self._reads[index]:
                    if name in self._weights and name not in self._fed:
                        part.graph.initializer.append(onnx.numpy_helper.from_array(self._weights[name].numpy(), name))
                self._sessions[key] = OnnxRuntime().load(part, optimize=False)
            return self._sessions[key]

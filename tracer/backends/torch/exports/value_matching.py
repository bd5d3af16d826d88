"""Pairs the tensors of an export with the module's taps, by their values on one batch.

Each tap is looked for among what the export computes from the taps that are paired already. Where the export is
wrong no value fits, so the tensor is found from behind: given the tap's values, it makes the next unit fit.
Names only suggest where to try.

`onnx/align/matching.py` does this job for two ONNX graphs. It walks the target's nodes and leans on names, on twin
operators and on the FP32 graph's constants. A module has no graph and shares none of those with its export, so this
search starts from the taps instead. The two share `distance`, the lifted graph, and the `Placer` that takes the pairs.
"""

import math
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from emulators.matching import op_family
from tracer.backends.onnx.align.differences import distance
from tracer.backends.onnx.align.lifted_runner import LiftedRunner
from tracer.backends.onnx.graph import ops
from tracer.backends.onnx.graph.graph import Node, guard_holds
from tracer.core.errors import CannotRun
from tracer.core.protocols import Unit

_SAME_FLOAT, _SAME_QUANTIZED = 1e-3, 0.25  # rel-L2; the second where weights were rounded
_SEARCHED_NODES = 200
_MOST_UNPAIRED = 16  # units before a tap; past that, the graphs have parted for good
_FOLDED_UNITS = 3
_TRIED_TENSORS = 24
_VIEWS = frozenset({"Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze"})


def clamped(values: np.ndarray, golden: np.ndarray, op: str) -> np.ndarray:
    """A quantizer deletes a Relu or Clip, and lets the range do its work. Golden shows the bounds."""
    if values.shape != golden.shape or not golden.size:
        return values
    return np.maximum(values, 0) if op_family(op) == "relu" else np.clip(values, golden.min(), golden.max())


@dataclass(frozen=True)
class _Reach:
    """What an unpaired tensor is computed from."""

    taps: frozenset[str] = frozenset()
    weighted: frozenset[Node] = frozenset()  # MatMuls and Convs with a weight
    is_lossy: bool = False


class ValueMatcher:
    def __init__(
        self,
        units: Sequence[Unit],
        weights: Mapping[str, int],
        taps: Mapping[str, Any],
        runner: LiftedRunner,
        inputs: Mapping[str, str],
        outputs: Mapping[str, str],
    ) -> None:
        """`weights` counts each unit's uses of a matrix. `inputs` and `outputs` give taps by the export's tensor."""
        self._units, self._weights, self._taps, self._runner = units, weights, taps, runner
        self._lifted, self._graph = runner.lifted, runner.lifted.graph
        self._writers = {tap: unit for unit in units for tap in unit.outputs}
        self._readers: dict[str, list[Unit]] = defaultdict(list)
        for unit in units:
            for tap in unit.inputs:
                self._readers[tap].append(unit)
        self._captured = {name for node in self._graph.nodes for name in node.captures}
        self._values: dict[str, Any] = {}
        self._reaches: dict[str, _Reach] = {}
        self.pairs: dict[str, str] = {}
        self._partners: dict[str, str] = {}
        self.folded_clamps: set[str] = set()  # taps of a Relu or Clip that the export lacks
        for name, tap in inputs.items():
            self._pair(name, tap)
        ends = {tap: name for name, tap in outputs.items() if name in self._graph.producers}
        for unit in units:
            for tap in (tap for tap in unit.outputs if isinstance(taps.get(tap), np.ndarray)):
                self._match(tap, ends.get(tap))

    def unpaired_before(self, unit: Unit) -> tuple[list[Unit], set[str]]:
        """The unit with those that only lead to it, nearest first, and the paired taps that they start from."""
        units, sources = {unit.name: unit}, set()
        pending = deque(unit.inputs)
        while pending:
            tap = pending.popleft()
            if tap in self._partners:
                sources.add(tap)
            elif (writer := self._writers.get(tap)) is not None and writer.name not in units:
                units[writer.name] = writer
                pending += writer.inputs
        return list(units.values()), sources

    def _match(self, tap: str, end: str | None) -> None:
        found = self._best(tap)
        if found is None and (self._pair_before(tap) or self._pair_by_names(tap)):
            found = self._best(tap)
        if found is not None and (end is not None or not self._belongs_further_on(tap, *found)):
            self._pair(found[1], tap)
        elif end is not None and (end := self._before_views(end, self._taps[tap].shape)):
            if end in self.pairs:  # the export stops short of this unit
                self._unpair(end)
            self._pair(end, tap)
        if tap in self._partners and self._is_folded(self._partners[tap], tap):
            self.folded_clamps.add(tap)

    def _before_views(self, name: str, shape: tuple[int, ...]) -> str | None:
        """The tensor, or one that it is a view of, in this shape. A module may return a view of its last tap."""
        while np.shape(self._value(name)) != shape:
            node = self._graph.producers[name]
            if node.op not in _VIEWS or node.inputs[0] not in self._graph.producers:
                return None
            name = node.inputs[0]
        return name

    def _pair(self, name: str, tap: str) -> None:
        self.pairs[name], self._partners[tap] = tap, name
        self._forget(name)
        self._values[name] = self._taps[tap]
        is_float = self._taps[tap].dtype.kind == "f"
        self._reaches[name] = _Reach(frozenset([tap] if is_float else []))

    def _unpair(self, name: str) -> None:
        del self._partners[self.pairs.pop(name)]
        self._forget(name)

    def _forget(self, name: str) -> None:
        """Drops what was computed from the tensor's earlier values. Shapes stay the same."""
        pending = [name]
        while pending:
            self._values.pop(name := pending.pop(), None)
            self._reaches.pop(name, None)
            pending += (out for node in self._value_readers(name) for out in node.writes if self._is_computed(out))

    def _is_computed(self, name: str) -> bool:
        return (name in self._values or name in self._reaches) and name not in self.pairs

    def _value_readers(self, name: str) -> list[Node]:
        return [node for node in self._graph.readers(name) if node.op not in ops.READS_ONLY_SHAPE]

    def _value(self, name: str) -> Any:
        for node in self._graph.region([name] * (name not in self._values), self._values.__contains__)[0]:
            given = {read: value for read in node.reads if (value := self._values.get(read)) is not None}
            try:
                results = self._runner.run_node(node, given, False) if guard_holds(node.guard, self._values) else {}
            except CannotRun:
                results = {}
            for out in node.writes:
                self._values.setdefault(out, results.get(out))
        return self._values.get(name)

    def _reach(self, name: str) -> _Reach:
        for node in self._graph.region([name] * (name not in self._reaches), self._reaches.__contains__)[0]:
            before = [self._reaches[read] for read in node.reads if read in self._reaches]
            weights = [self._lifted.weights[read] for read in node.reads if read in self._lifted.weights]
            is_weighted = node.op in ops.MATMULS_AND_CONVS and any(len(weight.shape) > 1 for weight in weights)
            reach = _Reach(
                frozenset().union(*(other.taps for other in before)),
                frozenset([node] * is_weighted).union(*(other.weighted for other in before)),
                node in self._lifted.opaque or any(w.rounder for w in weights) or any(r.is_lossy for r in before),
            )
            for out in node.writes:
                self._reaches.setdefault(out, _Reach() if node.op in ops.READS_ONLY_SHAPE else reach)
        return self._reaches.get(name, _Reach())

    def _candidates(self, tap: str) -> Iterator[str]:
        """Tensors of the tap's shape that come from its sources alone, through no more weights. Nearest first."""
        units, sources = self.unpaired_before(self._writers[tap])
        if len(units) > _MOST_UNPAIRED or self._taps[tap].dtype.kind != "f":
            return
        most_weights = sum(self._weights[unit.name] for unit in units)
        pending = deque(self._partners[source] for source in sorted(sources))
        seen: set[Node] = set()
        while pending and len(seen) < _SEARCHED_NODES:
            for node in self._value_readers(pending.popleft()):
                fresh = [] if node in seen else [name for name in node.writes if name not in self.pairs]
                seen.add(node)
                for name in fresh:
                    reach = self._reach(name)
                    if reach.taps <= sources and len(reach.weighted) <= most_weights:
                        pending.append(name)
                        if self._graph.is_float(name) and name not in self._captured:
                            yield from [name] * (np.shape(self._value(name)) == self._taps[tap].shape)

    def _is_folded(self, name: str, tap: str) -> bool:
        """Whether the tap is a Relu's or a Clip's, and the export has a rounding of this tensor in its place."""
        if op_family(self._writers[tap].op) not in ("relu", "clip"):
            return False
        readers = self._value_readers(name)
        chains = [chain for node in readers for read, chain in self._lifted.edges(node) if read == name]
        chains += [self._lifted.output_view(out).chain for out, base in self._graph.outputs.items() if base == name]
        return any(chains) and not any(node.op in ops.CLAMPS for node in (self._graph.producers[name], *readers))

    def _distance(self, name: str, tap: str) -> float:
        value, golden = self._value(name), self._taps[tap]
        if isinstance(value, np.ndarray) and self._is_folded(name, tap):
            value = clamped(value, golden, self._writers[tap].op)
        return distance(value, golden)

    def _best(self, tap: str) -> tuple[float, str] | None:
        best: tuple[float, str] | None = None
        for name in self._candidates(tap):
            size = self._distance(name, tap)
            # A bias of zeros belongs to its MatMul or Conv, and a Reshape to what follows.
            is_bias = best is not None and self._graph.producers[name].op == "Add" and size <= 1.05 * best[0]
            is_bias = is_bias and best is not None and self._graph.producers[best[1]].op == "MatMul"
            fits = size < (_SAME_QUANTIZED if self._reach(name).is_lossy else _SAME_FLOAT)
            if fits and (best is None or size < 0.9 * best[0] or is_bias):
                best = size, name
        return best

    def _belongs_further_on(self, tap: str, size: float, name: str) -> bool:
        """Whether the export has folded the units after this one into the tensor."""
        for _ in range(_FOLDED_UNITS):
            readers = self._readers[tap]
            if len(readers) != 1 or len(readers[0].outputs) != 1 or readers[0].outputs[0] not in self._taps:
                return False
            tap = readers[0].outputs[0]
            further = self._distance(name, tap)
            if further < 0.5 * size or (self._is_folded(name, tap) and further < min(_SAME_QUANTIZED, 3 * size + 1e-3)):
                return True
        return False

    def _pair_before(self, tap: str) -> bool:
        """Pairs an earlier tap that no tensor fits, if this one then fits."""
        best: tuple[float, str, str] | None = None
        units = self.unpaired_before(self._writers[tap])[0]
        earlier = (out for unit in units[1:] for out in unit.outputs if isinstance(self._taps.get(out), np.ndarray))
        for other in earlier if len(units) <= _MOST_UNPAIRED else ():
            for name in list(self._candidates(other))[:_TRIED_TENSORS] if other not in self._partners else ():
                self._pair(name, other)
                size = (self._best(tap) or (math.inf,))[0]
                self._unpair(name)
                if size < (math.inf if best is None else 0.9 * best[0]):
                    best = size, name, other
        if best is None:
            return False
        self._pair(*best[1:])
        if self._is_folded(*best[1:]):
            self.folded_clamps.add(best[2])
        return True

    def _pair_by_names(self, tap: str) -> bool:
        """Several wrong weights that meet in one unit, as those of an attention do, must be paired together."""
        units = self.unpaired_before(self._writers[tap])[0][1:_MOST_UNPAIRED]
        named = []
        for unit in (unit for unit in reversed(units) if self._weights[unit.name] and unit.outputs[0] in self._taps):
            # Exporters put the module's own name last in a node's scope, or in the name of a weight.
            own = re.compile(rf"(^|[/.]){re.escape(unit.nodes[0].rpartition('.')[2])}[/.][^/.]+$")
            nodes = {name: self._graph.producers[name] for name in self._candidates(unit.outputs[0])}
            for name in reversed(nodes):
                weights = (read for read in nodes[name].reads if read in self._lifted.weights)
                if any(map(own.search, (nodes[name].name, *weights))):
                    self._pair(name, unit.outputs[0])
                    named.append(name)
                    break
        if len(named) > 1 and self._best(tap) is not None:
            return True
        for name in named:
            self._unpair(name)
        return False

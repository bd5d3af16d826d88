"""Pairs the tensors of a target with the float model's, walking the target from its inputs.

An operator is paired with one of its kind that reads the same tensors. Where there are several, their weights decide.
Where that leaves several, or the converter has fused or replaced some, the values on one sample do, and then the names.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from tracer.backends.litert.graph import ACTIVATIONS, MOVES, WEIGHTED, LiteGraph, Operator
from tracer.backends.litert.lifting import LiftedGraph
from tracer.backends.litert.sessions import LiteSession
from tracer.core.errors import CannotRun
from tracer.core.protocols import Arrays
from tracer.metrics.comparing import error_size

_SAME_VALUE = 0.25  # a rel-L2 that 4-bit weights stay under, and unrelated tensors do not
_CLEARLY_CLOSER = 0.5
_MOST_FUSED = 12  # operators of the model that one of the target may stand for; a spelled-out GELU has 8


def distance(got: np.ndarray | None, expected: np.ndarray) -> float:
    if got is None or got.shape != expected.shape:
        return math.inf
    if expected.dtype.kind != "f":
        return float(np.mean(got != expected)) if expected.size else 0.0
    if 0 < (size := error_size({"": expected}, {"": got})) < math.inf:
        return size
    with np.errstate(all="ignore"):
        error = float(np.linalg.norm(np.where(got == expected, 0, got - expected).astype(np.float64)))
        size = error and error / float(
            np.linalg.norm(np.where(np.isfinite(expected), expected, 0).astype(np.float64)) or 1e-30
        )
    return size if math.isfinite(size) else 1e30


class TensorPairing:
    def __init__(
        self,
        golden: LiteGraph,
        lifted: LiftedGraph,
        taps: Arrays,
        inputs: Mapping[str, str],
        outputs: Mapping[str, str],
    ) -> None:
        """`taps` has every golden tensor on one sample. `inputs` and `outputs` give golden tensors by the target's."""
        self._golden, self._lifted, self._taps, self._ends = golden, lifted, taps, outputs
        self.pairs = dict(inputs)  # golden tensors by the target's
        self._taken = {*inputs.values(), *outputs.values()}
        self._values = {name: taps[partner] for name, partner in inputs.items()}
        for operator in lifted.graph.operators:
            self._visit(operator)

    def _visit(self, operator: Operator) -> None:
        target = self._lifted.graph
        sources = {
            self.pairs[name]
            for name in target.region(operator.outputs, self.pairs.__contains__)[1]
            if name in self.pairs
        }
        nearby = list(self._downstream(sources))
        twins = [one for one in nearby if self._is_twin(one, operator, sources)]
        # One sample says little of a head with one value, so its weights go first.
        if len(twins) > 1 and (alike := [one for one in twins if self._has_weight_of(one, operator)]):
            others = {one for one in twins if one not in alike}
            before = (self._golden.region(one.outputs, sources.__contains__)[0] for one in nearby)
            nearby, twins = [one for one, path in zip(nearby, before, strict=True) if others.isdisjoint(path)], alike
        if (
            len(twins) == 1
            and twins[0].outputs == operator.outputs
            and twins[0].activation == operator.activation
            and self._is_plain(twins[0])
        ):
            results: Arrays = {}  # the same name in the same place needs no values
        else:
            results = self._probe(operator)
        for slot, name in enumerate(operator.outputs):
            partner = self._ends.get(name) or self._partner(operator, slot, results.get(name), nearby, twins)
            if partner is not None:
                partner = self._past_lost_activation(name, partner)
                self.pairs[name], self._values[name] = partner, self._taps[partner]
                self._taken.add(partner)
            elif name in results:
                self._values[name] = results[name]

    def _has_weight_of(self, ours: Operator, theirs: Operator) -> bool:
        slot = WEIGHTED[ours.op][0] if ours.op in WEIGHTED else None
        exact, stored = self._golden.tensors.get(ours.input(slot)), self._lifted.graph.tensors.get(theirs.input(slot))
        if exact is None or stored is None or any(one.content is None or one.is_packed for one in (exact, stored)):
            return False
        return distance(stored.values(), exact.values()) < _SAME_VALUE

    def _past_lost_activation(self, name: str, partner: str) -> str:
        """A RELU that the target lacks belongs to the unit before it, and not to each of its readers."""
        ours, theirs = self._golden.readers.get(partner, ()), self._lifted.graph.readers.get(name, ())
        if len(ours) != 1 or ours[0].op not in ACTIVATIONS or not self._taken.isdisjoint((partner, *ours[0].outputs)):
            return partner
        after = sorted(one.op for one in self._golden.readers.get(ours[0].outputs[0], ()))
        is_lost = after and after == sorted(one.op for one in theirs) and MOVES.isdisjoint(after)
        return ours[0].outputs[0] if is_lost else partner

    def _is_plain(self, twin: Operator) -> bool:
        """Whether the target also has whatever reads its result, so that nothing is folded into it."""
        readers = self._golden.readers.get(twin.outputs[0], ())
        return all(name in self._lifted.real.tensors for reader in readers for name in reader.outputs)

    def _probe(self, operator: Operator) -> Arrays:
        """The operator's results on golden values, without the roundings of activations."""
        with suppress(CannotRun, KeyError):
            if operator not in self._lifted.unread:
                return LiteSession.of(self._lifted.graph, [operator], operator.outputs).run(self._values)
        return {}

    def _downstream(self, sources: set[str]) -> Iterator[Operator]:
        """The model's operators that these tensors alone lead to, nearest first."""
        golden, known = self._golden, set(sources)
        pending = [(name, 0) for name in sorted(sources)]
        if not sources:  # it computes from constants alone
            yield from (one for one in golden.operators if not golden.computed_inputs(one))
        seen: set[Operator] = set()
        for name, depth in pending:
            for reader in golden.readers.get(name, ()) if depth < _MOST_FUSED else ():
                if reader not in seen and known.issuperset(golden.computed_inputs(reader)):
                    seen.add(reader)
                    yield reader
                    fresh = [one for one in reader.outputs if one not in self._taken]
                    known.update(fresh)
                    pending += [(one, depth + 1) for one in fresh]

    def _is_twin(self, ours: Operator, theirs: Operator, sources: set[str]) -> bool:
        """Whether it is the first of this kind after the sources, and reads all of them.

        One ADD looks like any other, so the target may lack little before it. Only values can pair it otherwise.
        """
        golden, target = self._golden, self._lifted.graph
        if ours.op != theirs.op or not self._taken.isdisjoint(ours.outputs):
            return False
        shapes = (
            [graph.tensors[name].shape[1:] for name in one.outputs] for graph, one in ((golden, ours), (target, theirs))
        )
        before, border = golden.region(ours.outputs, sources.__contains__)
        own = {one.op for one in target.region(theirs.outputs, self.pairs.__contains__)[0]}
        lacking = {one.op for one in before} - own - MOVES - ACTIVATIONS.keys()
        if lacking and (ours.op not in WEIGHTED or not lacking.isdisjoint(WEIGHTED)):
            return False
        return next(shapes) == next(shapes) and set(border) == sources and sum(one.op == ours.op for one in before) == 1

    def _partner(
        self, operator: Operator, slot: int, values: np.ndarray | None, nearby: list[Operator], twins: list[Operator]
    ) -> str | None:
        name = operator.outputs[slot]
        grid = self._lifted.real.tensors[name].grid
        if values is not None and grid is not None and (ends := grid.grid(values)).low == 0:
            values = np.maximum(values, np.float32(ends.low))  # its range does the work of a RELU

        def standing(tensor: str) -> tuple[float, bool]:
            return distance(values, self._taps[tensor]), tensor not in (name, *name.split(";"))

        alike = [self._with_activation(twin, operator).outputs[slot] for twin in twins]
        best = min((one for one in alike if one not in self._taken), key=standing, default=None)
        free = [one for other in nearby for one in other.outputs if one not in self._taken]
        closest = min(free, key=standing, default=None) if values is not None else None
        limit = min(_SAME_VALUE, math.inf if best is None else _CLEARLY_CLOSER * standing(best)[0])
        if closest is not None and standing(closest)[0] < limit:
            return closest
        if best is None and name in free:  # another operator in the same place, under the same name
            return name
        return best

    def _with_activation(self, twin: Operator, operator: Operator) -> Operator:
        """The model's RELU after the twin, where the target has fused that."""
        readers = self._golden.readers.get(twin.outputs[0], [])
        is_fused = operator.activation and not twin.activation and len(readers) == 1 and readers[0].op in ACTIVATIONS
        return readers[0] if is_fused else twin

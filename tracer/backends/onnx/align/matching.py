"""Pairs the tensors of a lifted target with those of the FP32 graph.

Names are believed only where the two graphs mostly agree on them. Otherwise a node is paired by structure (the
same operator on the same inputs) or by value (it computes a golden tensor from golden inputs, on a probe batch).
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tracer.backends.onnx.align.differences import distance
from tracer.backends.onnx.align.lifted_runner import LiftedRunner
from tracer.backends.onnx.graph import ops
from tracer.backends.onnx.graph.graph import Graph, Node, guard_holds
from tracer.core.errors import CannotRun

_SAME_VALUE = 0.25  # a rel-L2 that 4-bit weights stay under, and unrelated tensors do not
_EXACT = 1e-5
_RESCALED = 0.02
_SEARCH_NODES = 96  # how far past its inputs a fused node may reach; an attention block is about 60 nodes
_SKIPPED_NODES = 2  # how many nodes a target may drop or replace in a row and still be followed


def match_tensors(
    golden: Graph, runner: LiftedRunner, taps: Mapping[str, Any], inputs: Mapping[str, str], outputs: Mapping[str, str]
) -> dict[str, str]:
    """Golden tensors by lifted tensor. `inputs` and `outputs` give the model's name for each of the target's."""
    matcher = _Matcher(golden, runner, taps, inputs, outputs, refuse_rescaled=False)
    # Equalization and SmoothQuant move a factor from one layer to the next, and the two must be judged together.
    # A factor that no later layer takes back is a fault of the layer that has it.
    if matcher.largest_rescaling > _RESCALED:
        joining = _Matcher(golden, runner, taps, inputs, outputs, refuse_rescaled=True)
        if joining.largest_remainder < min(_SAME_VALUE, matcher.largest_rescaling / 2):
            return joining.pairs
    return matcher.pairs


class _Matcher:
    def __init__(
        self,
        golden: Graph,
        runner: LiftedRunner,
        taps: Mapping[str, Any],
        inputs: Mapping[str, str],
        outputs: Mapping[str, str],
        refuse_rescaled: bool,
    ) -> None:
        self.golden, self.runner, self.taps, self.refuse_rescaled = golden, runner, taps, refuse_rescaled
        self.lifted, self.target = runner.lifted, runner.lifted.graph
        self.outputs = {self.target.outputs[name]: golden.outputs[partner] for name, partner in outputs.items()}
        self.pairs = dict(inputs)
        self.claimed = set(inputs.values())
        self.reserved = set(self.outputs.values())
        self.values = {name: taps[partner] for name, partner in inputs.items()}
        self.rescaled: set[str] = set()
        self.largest_rescaling = self.largest_remainder = 0.0
        self.postponed: dict[Node, str] = {}
        self.namesakes = self._namesakes()
        for node in self.target.nodes:
            self._visit(node)

    def _namesakes(self) -> dict[str, str]:
        """The last golden tensor that shares a name with each lifted tensor, before or after its roundings."""
        tensors = {name: tensor for tensor in self.golden.producers for name in self.golden.names_of(tensor)}
        found: dict[str, list[str]] = defaultdict(list)
        for real, view in self.lifted.views.items():
            if view.base in self.target.producers:
                found[view.base] += [tensors[name] for name in self.lifted.real.names_of(real) if name in tensors]
        namesakes = {base: max(names, key=self._position) for base, names in found.items() if names}
        inner = {base: name for base, name in namesakes.items() if base not in self.outputs}
        agreeing = sum(self._could_be(self.target.producers[base], name) for base, name in inner.items())
        return namesakes if agreeing >= 0.6 * len(inner) else {}

    def _could_be(self, node: Node, tensor: str) -> bool:
        """Whether the tensor comes from an operator of this node's kind, perhaps through some that were folded."""
        producer = self.golden.producers[tensor]
        for _ in range(_SKIPPED_NODES):
            if producer.op != node.op and producer.op in ops.CLAMPS | {"BatchNormalization"}:
                producer = self.golden.producers.get(producer.inputs[0], producer)
        return producer.op == node.op or bool(node.domain) or node in self.lifted.opaque

    def _position(self, tensor: str) -> int:
        producer = self.golden.producers.get(tensor)
        return -1 if producer is None else self.golden.positions[producer]

    def _visit(self, node: Node) -> None:
        results = self._probe(node)
        self.values.update(results)
        sources = [
            self.pairs[name]
            for name in self.target.region(node.writes, self.pairs.__contains__)[1]
            if name in self.pairs
        ]
        after = max(map(self._position, sources), default=-1)
        for slot, name in enumerate(node.outputs):
            partner = self._partner(node, slot, results.get(name), sources, after) if name else None
            is_fed_rescaled = not self.rescaled.isdisjoint(node.reads)
            if partner is None or self._postpones(node, partner):
                if is_fed_rescaled:
                    self.rescaled.add(name)
            elif (
                name not in self.outputs
                and self._is_rescaled(node, results.get(name), partner)
                and self.refuse_rescaled
            ):
                self.rescaled.add(name)
            else:
                if is_fed_rescaled:
                    error = self._distance(self._clamped(results.get(name), partner), partner)
                    self.largest_remainder = max(self.largest_remainder, error)
                self.pairs[name] = partner
                self.claimed.add(partner)
                if partner in self.taps:
                    self.values[name] = self.taps[partner]

    def _postpones(self, node: Node, partner: str) -> bool:
        """Quantizers take the bias out of a Conv or a Gemm. The node that adds it is then the partner."""
        readers = [reader for name in node.writes for reader in self.target.readers(name)]
        if len(readers) != 1 or readers[0].op != "Add" or _data_inputs(readers[0], self.target) != list(node.writes):
            return False
        ours, _ = self.target.region(node.writes, self.pairs.__contains__)
        theirs, _ = self.golden.region([partner], self.claimed.__contains__)
        if _bias_count(ours) >= _bias_count(theirs) or node.writes[0] in self.outputs:
            return False
        self.postponed[readers[0]] = next(other for other in reversed(theirs) if other.op not in ops.CLAMPS).writes[0]
        return True

    def _clamped(self, value: Any, tensor: str) -> Any:
        """The value after the Relu or Clip that writes this tensor, if one does."""
        if self.golden.producers[tensor].op in ops.CLAMPS and self._distance(value, tensor) < np.inf and value.size:
            return np.clip(value, self.taps[tensor].min(), self.taps[tensor].max())
        return value

    def _probe(self, node: Node) -> dict[str, Any]:
        if not guard_holds(node.guard, self.values):
            return {}
        try:
            return self.runner.run_node(node, self.values, rounded=False)
        except CannotRun:
            return {}

    def _partner(self, node: Node, slot: int, value: Any, sources: list[str], after: int) -> str | None:
        name = node.outputs[slot]

        def is_free(tensor: str) -> bool:
            return tensor not in self.claimed and self._position(tensor) > after

        def fits(tensor: str) -> bool:
            if (
                not is_free(tensor)
                or tensor in self.reserved
                or self.golden.is_float(tensor) != self.target.is_float(name)
            ):
                return False
            known = isinstance(value, np.ndarray) and isinstance(self.taps.get(tensor), np.ndarray)
            return not known or value.shape == self.taps[tensor].shape

        if name in self.outputs:
            return self.outputs[name] if is_free(self.outputs[name]) else None
        namesake = self.namesakes.get(name) or self.postponed.get(node)
        if namesake is not None and fits(namesake):
            return self._extended(node, namesake, value)
        twins = [twin.outputs[slot] for twin in self._twins(node) if slot < len(twin.outputs) and twin.outputs[slot]]
        twins = [tensor for tensor in twins if is_free(tensor)]
        # A twin may differ from the value only until what was folded into it is counted in.
        twins = [tensor for tensor in (self._extended(node, twin, value) for twin in twins) if fits(tensor)]
        if twins:
            return min(twins, key=lambda tensor: (self._misfit(node, tensor, value), self._position(tensor)))
        if not self.target.is_float(name):
            return None
        reachable = [tensor for tensor in self._downstream(sources) if fits(tensor)]
        close = [(self._distance(value, tensor), tensor) for tensor in reachable]
        for _, tensor in sorted((pair for pair in close if pair[0] < _SAME_VALUE), key=lambda pair: pair[0]):
            if self._reads_only(tensor, sources, _SEARCH_NODES):
                return self._extended(node, tensor, value)
        for tensor in reachable:
            producer = self.golden.producers[tensor]
            if (
                producer.op == node.op
                and self._has_like_weights(node, producer)
                and self._reads_only(tensor, sources, _SKIPPED_NODES + 1)
            ):
                return self._extended(node, tensor, value)
        return None

    def _distance(self, value: Any, tensor: str) -> float:
        return distance(value, self.taps.get(tensor))

    def _misfit(self, node: Node, tensor: str, value: Any) -> tuple[bool, float]:
        """How badly a twin fits. Nodes of the two branches of an If are twins too."""
        branches = [[taken for _, taken in guarded.guard] for guarded in (node, self.golden.producers[tensor])]
        return branches[0] != branches[1], self._distance(value, tensor)

    def _twins(self, node: Node) -> list[Node]:
        """Golden nodes with this operator and the partners of this node's inputs."""
        data = _data_inputs(node, self.target)
        if not data or not all(name in self.pairs for name in data):
            return []
        partners = sorted(self.pairs[name] for name in data)
        readers = self.golden.readers(partners[0])
        return [twin for twin in readers if twin.op == node.op and sorted(_data_inputs(twin, self.golden)) == partners]

    def _extended(self, node: Node, tensor: str, value: Any) -> str:
        """Moves on past what the target folded into this node: a Relu, a BatchNormalization, a bias."""
        kept = {reader.op for name in node.writes for reader in self.target.readers(name)}
        best, trial = tensor, tensor
        for _ in range(_SKIPPED_NODES + 1):
            readers = [reader for reader in self.golden.readers(trial) if reader.op not in ops.READS_ONLY_SHAPE]
            if len(readers) != 1 or _data_inputs(readers[0], self.golden) != [trial] or len(readers[0].writes) != 1:
                break
            follower, trial = readers[0], readers[0].writes[0]
            if trial in self.claimed or trial in self.reserved or self.golden.producers[best].op in ops.CLAMPS:
                break
            if best in self.golden.outputs.values():
                break
            if follower.op in ops.CLAMPS:
                return trial if follower.inputs[0] == best and kept.isdisjoint(ops.CLAMPS) else best
            if follower.op not in ops.KEEPS_LAYOUT | {"BatchNormalization"} or self._distance(value, best) < _EXACT:
                break
            closer = 0.05 if follower.op in kept else 0.5
            if self._distance(value, trial) < min(_SAME_VALUE, closer * self._distance(value, best)) or (
                follower.op == "BatchNormalization" and follower.op not in kept
            ):
                best = trial
        return best

    def _downstream(self, sources: list[str]) -> Iterator[str]:
        """Unclaimed golden tensors that follow from these, nearest first."""
        pending = deque(name for name in sources if self.golden.is_float(name)) or deque(sources)
        seen: set[Node] = set()
        while pending and len(seen) < _SEARCH_NODES:
            for reader in self.golden.readers(pending.popleft()):
                if reader not in seen and reader.op not in ops.READS_ONLY_SHAPE:
                    seen.add(reader)
                    fresh = [name for name in reader.writes if name not in self.claimed]
                    pending += fresh
                    yield from fresh

    def _reads_only(self, tensor: str, sources: list[str], most_nodes: int) -> bool:
        """Whether golden computes the tensor from these float sources and no others, in so many float nodes."""
        nodes, border = self.golden.region([tensor], self.claimed.__contains__)
        read = {name for node in nodes if node.op not in ops.READS_ONLY_SHAPE for name in node.reads}
        floats = {name for name in border if name in read and self.golden.is_float(name)}
        return floats <= set(sources) and sum(self.golden.is_float(node.writes[0]) for node in nodes) <= most_nodes

    def _has_like_weights(self, node: Node, other: Node) -> bool:
        ours = [self.lifted.weights[name] for name in node.reads if name in self.lifted.weights]
        theirs = [self.golden.constants[name] for name in other.reads if name in self.golden.constants]
        return len(ours) == len(theirs) and all(
            distance(self.runner.cache.values(weight), constant) < 0.5
            for weight, constant in zip(ours, theirs, strict=True)
        )

    def _is_rescaled(self, node: Node, value: Any, tensor: str) -> bool:
        """Whether the value is the tensor with a factor on each channel, which rounding did not put there."""
        if self.rescaled.isdisjoint(node.reads) and self._has_golden_weights(node, tensor):
            return False
        if not _RESCALED < self._distance(value, tensor) < np.inf or value.dtype.kind != "f" or value.ndim < 2:
            return False
        expected = self.taps[tensor].astype(np.float64)
        if self.golden.producers[tensor].op in ops.CLAMPS:
            value = np.maximum(value, expected.min())
        error = distance(value, expected)
        if error <= _RESCALED:
            return False
        for axis in {1, value.ndim - 1}:
            others = tuple(other for other in range(value.ndim) if other != axis)
            power = (expected * expected).sum(others, keepdims=True)
            gains = (value * expected).sum(others, keepdims=True) / np.where(power > 0, power, 1)
            if value.size >= 2 * value.shape[axis] and distance(expected * gains, value) < min(error, 0.5) / 3:
                self.largest_rescaling = max(self.largest_rescaling, error)
                return True
        return False

    def _has_golden_weights(self, node: Node, tensor: str) -> bool:
        nodes, _ = self.golden.region([tensor], self.claimed.__contains__)
        exact = [
            self.golden.constants[name] for other in nodes for name in other.reads if name in self.golden.constants
        ]
        return all(
            any(array.shape == weight.shape and self.runner.holds(weight, array) for array in exact)
            for name in node.reads
            if (weight := self.lifted.weights.get(name)) is not None
        )


def _data_inputs(node: Node, graph: Graph) -> list[str]:
    """A node's float activations, or all its activations if it has none. Exporters compute shapes in many ways."""
    activations = [name for name in node.inputs + node.captures if name and name not in graph.constants]
    return [name for name in activations if graph.is_float(name)] or activations


def _bias_count(nodes: list[Node]) -> int:
    has_bias = (any(name and ops.is_bias(node, slot) for slot, name in enumerate(node.inputs)) for node in nodes)
    return sum(has_bias) + sum(node.op == "Add" for node in nodes)

"""Reads the recipe out of a target: the rounding points of each unit, and how its operators differ from the model's."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from emulators.affine import Affine
from emulators.rounder import Role, Rounder
from tracer.backends.litert.graph import ACTIVATIONS, JOINS, MOVES, WEIGHTED, LiteGraph, Operator
from tracer.backends.litert.lifting import Chain, LiftedGraph
from tracer.backends.litert.model import LitePart
from tracer.backends.litert.pairing import distance
from tracer.core.protocols import Point

_ROUNDED_STEPS = 1.05  # learned rounding may move a weight by a whole step
_FLOAT_NOISE = 1e-5
# They say how a kernel holds its numbers, and not what it computes.
_KERNEL_OPTIONS = ("asymmetricQuantizeInputs", "potScaleInt16", "quantizedBiasType", "fusedActivationFunction")
_ACTIVATION_NAMES = {code: name for name, code in ACTIVATIONS.items()}


@dataclass(frozen=True)
class Piece:
    """The operators of the target's float graph that stand for one unit."""

    operators: Sequence[Operator]
    inputs: Mapping[str, str]  # golden taps by the target's tensor
    outputs: Mapping[str, str]
    output_chains: Mapping[str, Chain]
    points: tuple[Point, ...] | None  # None where it cannot be emulated
    differences: tuple[str, ...] = ()
    unread: str | None = None
    has_models_weights: bool = True


def same_grid(first: Rounder, second: Rounder) -> bool:
    if not isinstance(first, Affine) or not isinstance(second, Affine):
        return first == second
    is_alike = np.array_equal(first.scale, second.scale) and np.array_equal(first.zero_point, second.zero_point)
    return first.format == second.format and is_alike


class PointPlacer:
    def __init__(self, golden: LiteGraph, lifted: LiftedGraph, pairs: Mapping[str, str]) -> None:
        self._golden, self._lifted, self._pairs = golden, lifted, pairs
        self._partners = {tap: name for name, tap in pairs.items()}
        self._last_chains = {
            view.base: view.chain for view in map(lifted.views.__getitem__, lifted.real.outputs.values())
        }

    def _written(self, name: str) -> Chain:
        """The roundings that a tensor's producer is the reason for."""
        if name not in self._lifted.graph.producers:
            return ()
        is_only_output = name in self._last_chains and not self._lifted.graph.readers.get(name)
        return self._last_chains[name] if is_only_output else self._lifted.views[name].chain

    def _is_set_by_join(self, name: str, rounder: Rounder) -> bool:
        """TensorFlow's converter gives each part of a concatenation the scale of the whole."""
        readers = self._lifted.graph.readers.get(name, ())
        if len(readers) != 1 or readers[0].op not in JOINS or name in self._last_chains:
            return False
        return any(same_grid(rounder, one) for one in self._lifted.views[readers[0].outputs[0]].chain)

    def place(self, part: LitePart) -> Piece | None:
        lifted, target = self._lifted, self._lifted.graph
        outputs = {self._partners[tap]: tap for tap in part.unit.outputs if self._partners.get(tap) in target.producers}
        if not outputs:
            return None
        operators, border = target.region(outputs, self._pairs.__contains__)
        inputs = {name: self._pairs[name] for name in border}
        chains = {name: self._written(name) for name in outputs}
        if not set(inputs.values()) <= set(part.unit.inputs):
            return Piece(
                operators,
                inputs,
                outputs,
                chains,
                None,
                unread=f"The target computes {part.unit.name} from other tensors.",
            )
        if unread := [f"The target's {one.op} {lifted.unread[one]}." for one in operators if one in lifted.unread]:
            return Piece(operators, inputs, outputs, chains, None, unread=unread[0])
        edges = {
            name: lifted.chain_into(one, name) for one in reversed(operators) for name in one.reads if name in inputs
        }
        only_moves = all(one.op in MOVES for one in (*operators, *part.operators))
        if part.unit.joins and only_moves and (joined := next(iter(chains.values()))):
            # Its kernel wants its inputs on the grid of its result, so their conversions are that one rounding.
            edges = {
                name: chain[:-1] if chain[len(self._written(name)) :] and same_grid(chain[-1], joined[0]) else chain
                for name, chain in edges.items()
            }
        before = [
            Point(tap, "input", rounder, owned=position >= len(self._written(name)))
            for name, tap in inputs.items()
            for position, rounder in enumerate(edges[name])
        ]
        arriving = [chain[-1] for chain in edges.values() if chain]
        after = [
            Point(
                tap,
                "output",
                rounder,
                owned=not self._is_set_by_join(name, rounder)
                and (
                    part.unit.joins
                    or not (only_moves and arriving and all(same_grid(rounder, one) for one in arriving))
                ),
            )
            for name, tap in outputs.items()
            for rounder in chains[name]
        ]
        weights, other_weights = self._weights(part.operators, operators)
        differences = [*_other_operators(part.operators, operators, [point.rounder for point in after]), *other_weights]
        return Piece(
            operators, inputs, outputs, chains, (*before, *weights, *after), tuple(differences), None, not other_weights
        )

    def _weights(self, ours: Sequence[Operator], theirs: Sequence[Operator]) -> tuple[list[Point], list[str]]:
        """A weight that is not the model's is emulated as it should have been, so that the target stands out."""
        points, differences = dict[str, Point](), []
        for operator, twin in _twins(ours, theirs):
            for slot, name in enumerate(operator.inputs):
                exact, stored = self._golden.tensors.get(name), self._lifted.graph.tensors.get(twin.input(slot))
                if exact is None or exact.content is None or not exact.is_real or exact.is_packed:
                    continue
                role, axis = role_of(operator, slot)
                if stored is None or stored.content is None or stored.is_packed or stored.shape != exact.shape:
                    differences += [f"the target lacks the {role} {name!r}"] if exact.values().any() else []
                    continue
                rounder = self._lifted.stored.get(stored.name)
                is_same = _is_rounding_of(stored.values(), rounder, exact.values())
                if not is_same:
                    size = distance(stored.values(), exact.values())
                    differences.append(f"the target's {role} is not {name!r}, but off by rel-L2 {size:.2g}")
                if rounder is not None:
                    points[name] = Point(
                        name, role, rounder, channel_axis=axis, stored=stored.values if is_same else None
                    )
        return list(points.values()), differences


def role_of(operator: Operator, slot: int) -> tuple[Role, int | None]:
    """The role of a constant, and the axis of its output channels if it has such."""
    weight, bias, axis = WEIGHTED.get(operator.op, (None, None, None))
    if operator.op == "BATCH_MATMUL" and operator.options.get("adjY"):
        axis = -2
    return ("bias", None) if slot == bias else ("weight", axis if slot == weight else None)


def _is_rounding_of(stored: np.ndarray, rounder: Rounder | None, exact: np.ndarray) -> bool:
    if rounder is None:
        return distance(stored, exact) <= _FLOAT_NOISE
    with np.errstate(all="ignore"):
        grid = rounder.grid(exact)
        errors = np.abs(stored - np.clip(exact, grid.low, grid.high))
        return not (errors > _ROUNDED_STEPS * grid.step + _FLOAT_NOISE * np.abs(exact)).any()


def _twins(ours: Sequence[Operator], theirs: Sequence[Operator]) -> list[tuple[Operator, Operator]]:
    left, twins = list(theirs), []
    for operator in ours:
        if (twin := next((one for one in left if one.op == operator.op), None)) is not None:
            left.remove(twin)
            twins.append((operator, twin))
    return twins


def _other_operators(ours: Sequence[Operator], theirs: Sequence[Operator], results: Sequence[Rounder]) -> list[str]:
    """A fused activation counts as the operator that it stands for, and so does a range that starts at 0."""

    def counted(operators: Sequence[Operator]) -> Counter[str]:
        fused = (_ACTIVATION_NAMES.get(one.activation, "fused activation") for one in operators if one.activation)
        return Counter((*(one.op for one in operators), *fused))

    lacking, added = counted(ours) - counted(theirs), counted(theirs) - counted(ours)
    if any(isinstance(rounder, Affine) and rounder.zero_point == rounder.format.low for rounder in results):
        lacking -= Counter(("RELU", "RELU6"))
    found = [f"the target has no {op}" for op in lacking] + [
        f"the target has a {op} that the model lacks" for op in added
    ]
    return found + [
        f"the target's {twin.op} has {name} = {twin.options.get(name)}, not {value}"
        for operator, twin in _twins(ours, theirs)
        for name, value in operator.options.items()
        if name not in _KERNEL_OPTIONS and twin.options.get(name, value) != value
    ]

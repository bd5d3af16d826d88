"""A low-precision graph as a float graph with roundings on its edges."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from emulators.rounder import Rounder
from tracer.backends.onnx.golden.weights import Weight, same_grid
from tracer.backends.onnx.graph.graph import Graph, Node
from tracer.core.protocols import Origin

Chain = tuple[Rounder, ...]


@dataclass(frozen=True)
class View:
    """A real tensor of the target, as a float tensor of the lifted graph after some roundings."""

    base: str
    chain: Chain = ()

    @property
    def rounder(self) -> Rounder | None:
        """The one whose values the tensor holds."""
        return self.chain[-1] if self.chain else None

    def then(self, rounder: Rounder) -> "View":
        repeats = self.chain and same_grid(self.chain[-1], rounder)
        return self if repeats else View(self.base, (*self.chain, rounder))


@dataclass(frozen=True)
class Misreading:
    """A node takes codes for other values than they were written for: a fault of the graph."""

    words: str
    slot: int = 0
    values: Callable[[np.ndarray], np.ndarray] | None = None  # in place of the input's last rounding


@dataclass
class Lifted:
    real: Graph
    graph: Graph  # its constants are only names: `weights` has their values
    weights: dict[str, Weight]
    views: dict[str, View]  # by real tensor
    chains: dict[Node, tuple[Chain, ...]]  # the roundings on the way into each input of a node
    born_rounded: set[str] = field(default_factory=set)  # written by a kernel that rounds its own result
    opaque: dict[Node, str] = field(default_factory=dict)  # those that are not read, each with a sentence on why
    origins: dict[View, Origin] = field(default_factory=dict)  # of the last rounding of a view
    misreadings: dict[Node, list[Misreading]] = field(default_factory=dict)

    def edges(self, node: Node) -> list[tuple[str, Chain]]:
        return [edge for edge in zip(node.inputs + node.captures, self.chains[node], strict=True) if edge[0]]

    def output_view(self, name: str) -> View:
        return self.views[self.real.outputs[name]]

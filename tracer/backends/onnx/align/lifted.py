"""A low-precision graph as a float graph with roundings on its edges."""

from dataclasses import dataclass, field

from emulators.rounder import Rounder
from tracer.backends.onnx.golden.weights import Weight, same_grid
from tracer.backends.onnx.graph.graph import Graph, Node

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


@dataclass
class Lifted:
    real: Graph
    graph: Graph  # its constants are only names: `weights` has their values
    weights: dict[str, Weight]
    views: dict[str, View]  # by real tensor
    chains: dict[Node, tuple[Chain, ...]]  # the roundings on the way into each input of a node
    born_rounded: set[str] = field(default_factory=set)  # written by a kernel that rounds its own result
    opaque: set[Node] = field(default_factory=set)  # they round in ways that cannot be seen from outside

    def edges(self, node: Node) -> list[tuple[str, Chain]]:
        return [edge for edge in zip(node.inputs + node.captures, self.chains[node], strict=True) if edge[0]]

    def output_view(self, name: str) -> View:
        return self.views[self.real.outputs[name]]

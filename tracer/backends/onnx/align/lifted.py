"""A low-precision graph as a float graph with roundings on its edges."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from emulators.affine import Affine
from emulators.kernel_facts import KernelFact
from emulators.rounder import Rounder
from tracer.backends.onnx.golden import inner
from tracer.backends.onnx.golden.weights import Weight, same_grid
from tracer.backends.onnx.graph import ops
from tracer.backends.onnx.graph.graph import Graph, Node
from tracer.core.protocols import Origin

Chain = tuple[Rounder, ...]
UNBIASED = "#product"  # after the result of a fused MatMul, the name of its product before the bias


@dataclass(frozen=True)
class CodeView:
    """A real tensor of the target, as a float tensor of the lifted graph after some roundings."""

    base: str
    chain: Chain = ()

    @property
    def rounder(self) -> Rounder | None:
        """The one whose values the tensor holds."""
        return self.chain[-1] if self.chain else None

    def then(self, rounder: Rounder) -> "CodeView":
        repeats = self.chain and same_grid(self.chain[-1], rounder)
        return self if repeats else CodeView(self.base, (*self.chain, rounder))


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
    views: dict[str, CodeView]  # by real tensor
    chains: dict[Node, tuple[Chain, ...]]  # the roundings on the way into each input of a node
    born_rounded: set[str] = field(default_factory=set)  # written by a kernel that rounds its own result
    opaque: dict[Node, str] = field(default_factory=dict)  # those that are not read, each with a sentence on why
    origins: dict[CodeView, Origin] = field(default_factory=dict)  # of the last rounding of a view
    misreadings: dict[Node, list[Misreading]] = field(default_factory=dict)

    def edges(self, node: Node) -> list[tuple[str, Chain]]:
        return [edge for edge in zip(node.inputs + node.captures, self.chains[node], strict=True) if edge[0]]

    def fact_of(self, node: Node) -> KernelFact | None:
        """What is known of the inside of a node, if the target computes it in fp16."""
        is_half = self.real.dtypes.get(node.outputs[0].removesuffix(UNBIASED)) == np.float16
        return inner.fact_of(node) if is_half else None

    def is_fused_into_clamp(self, name: str) -> bool:
        """Whether a tensor lies between an integer product and the Relu or Clip that runtimes make one kernel with."""
        product, readers = self.graph.producers.get(name), self.graph.readers(name)
        if product is None or product.op not in ops.MATMULS_AND_CONVS or name in self.graph.outputs.values():
            return False
        if len(readers) != 1 or readers[0].op not in ops.CLAMPS or self.chains[readers[0]][0]:
            return False
        clamped, weight = readers[0].outputs[0], self.weights.get(product.inputs[1])
        uses = [chain for node in self.graph.readers(clamped) for read, chain in self.edges(node) if read == clamped]
        chains = [self.chains[product][0], (weight.rounder,) if weight else self.chains[product][1], *uses]
        return bool(uses) and all(chain and isinstance(chain[0], Affine) for chain in chains)

    def output_view(self, name: str) -> CodeView:
        return self.views[self.real.outputs[name]]

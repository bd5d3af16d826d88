"""A float .tflite file as the FP32 side of a comparison, and any .tflite file as a candidate."""

import math
from dataclasses import dataclass
from functools import cached_property

from emulators.recipes import Recipe
from reports.text import count
from tracer.backends.litert.boundary import Ports
from tracer.backends.litert.graph import WEIGHTED, LiteGraph
from tracer.backends.litert.lifting import lift
from tracer.backends.litert.model import LiteModel, LiteStep
from tracer.backends.litert.reading import LiteFile
from tracer.backends.litert.recipes import recipe_setup
from tracer.backends.litert.sessions import LiteSession
from tracer.core.errors import BrokenModel, CannotRun, InputError
from tracer.core.protocols import Model, Runner, Setup, Shapes, Step
from tracer.core.tasks import Head, Structure
from tracer.data import Dataset
from tracer.execution.backend import Reference
from tracer.execution.candidates import Candidate

_HEADS: dict[str, Head] = {
    "FULLY_CONNECTED": "linear",
    "BATCH_MATMUL": "linear",
    "SOFTMAX": "softmax",
    "LOG_SOFTMAX": "softmax",
    "LOGISTIC": "sigmoid",
    "L2_NORMALIZATION": "normalization",
    "TFLite_Detection_PostProcess": "selection",
}
_VIEWS = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")


@dataclass(kw_only=True, eq=False)
class LiteCandidate(Candidate):
    file: LiteFile
    kernels: str
    ports: Ports

    @property
    def significant_bits(self) -> float | None:
        """The file's tensors tell them, without the cost of pairing."""
        rounders = (tensor.rounder for tensor in self.file.graph.tensors.values())
        return min((rounder.significant_bits for rounder in rounders if rounder), default=math.inf)

    def timer(self) -> None:
        """Its time on this machine says little of a phone or a microcontroller."""
        return None


def float_graph(file: LiteFile) -> tuple[LiteGraph, tuple[str, ...]]:
    """Returns the file's graph with its weights in FP32, and a note if it had them in fewer bits."""
    lifted = lift(file.graph)
    tensors = (file.graph.tensors[name] for name in (*file.graph.inputs.values(), *lifted.graph.producers))
    if any(tensor.grid for tensor in tensors if lifted.graph.producers.get(tensor.name)) or lifted.unread:
        raise InputError(
            f"The model ({file.label}) is quantized. Give the float file as the model, and this one as --target."
        )
    read = {name for operator in lifted.graph.operators for name in operator.reads}
    formats = sorted({rounder.label for name, rounder in lifted.stored.items() if name in read})
    note = (
        f"The model holds {count(len(read & lifted.stored.keys()), 'weight')} in {' and '.join(formats)}. "
        "The reference computes in FP32 with those values, so what they have lost is not measured."
    )
    return lifted.graph, (note,) if formats else ()


class LiteReference(Reference):
    def __init__(self, file: LiteFile, graph: LiteGraph, notes: tuple[str, ...], data: Dataset) -> None:
        self.label, self.data, self.file, self.graph, self.notes = file.label, data, file, graph, notes
        is_as_written = graph.has_variables or not any(tensor.rounder for tensor in file.graph.tensors.values())
        self._session = LiteSession(file.graph, file=file) if is_as_written else LiteSession(graph)

    def golden(self) -> Runner:
        return self._golden

    @cached_property
    def _golden(self) -> Runner:
        try:
            self._session.run(self.data.first_batch().feed)
        except CannotRun as error:
            advice = "Check the data. If the file has custom or Flex operators, convert it again with builtin ones."
            raise BrokenModel(f"The model ({self.label}) does not run: {error}. {advice}") from None
        return lambda batch: self._session.run(batch.feed)

    def require_units(self) -> None:
        self.golden()
        if self.graph.has_variables:
            raise InputError(
                f"The model ({self.label}) keeps state in resource variables, so no operator can run by itself. "
                "Convert it with the state as inputs and outputs, or use `tracer check`."
            )

    @cached_property
    def by_operator(self) -> LiteModel:
        self.require_units()
        return LiteModel(self.graph, self.graph.producers)

    def emulating(self, recipe: Recipe) -> tuple[LiteModel, Setup]:
        return self.by_operator, recipe_setup(self.by_operator, recipe)

    def structure(self) -> Structure:
        heads = {}
        for name, tensor in self.graph.outputs.items():
            last = self.graph.producers.get(tensor)
            while last is not None and last.op in _VIEWS:
                last = self.graph.producers.get(last.inputs[0])
            heads[name] = _HEADS.get(last.op if last else "", "other")
        return Structure(heads)

    def count_weights(self) -> int:
        read = {name for operator in self.graph.operators for name in operator.reads}
        tensors = map(self.graph.tensors.__getitem__, read)
        return sum(math.prod(tensor.shape) for tensor in tensors if tensor.content is not None and tensor.is_real)

    def weight_shapes(self, model: Model, step: Step) -> Shapes:
        return weight_shapes(step)

    def as_candidate(self) -> Candidate:
        candidate = LiteCandidate(
            kind="litert",
            label=self.label,
            runtime="",
            data=self.data,
            whole=self.golden(),
            size_bytes=len(self.file.content),
            file=self.file,
            kernels="",
            ports=Ports.own(self.file),
        )
        return candidate


def weight_shapes(step: Step) -> Shapes:
    """Each kernel has first the axis that every position of the operator walks."""
    assert isinstance(step, LiteStep)
    shapes = []
    for operator in step.part.operators:
        for name in operator.reads:
            if (tensor := step.part.graph.tensors[name]).content is not None and tensor.is_real:
                is_turned = (
                    operator.op in ("DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")
                    and name == operator.inputs[WEIGHTED[operator.op][0]]
                )
                shapes.append(tensor.shape[::-1] if is_turned else tensor.shape)
    return shapes

"""Plans for a .tflite target: each is written as a real file, and judged on LiteRT."""

import io
import zipfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from emulators.affine import Affine
from emulators.rounder import Rounder
from reports.records.plan import Footprint
from reports.text import count
from tracer.backends.litert.boundary import Ports
from tracer.backends.litert.candidate import LiteCandidate, weight_shapes
from tracer.backends.litert.graph import WEIGHTED, LiteGraph
from tracer.backends.litert.model import LiteModel, LitePart
from tracer.backends.litert.quantizing import (
    Precision,
    Scheme,
    can_be,
    quantize,
    with_fused_activations,
)
from tracer.backends.litert.reading import LiteFile, read_tflite
from tracer.backends.litert.sessions import LiteSession
from tracer.backends.litert.writing import serialize
from tracer.core.errors import BrokenModel, CannotRun
from tracer.core.protocols import Point, Runner, Shapes, Step
from tracer.planning.backend import PlanBackend, Trial, WrittenModel
from tracer.planning.groups import Fix, Layout

_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
_NOT_TIMED = (
    "No time is given, since time on this machine says little of a phone or a microcontroller. The costs are bytes and "
    "multiply-accumulates. Those that a change moves to int16 are counted as in float."
)


def file_of(graph: LiteGraph, scheme: Scheme, model: LiteFile, label: str) -> LiteFile:
    """Writes a float graph in a scheme, with the model's signature, metadata and packed files. Raises CannotRun."""
    stream = io.BytesIO(serialize(quantize(graph, scheme), model.signature, keeps_metadata=True))
    if zipfile.is_zipfile(io.BytesIO(model.content)):  # label files follow the flatbuffer as an archive
        with zipfile.ZipFile(io.BytesIO(model.content)) as packed, zipfile.ZipFile(stream, "a") as copy:
            for entry in packed.infolist():
                copy.writestr(entry, packed.read(entry))
    try:
        return read_tflite(stream.getvalue(), label, "written model")
    except BrokenModel as error:
        raise CannotRun(error.reason) from None


def count_precisions(graph: LiteGraph) -> Counter[str]:
    """The operators that compute on real numbers, by the type of their result."""
    results = (graph.tensors[one.outputs[0]] for one in graph.operators if one.op not in _CONVERSIONS and one.outputs)
    return Counter(tensor.grid.format.name if tensor.grid else "float" for tensor in results if tensor.is_real)


def _footprint(file: LiteFile, float_mac_share: float = 0) -> Footprint:
    graph = file.graph
    weights = [
        graph.tensors[one.inputs[1]] for one in graph.operators if one.op in WEIGHTED.keys() - {"EMBEDDING_LOOKUP"}
    ]
    integer = sum(weight.grid is not None for weight in weights)
    return Footprint(
        float_mac_share=float_mac_share,
        size_bytes=len(file.content),
        integer_kernels=integer,
        float_kernels=len(weights) - integer,
    )


class LitePlanBackend(PlanBackend):
    """Every changed file is written from the float model, with the roundings that the plan leaves."""

    judged, divisible = "target", True

    def __init__(self, candidate: LiteCandidate, model: LiteFile, draft: Path, all_integer: bool) -> None:
        case = candidate.case
        assert isinstance(case.model, LiteModel)
        self._candidate, self._model, self._draft, self._all_integer = candidate, model, draft, all_integer
        self._parts, self._points = {part.unit.name: part for part in case.model.parts}, case.setup.points
        taps = (tap for unit in case.model.units for tap in unit.outputs)
        self._graph = with_fused_activations(case.model.graph, taps)
        self._has_integer_ports = all_integer or candidate.file.has_integer_ports

    def weight_shapes(self, step: Step) -> Shapes:
        return weight_shapes(step)

    def as_it_is(self) -> Trial:
        return Trial(self._candidate.runner(), self._candidate.size_bytes)

    def footprint(self, float_mac_share: float) -> Footprint:
        return _footprint(self._candidate.file, float_mac_share)

    def _precision(self, part: LitePart, points: Sequence[Point | None]) -> Precision:
        """An operator has one type for all its activations, so the widest that the plan gives any of them decides."""
        was = self._points.get(part.unit.name, ())
        pairs = [(old, new) for old, new in zip(was, points, strict=True) if not old.is_constant]
        static = [new for old, new in pairs if isinstance(old.rounder, Affine)]
        if not any(old.role == "output" for old, _ in pairs) or None in static or not static:
            is_hybrid = any(new and new.rounder.encoding.scaling == "dynamic" for _, new in pairs)
            return "hybrid" if is_hybrid else "float"
        return "int16" if any(point and point.rounder.significant_bits > 8 for point in static) else "int8"

    def _scheme(self, layout: Layout, fixes: Sequence[Fix]) -> Scheme:
        revision = layout.revise(fixes)
        precisions, grids, weights = (
            dict[str, Precision](),
            dict[str, Affine](),
            dict[str, tuple[Rounder, np.ndarray]](),
        )
        for name, part in self._parts.items():
            old = self._points.get(name, ())
            points = revision.points.get(name, old)
            for was, now in zip(old, points, strict=True):
                point = now or was
                if (
                    not point.is_constant
                    and isinstance(point.rounder, Affine)
                    and (point.role == "output" or point.tensor not in grids)
                ):
                    grids[point.tensor] = point.rounder
                elif now is not None and now.role == "weight":
                    weights[now.tensor] = now.rounder, part.rounded(now)
            wanted = "float" if name in revision.in_float else self._precision(part, points)
            operators = [
                self._graph.producers[tensor] for tensor in part.unit.tensors if tensor in self._graph.producers
            ]
            # The tensors between the operators of one unit have no range.
            is_possible = len(set(operators)) == 1 and can_be(self._graph, operators[0], wanted)
            if self._all_integer and wanted != "float" and not is_possible:
                raise CannotRun(f"LiteRT has no {wanted} kernel for {name} ({part.unit.op})")
            precisions |= {operator.outputs[0]: wanted if is_possible else "float" for operator in operators}
        return Scheme(precisions, grids, weights, self._has_integer_ports)

    def _written(self, layout: Layout, fixes: Sequence[Fix]) -> tuple[LiteFile, Runner]:
        if not fixes:
            return self._candidate.file, self._candidate.runner()
        file = file_of(self._graph, self._scheme(layout, fixes), self._model, "the changed model")
        # Without a signature, an output in codes has its tensor's name, which is the model's own.
        runner = Ports.own(file).runner(file, LiteSession(file.graph, self._candidate.kernels, file))
        runner(self._candidate.data.first_batch())  # a kernel that is missing shows only now
        return file, runner

    def trial(self, layout: Layout, fixes: Sequence[Fix]) -> Trial:
        file, runner = self._written(layout, fixes)
        return Trial(runner, len(file.content))

    def write(self, layout: Layout, fixes: Sequence[Fix]) -> WrittenModel:
        file, runner = self._written(layout, fixes)
        self._draft.write_bytes(file.content)
        kinds = ", ".join(f"{number} in {kind}" for kind, number in count_precisions(file.graph).most_common())
        conversions = sum(
            one.op in _CONVERSIONS and file.graph.is_computed(one.inputs[0]) for one in file.graph.operators
        )
        return WrittenModel(
            runner,
            [self._draft],
            footprint=_footprint(file),
            notes=(
                f"The file's operators: {kinds}, with {count(conversions, 'conversion')} between types.",
                _NOT_TIMED,
            ),
            was_tried=True,
        )

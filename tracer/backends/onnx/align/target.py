"""A low-precision ONNX model on ONNX Runtime, behind the Target protocol."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache

import numpy as np

from emulators import arithmetic
from emulators.affine import INT8, Affine, DynamicAffine
from emulators.inner_values import InnerRounder
from tracer.backends.onnx.align.boundary import Boundary
from tracer.backends.onnx.align.cutouts import Cutout
from tracer.backends.onnx.align.folding import folding_overflow
from tracer.backends.onnx.align.lifted import CodeView
from tracer.backends.onnx.align.lifted_runner import LiftedRunner, round_through
from tracer.backends.onnx.align.placement import Counterpart
from tracer.backends.onnx.align.strict import strict_run
from tracer.backends.onnx.graph.graph import Node
from tracer.backends.onnx.graph.ops import op_set
from tracer.backends.onnx.opening.file import OnnxFile
from tracer.backends.onnx.remedies import REMEDIES
from tracer.backends.onnx.runtimes.interpreter import Interpreter
from tracer.backends.onnx.runtimes.protocols import Runtime, Session
from tracer.backends.onnx.runtimes.sessions import CPU
from tracer.core.errors import CannotRun
from tracer.core.protocols import Arrays, Batch, FreeRun, Model, Point, Step, Target, Unit, UnitFacts
from tracer.metrics.comparing import are_equal

_BYTE_PRODUCTS = op_set(
    "ConvInteger DynamicQuantizeMatMul MatMulInteger MatMulIntegerToFloat QGemm QLinearConv QLinearMatMul"
)
_AVOID_SATURATION = (
    "Quantize to 7-bit weights (reduce_range=True), store the weights as uint8 (weight_type=QuantType.QUInt8), "
    "or set the session entry session.x64quantprecision=1."
)
_SATURATION_HINT = (
    "This CPU has no VNNI, so its uint8 by int8 kernels add pairs of products in 16 bits, which saturates. "
    f"{_AVOID_SATURATION}"
)
_SATURATION_RISK = (
    "the int8 weights use all 8 bits, so on an x86 CPU without VNNI the kernel's 16-bit sums can saturate "
    f"(judged from the weights, not measured). {_AVOID_SATURATION}"
)
_FUSED_BLOCKS_HINT = (
    "The optimizer fuses this MatMul into MatMulNBits, which by default also rounds the activations to int8. "
    "Set the session entry session.qdq_matmulnbits_accuracy_level=1 to keep them in FP32."
)


class OnnxTarget(Target):
    runs_whole = has_graph = True
    remedies = REMEDIES

    def __init__(
        self,
        runner: LiftedRunner,
        counterparts: Mapping[str, Counterpart],
        whole: Session,
        boundary: Boundary,
        runtime: Runtime,
        source: OnnxFile | None = None,
    ) -> None:
        self.lifted = runner.lifted
        self.counterparts = counterparts
        self._runner, self._whole, self.boundary, self._runtime = runner, whole, boundary, runtime
        self._source = source
        self.placement, self.compiles = whole.placement, runtime.compiles
        self.skips_roundings = np.dtype(np.float16) in self.lifted.real.dtypes.values() and runtime.widens_fp16
        self.approximates = bool(whole.placement.provider)
        self._saturable: dict[str, bool] = {}
        self._replicas: set[str] = set()
        self._unoptimized: Session | None = None
        self._interpreter = Interpreter(self.lifted.real.opsets)
        self.tensors: dict[CodeView, list[str]] = defaultdict(list)  # the real ones that hold each view
        for name, view in self.lifted.views.items():
            self.tensors[view].append(name)
        self.cutouts = {
            name: Cutout(runner, piece, self.tensors, runtime, self.placement.on_cpu)
            for name, piece in counterparts.items()
        }

    def prepare(self, step: Step) -> None:
        """Makes a unit's session, and sees on this step whether it is the emulation over again.

        Sessions that are made between a batch's large tensors would split the free heap, and double the memory.
        """
        with suppress(CannotRun):  # it is reported when the unit runs
            piece, cutout = self._counterpart(step.unit), self.cutouts[step.unit.name]
            cutout.prepare(step.inputs, self._whole.kernels, self._interpreter)
            if piece.is_replica and cutout.is_plain:
                real, emulated = self.run_unit(step), step.emulate(piece.points or ())
                if all(are_equal(real.get(name), value) for name, value in emulated.items()):
                    self._replicas.add(step.unit.name)

    @property
    def kernels(self) -> Mapping[str, str]:
        """What really runs for each node of the whole target."""
        return self._whole.kernels

    def _counterpart(self, unit: Unit) -> Counterpart:
        if unit.name not in self.counterparts:
            raise CannotRun("the target has no tensor that matches it")
        return self.counterparts[unit.name]

    def run_unit(self, step: Step) -> Arrays:
        self._counterpart(step.unit)
        return self.cutouts[step.unit.name].run(step.inputs, self._whole.kernels, self._interpreter)

    def run_free(self, model: Model, batch: Batch) -> FreeRun:
        return model.follow(batch, self._run_strictly if self.skips_roundings else self.run_unit)

    def _run_strictly(self, step: Step) -> Arrays:
        """This runtime's kernels are FP32 inside, so the emulation stands in where an fp16 kernel would overflow."""
        piece = self._counterpart(step.unit)
        is_exposed = any(isinstance(point.rounder, InnerRounder) for point in piece.points or ())
        if is_exposed and self._runner.leaves_inner_range(piece.nodes, _given(piece, step)):
            return step.emulate(piece.points or ())
        return self.run_unit(step)

    def run_as_written(self, step: Step) -> Arrays:
        piece = self._counterpart(step.unit)
        values = self._runner.run(piece.nodes, _given(piece, step), rounded=True)
        if missing := [name for name in piece.outputs if name not in values]:
            raise CannotRun(f"{missing[0]!r} was not computed")
        return {tap: round_through(values[name], piece.output_chains[name]) for name, tap in piece.outputs.items()}

    def run_end_to_end(self, batch: Batch) -> Arrays:
        return self.boundary.run(self._whole.run, batch)

    def run_unoptimized(self, batch: Batch) -> Arrays:
        if self._source is None:
            return super().run_unoptimized(batch)
        if self._unoptimized is None:
            self._unoptimized = self._runtime.load(self._source.runnable, optimize=False, folder=self._source.folder)
        return self.boundary.run(self._unoptimized.run, batch)

    def run_unfused(self, batch: Batch, units: Sequence[str]) -> Arrays:
        """An optimizer keeps every tensor that is an output of the model."""
        if self._source is None:
            return super().run_unfused(batch, units)
        real = self.lifted.real
        bases = (base for name in units if name in self.counterparts for base in self.counterparts[name].outputs)
        kept = [base for base in bases if base in real.producers and not real.producers[base].guard]
        runnable = self._source.with_outputs(name for name in kept if name not in real.outputs)
        return self.boundary.run(self._runtime.load(runnable, folder=self._source.folder).run, batch)

    def run_without_own_casts(self, batch: Batch) -> Arrays:
        if (run := strict_run(self.lifted.real, rounded=False)) is None:
            return super().run_without_own_casts(batch)
        return self.boundary.run(run, batch)

    def fusion_fault(self, units: Sequence[str]) -> str | None:
        nodes = [node for name in units if name in self.cutouts for node in self.cutouts[name].core]
        return folding_overflow(self.lifted.real, nodes)

    def describe(self, unit: Unit) -> UnitFacts:
        if unit.name not in self.counterparts:
            return UnitFacts()
        piece, cutout = self.counterparts[unit.name], self.cutouts[unit.name]
        core = [node for node in cutout.core if "uantizeLinear" not in node.op and node.op != "Cast"]
        hint = risk = None
        if self.can_saturate(unit.name):
            if cpu_saturates():
                hint = _SATURATION_HINT
            elif any(point.role == "weight" and _is_signed_byte(point) for point in piece.points or ()):
                risk = _SATURATION_RISK
        elif "MatMulNBits" in cutout.kernels and all(node.op != "MatMulNBits" for node in core):
            hint = _FUSED_BLOCKS_HINT
        return UnitFacts(
            kernels=cutout.kernels,
            notes=piece.notes,
            other_kernels=cutout.compare_kernels(self._whole.kernels),
            differences=piece.differences,
            unread=piece.unread,
            runtime_hint=hint,
            risk=risk,
            is_emulation=unit.name in self._replicas,
        )

    def can_saturate(self, name: str) -> bool:
        """Whether its sums of two products can overflow 16 bits, on a CPU without VNNI."""
        cutout = self.cutouts[name]
        kernels = (*cutout.kernels, *(self._whole.kernels.get(node.name) for node in cutout.core))
        if self._runtime.provider != CPU or _BYTE_PRODUCTS.isdisjoint(kernels):
            return False
        if name not in self._saturable:
            points = self.counterparts[name].points or ()
            weights = [point for point in points if point.role == "weight"]
            signed = filter(_is_signed_byte, weights or points)
            self._saturable[name] = any(map(_passes_seven_bits, signed))
        return self._saturable[name]


def _given(piece: Counterpart, step: Step) -> Arrays:
    return {name: step.inputs[tap] for name, tap in piece.inputs.items() if tap in step.inputs}


def _passes_seven_bits(point: Point) -> bool:
    if point.stored is None or not isinstance(point.rounder, Affine):
        return True
    return arithmetic.can_saturate(point.rounder.quantize(point.stored(), np.int16))


def _is_signed_byte(point: Point) -> bool:
    rounder = point.rounder
    return point.role in ("weight", "input") and isinstance(rounder, Affine | DynamicAffine) and rounder.format == INT8


@cache
def cpu_saturates() -> bool:
    """Asks the kernel itself: 255 * 127 twice does not fit in 16 bits."""
    values = {"a": np.full((4, 64), 255, np.uint8), "b": np.full((64, 16), 127, np.int8)}
    product = Interpreter({"": 13}).run_node(Node("probe", "MatMulInteger", ("a", "b"), ("y",)), values)["y"]
    return bool(product[0, 0] != 64 * 255 * 127)

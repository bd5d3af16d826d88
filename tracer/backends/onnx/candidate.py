"""An ONNX file as a candidate: a target that the user gave, one that was built, or the FP32 model on a runtime."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

from tracer.backends.onnx.align.boundary import Boundary
from tracer.backends.onnx.align.fallbacks import fallback_gaps
from tracer.backends.onnx.align.strict import strict_run
from tracer.backends.onnx.align.whole import load_whole
from tracer.backends.onnx.opening.file import OnnxFile
from tracer.backends.onnx.runtimes.protocols import Placement, Runtime, Session
from tracer.core.errors import BrokenModel, CannotRun
from tracer.core.protocols import Batch, Runner
from tracer.execution.candidates import Candidate
from tracer.execution.profiles import Profile
from tracer.execution.timing import Timer


@dataclass(kw_only=True, eq=False)
class OnnxCandidate(Candidate):
    file: OnnxFile
    runs_on: Runtime
    pair: Callable[[], Boundary]
    model: OnnxFile  # whose names its nodes are reported by
    opens_loops: bool = True  # whether its case has the units in the bodies of Loop and Scan
    loaded: Callable[[], Session] | None = None  # gives a default session of its file that is kept in any case
    _placement: Placement = field(default_factory=Placement)  # of its last runner

    @cached_property
    def boundary(self) -> Boundary:
        return self.pair()

    @property
    def runs_whole(self) -> bool:
        return True

    @property
    def gaps(self) -> tuple[str, ...]:
        return (*super().gaps, *(fallback_gaps(self._placement, self.file.graph) if self._placement.on_cpu else ()))

    def runner(self) -> Runner:
        session = load_whole(self.file, self.runs_on, deployed=True)
        self._placement = session.placement
        if self.boundary.lacking:
            raise BrokenModel(f"it lacks the model's output {self.boundary.lacking[0]!r}")
        return partial(self.boundary.run, session.run)

    def strict_runner(self, loses_precision: bool = False) -> Runner | None:
        run = strict_run(self.file.graph, loses_precision) if self.hides_fp16 else None
        return None if run is None else partial(self.boundary.run, run)

    def short_sums_runner(self) -> Runner | None:
        return self.strict_runner(loses_precision=True)

    def timer(self) -> Timer:
        if self.runs_on.is_simulated:
            raise CannotRun("a simulator's time says nothing of the device")
        load = self.loaded or partial(self.runs_on.load, self.file.runnable, folder=self.file.folder, deployed=True)
        return session_timer(load(), self.boundary)

    def release_memory(self) -> None:
        self.runs_on.release_memory()

    def profile(self, batch: Batch) -> Profile:
        names = {**self.model.writers, **{name: name for name in self.model.writers.values()}}
        return self.runs_on.profile(self.file.runnable, self.file.folder, self.boundary.feed(batch), names)


def session_timer(session: Session, boundary: Boundary) -> Timer:
    """The time that it takes to quantize a feed for a model with integer inputs is not the model's."""
    return lambda batch: partial(session.run, boundary.feed(batch))

"""An ONNX file as a candidate: a target that the user gave, one that was built, or the FP32 model on a runtime."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial

from tracer.backends.onnx.align.boundary import Boundary
from tracer.backends.onnx.align.fallbacks import fallback_gaps
from tracer.backends.onnx.align.strict import strict_run
from tracer.backends.onnx.align.whole import load_whole
from tracer.backends.onnx.opening.file import OnnxFile
from tracer.backends.onnx.runtimes.protocols import Placement, Runtime
from tracer.core.errors import BrokenModel
from tracer.core.protocols import Batch, Runner
from tracer.execution.candidates import Candidate
from tracer.execution.profiles import Profile


@dataclass(kw_only=True, eq=False)
class OnnxCandidate(Candidate):
    file: OnnxFile
    runs_on: Runtime
    pair: Callable[[], Boundary]
    model: OnnxFile  # whose names its nodes are reported by
    opens_loops: bool = True  # whether its case has the units in the bodies of Loop and Scan
    _placement: Placement = field(default_factory=Placement)  # of its last runner

    @cached_property
    def boundary(self) -> Boundary:
        return self.pair()

    @property
    def gaps(self) -> tuple[str, ...]:
        return (*super().gaps, *(fallback_gaps(self._placement, self.file.graph) if self._placement.on_cpu else ()))

    def runner(self) -> Runner:
        session = load_whole(self.file, self.runs_on, deployed=True)
        self._placement = session.placement
        if self.boundary.lacking:
            raise BrokenModel(f"it lacks the model's output {self.boundary.lacking[0]!r}")
        return partial(self.boundary.run, session.run)

    def strict_runner(self) -> Runner | None:
        run = strict_run(self.file.graph) if self.hides_fp16 else None
        return None if run is None else partial(self.boundary.run, run)

    @contextmanager
    def timed(self) -> Iterator[Callable[[Batch], Callable[[], object]]]:
        try:
            session = self.runs_on.load(self.file.runnable, folder=self.file.folder, deployed=True)
            yield lambda batch: partial(session.run, self.boundary.feed(batch))
        finally:
            self.runs_on.release_memory()

    def profile(self, batch: Batch) -> Profile:
        names = {**self.model.writers, **{name: name for name in self.model.writers.values()}}
        return self.runs_on.profile(self.file.runnable, self.file.folder, self.boundary.feed(batch), names)

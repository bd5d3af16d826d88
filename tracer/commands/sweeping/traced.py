"""Whole runs of what is no ONNX file: an emulated recipe, a PyTorch module, a callback or a dump."""

import contextlib
from collections.abc import Iterator

from tracer.backends.device.callback import SKIPPED, CallbackTarget
from tracer.commands.sweeping.bench import Failure, Pair
from tracer.core.case import Case
from tracer.core.errors import CannotRun
from tracer.core.progress import Progress
from tracer.core.protocols import Arrays, Batch, Step


def case_pairs(case: Case, batch_size: int, name: str, progress: Progress) -> Iterator[Pair]:
    groups = case.data.split(range(len(case.data)), batch_size)
    for done, group in enumerate(groups):
        progress(f"running {name}", done, len(groups))
        try:
            yield (group, *_run_both(case, case.data.load(group)))
        except CannotRun as error:
            raise Failure("run", f"on sample {group[0]} or its batch, {error}") from None


def _run_both(case: Case, batch: Batch) -> tuple[Arrays, Arrays]:
    model, target, points = case.model, case.setup.target, case.setup.points
    if target is not None and target.runs_whole:
        return model.golden(batch, lambda step: None), target.run_untouched(batch)
    failures: list[Failure] = []

    def call_back(step: Step) -> Arrays:
        """A trace lets FP32 stand in for a unit that crashes. A gate must not pass on that."""
        assert target is not None
        try:
            return target.run_unit(step)
        except CannotRun as error:
            if str(error) != SKIPPED:
                failures.append(Failure("run", error, step.unit.name))
            raise

    if target is None:
        free = model.follow(batch, lambda step: step.emulate(points.get(step.unit.name, ())))
    elif isinstance(target, CallbackTarget):
        free = model.follow(batch, call_back)
    else:
        free = target.run_free(model, batch)

    def visit(step: Step) -> None:
        with contextlib.suppress(CannotRun):
            free.taps(step)

    golden, got = model.golden(batch, visit), free.outputs()
    if failures:
        raise failures[0]
    return golden, got

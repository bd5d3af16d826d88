"""Several setups of one model in one run. They share the golden pass, and those with one recipe its emulation."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from reports.records.provenance import Provenance
from reports.records.trace import TraceReport
from tracer.analysis.blocks import choose_blocks
from tracer.analysis.measure import Measurement, measure_jobs, measure_setups
from tracer.analysis.shape_probe import probe_shapes
from tracer.analysis.tracing import Options, explain
from tracer.analysis.trials import Key, Trial, TrialRunner
from tracer.core.case import Case
from tracer.core.progress import Progress
from tracer.execution.workers import Threads, Workers
from tracer.metrics.outputs import Scores

Known = dict[tuple[Trial, tuple[int, ...]], Scores]


def trace_together(
    cases: Sequence[tuple[Case, Provenance]], options: Sequence[Options], progress: Progress | None
) -> list[TraceReport]:
    """An ONNX target cuts the model into units of its own, and so has a golden pass of its own."""
    families: dict[tuple[int, int], list[int]] = defaultdict(list)
    for position, (case, _) in enumerate(cases):
        families[id(case.model), id(case.data)].append(position)
    reports = {}
    for members in families.values():
        members.sort(key=lambda position: id(cases[position][0].setup.points))  # a step keeps its last emulation
        first, chosen = cases[members[0]][0], options[members[0]]
        workers, blocks = Threads(first, progress), choose_blocks(first.model.units, chosen.blocks)
        (shape_probe,) = workers.map("First look", probe_shapes, first.data.split([0], 1))
        size = chosen.batch_size or shape_probe.batch_size
        jobs = measure_jobs(first.data, shape_probe, size)
        totals = [Measurement() for _ in members]
        task = partial(measure_setups, [cases[position][0].setup for position in members])
        for measurements in workers.map("Measuring units", task, jobs):
            totals = [total + measurement for total, measurement in zip(totals, measurements, strict=True)]
        known: dict[int, Known] = defaultdict(dict)
        for position, measurement in zip(members, totals, strict=True):
            case, provenance = cases[position]
            lab = _SharingRunner(case, Threads(case, progress), size, known[id(case.setup.points)])
            reports[position] = explain(lab, shape_probe, measurement, blocks, chosen, provenance)
    return [reports[position] for position in range(len(cases))]


class _SharingRunner(TrialRunner):
    """A trial in which the target has no part is run once for each recipe."""

    def __init__(self, case: Case, workers: Workers, batch_size: int, known: Known) -> None:
        super().__init__(case, workers, batch_size)
        self._known = known

    def run(self, stage: str, trials: Mapping[Key, Trial], samples: Sequence[int]) -> dict[Key, Scores]:
        chosen = tuple(samples)
        old = {key: self._known[trial, chosen] for key, trial in trials.items() if (trial, chosen) in self._known}
        new = super().run(stage, {key: trial for key, trial in trials.items() if key not in old}, samples)
        for key, harm in new.items():
            if not any(loss.departure for loss in trials[key]):
                self._known[trials[key], chosen] = harm
        return old | new

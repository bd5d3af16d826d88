"""What a plan may change in one low-precision model, what each change costs, and how its sensitivity is asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from reports.records.plan import Change
from tracer.analysis.estimates import usual_batch_size
from tracer.analysis.shape_probe import probe_shapes
from tracer.analysis.trials import TrialRunner
from tracer.core.case import Case
from tracer.core.progress import Progress
from tracer.data import Dataset
from tracer.execution.workers import Threads
from tracer.planning.arguments import PlanOptions
from tracer.planning.backend import EditableTarget
from tracer.planning.costs import Costs, measure_sizes
from tracer.planning.estimates import FixEstimates
from tracer.planning.groups import Fix, Layout, Plan, QuantizerGroup
from tracer.planning.pins import matching_units
from tracer.planning.trials import DataSplit, Outcome


class Sensitivity(Protocol):
    """How much each part of a model hurts, and which fixes there are for it."""

    @property
    def pinned(self) -> Plan:
        """The fixes that the user has asked for."""

    @property
    def impacts(self) -> Mapping[QuantizerGroup, float]: ...

    def measure(self, outcome: Outcome) -> tuple[list[Fix], FixEstimates] | None:
        """Returns the fixes on offer and their estimates, or None if this outcome holds nothing new to learn."""

    def changes(self, plan: Plan, as_it_is: Outcome, with_reasons: bool) -> Sequence[Change]: ...


class SearchSpace:
    def __init__(
        self, target: EditableTarget, options: PlanOptions, split: DataSplit, tick: Progress, ratio: float | None
    ) -> None:
        """`ratio` is the model's time over FP32's, before any change."""
        self.target, self.options, self.split, self.tick = target, options, split, tick
        case, backend = self.case, self.backend = target.case, target.backend
        self.layout = Layout(case.model.units, case.setup.points, backend.divisible)
        self._positions = {unit.name: at for at, unit in enumerate(case.model.units)}
        self.low = matching_units(case.model.units, options.keep_low, "--keep-low")
        self.kept = matching_units(case.model.units, options.keep, "--keep")
        probe, is_timed = case.data.split([0], 1)[0], options.cost == "latency"
        (self.shape_probe,) = Threads(case, tick).map("First look", probe_shapes, [probe])
        batch = split.search[0] if is_timed else probe
        sizes = measure_sizes(case, batch, backend.weight_shapes, runs=3 if is_timed else 1)
        self.costs = Costs(self.layout, sizes, options.cost, ratio)
        self.macs_per_sample = self.costs.macs / len(batch)
        self.groups = [
            one for unit in self._positions if not backend.obstacle(unit) for one in self.layout.groups[unit]
        ]
        # The impacts get a case of their own, which holds no held-out sample at all.
        self.samples = [sample for batch in split.search for sample in batch]
        assert isinstance(case.data, Dataset)
        self.searched = replace(case, data=case.data.subset(self.samples))

    def runner_for(self, case: Case) -> TrialRunner:
        return TrialRunner(case, Threads(case, self.tick), case.batch_size or usual_batch_size(case, self.shape_probe))

    def in_order(self, plan: Plan) -> list[Fix]:
        groups = self.layout.groups
        return sorted(plan, key=lambda fix: (self._positions[fix.group.unit], groups[fix.group.unit].index(fix.group)))

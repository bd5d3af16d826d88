"""Sensitivity for bit allocation, where a fix gives a layer's weights another width that its backend offers."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from reports.records.plan import Change
from tracer.analysis import thresholds
from tracer.analysis.estimates import Option, estimate_kl, token_output
from tracer.analysis.trials import Perturbation
from tracer.core.case import Case
from tracer.core.errors import InputError
from tracer.core.protocols import Arrays, Point, Step
from tracer.metrics.output_scores import size_at
from tracer.planning.estimates import FixEstimates
from tracer.planning.groups import Fix, Layer, Plan, QuantizerGroup, Width
from tracer.planning.space import SearchSpace
from tracer.planning.trials import Outcome


class WidthSensitivity:
    """It comes from gradients for a language model, and from a run of each width for any other."""

    def __init__(self, space: SearchSpace) -> None:
        self._space, self._layers, self._runner = space, space.backend.layers, space.runner_for(space.searched)
        self._sizes, self._is_estimated, self.pinned = dict[Width, float](), False, self._pins()

    def _group(self, layer: Layer) -> QuantizerGroup:
        return self._space.layout.groups[layer.units[0]][0]

    def _fix(self, layer: Layer, width: Width) -> Fix:
        return Fix(self._group(layer), "bits", layer=layer, width=width)

    def _pins(self) -> Plan:
        """A layer that is kept gets its widest form."""
        kept = set(self._space.kept)
        layers = [layer for layer in self._layers if not kept.isdisjoint(layer.units)]
        if both := [unit for layer in layers for unit in layer.units if unit in self._space.low]:
            raise InputError(f"--keep and --keep-low both match {both[0]!r}, or layers that share its width.")
        widest = {layer: max(layer.widths, key=lambda width: width.size_bytes) for layer in layers}
        return frozenset(self._fix(layer, width) for layer, width in widest.items() if width is not layer.widths[0])

    @property
    def impacts(self) -> dict[QuantizerGroup, float]:
        return {self._group(layer): self._sizes.get(layer.widths[0], 0.0) for layer in self._layers}

    def measure(self, outcome: Outcome) -> tuple[list[Fix], FixEstimates] | None:
        if self._sizes:
            return None
        widths = [width for layer in self._layers for width in layer.widths]
        self._sizes = self._by_gradients(widths, outcome)
        self._is_estimated = bool(self._sizes)
        self._sizes |= self._by_runs([width for width in widths if width not in self._sizes])
        settled = {*self._space.low, *(fix.group.unit for fix in self.pinned)}
        free = [layer for layer in self._layers if settled.isdisjoint(layer.units)]
        fixes = [self._fix(layer, width) for layer in free for width in layer.widths[1:]]
        leftovers = {fix: self._sizes[fix.width] for fix in (*fixes, *self.pinned) if fix.width}
        return fixes, FixEstimates(self.impacts, leftovers)

    def _by_gradients(self, widths: Sequence[Width], outcome: Outcome) -> dict[Width, float]:
        case = self._runner.case
        if (name := token_output(case)) is None:
            return {}
        if given := {width: size_at(width.kl, case.tasks.of(name)) for width in widths if width.kl is not None}:
            return given
        if name not in outcome.scores.outputs:
            return {}
        output = outcome.scores.outputs[name]
        tokens = output.total("decisions") / len(output.rows) or 1
        samples = range(min(math.ceil(thresholds.ALLOCATION_TOKENS / tokens), len(case.data)))
        options: dict[tuple[Width, str], Option] = {
            (width, unit): (unit, partial(_emulated, points))
            for width in widths
            for unit, points in width.points.items()
        }
        found = estimate_kl(self._runner, options, samples)
        judged = (width for width in widths if all((width, unit) in found for unit in width.points))
        return {
            width: size_at(sum(found[width, unit] for unit in width.points), case.tasks.of(name)) for width in judged
        }

    def _by_runs(self, widths: Sequence[Width]) -> dict[Width, float]:
        points: dict[str, list[Point]] = {}
        trials: dict[Width, tuple[Perturbation, ...]] = {}
        for width in filter(lambda width: width.points, widths):
            for unit, own in width.points.items():
                start = len(points.setdefault(unit, []))
                points[unit] += own
                trials[width] = (*trials.get(width, ()), Perturbation(unit, tuple(range(start, len(points[unit])))))
        case = replace(self._runner.case, setup=replace(self._runner.case.setup, points=points))
        samples = range(min(thresholds.ALLOCATION_SAMPLES, len(case.data)))
        scored = self._space.runner_for(case).run("Impact of each width", trials, samples)
        return {width: self._space.split.error(scored[width]) if width in scored else 0.0 for width in widths}

    def changes(self, plan: Plan, as_it_is: Outcome, with_reasons: bool) -> Sequence[Change]:
        return [self._change(fix, fix in self.pinned) for fix in self._space.in_order(plan)]

    def _change(self, fix: Fix, is_pinned: bool) -> Change:
        assert fix.layer is not None and fix.width is not None
        unit, others = self._space.layout.units[fix.group.unit], fix.layer.units[1:]
        return Change(
            unit=unit.name,
            op=unit.op,
            nodes=fix.layer.units,
            part="operation",
            remedy="bits",
            format=fix.width.name,
            pinned=is_pinned,
            reason="pinned" if is_pinned else _shared_with(others) if others else "",
            impact=self._sizes.get(fix.layer.widths[0]),
            impact_estimated=self._is_estimated,
            mac_share=0.0,
            added_bytes=self._space.costs.price(fix).added_bytes,
        )


def _shared_with(units: Collection[str]) -> str:
    names = list(dict.fromkeys(unit.rpartition(".")[2] for unit in units))
    return f"with {', '.join(names[:4])}{' and more' if len(units) > 4 else ''}"


def _emulated(points: Sequence[Point], _: Case, step: Step) -> Arrays:
    return step.emulate(points)

"""Does a rounding do its harm by changing a decision? Run it twice: deciding freely, and with FP32's decisions.

A unit decides if it makes indices or a mask from floats, whatever its name: a comparison, a TopK, a router.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tracer.analysis.trials import Perturbation, TrialRunner, perturb
from tracer.core.case import Case
from tracer.core.protocols import Arrays, Step, Unit
from tracer.metrics.outputs import GoldenOutputs, Scorer
from tracer.metrics.scores import Scores


@dataclass(frozen=True)
class Flips:
    unit: Unit  # the first that decides otherwise
    share: float  # of its decisions
    is_own: bool  # it is the unit that rounds
    free: float  # the error at the outputs
    pinned: float  # the same with every decision as FP32 makes it


def find_flips(
    runner: TrialRunner, perturbations: Mapping[str, Perturbation], samples: Sequence[int]
) -> dict[str, Flips]:
    """Of the perturbations that change any decision."""
    totals: dict[str, _Outcome] = defaultdict(_Outcome)
    jobs = [
        (batch, [perturbations[name] for name in sorted(perturbations, key=runner.positions.__getitem__)])
        for batch in runner.batches(samples)
    ]
    for outcomes in runner.workers.map("Decisions", _try_batch, jobs if perturbations else []):
        for name, outcome in outcomes.items():
            totals[name].add(outcome)
    found = {}
    for name, total in totals.items():
        if unit := next((unit for unit in runner.case.model.units if total.flipped[unit.name]), None):
            share = total.flipped[unit.name] / total.made[unit.name]
            found[name] = Flips(unit, share, unit.name == name, total.free.size, total.pinned.size)
    return found


class _Outcome:
    def __init__(self) -> None:
        self.flipped: Counter[str] = Counter()  # decisions, by unit
        self.made: Counter[str] = Counter()
        self.free, self.pinned = Scores(), Scores()

    def add(self, other: "_Outcome") -> None:
        self.flipped += other.flipped
        self.made += other.made
        self.free, self.pinned = self.free + other.free, self.pinned + other.pinned


def decisions_of(step: Step) -> dict[str, np.ndarray]:
    """Returns the indices and masks that a unit makes from floats."""
    made = _of_kinds(step.outputs, "biu")
    return made if made and step.unit.op not in ("Shape", "Size") and _of_kinds(step.inputs, "f") else {}


def _of_kinds(taps: Arrays, kinds: str) -> dict[str, np.ndarray]:
    return {name: value for name, value in taps.items() if isinstance(value, np.ndarray) and value.dtype.kind in kinds}


def _try_batch(case: Case, job: tuple[tuple[int, ...], Sequence[Perturbation]]) -> dict[str, _Outcome]:
    samples, perturbations = job
    batch = case.data.load(samples)
    golden: dict[str, list[Arrays]] = defaultdict(list)  # for each call, since a unit in a loop has several

    def visit(step: Step) -> None:
        if made := decisions_of(step):
            golden[step.unit.name].append(made)

    judge = GoldenOutputs(case.model.golden(batch, visit), batch, Scorer(case.tasks))
    positions = {unit.name: position for position, unit in enumerate(case.model.units)}

    def run(perturbation: Perturbation, deciders: Sequence[str], settle: Callable[..., Arrays]) -> Scores:
        calls = {name: iter(golden[name]) for name in deciders}

        def compute(step: Step) -> Arrays:
            name = step.unit.name
            outputs = perturb(case.setup, perturbation, step) if name == perturbation.unit else step.outputs
            made = next(calls[name], {}) if name in calls else {}
            alike = {tap: value for tap, value in made.items() if np.shape(outputs.get(tap, ())) == value.shape}
            return {**outputs, **settle(name, outputs, alike)}

        change = dict.fromkeys([perturbation.unit, *deciders], compute)
        return judge.judge(next(case.model.resume(batch, [change])))

    outcomes = {}
    for perturbation in perturbations:
        if deciders := [name for name in golden if positions[name] >= positions[perturbation.unit]]:
            outcome = outcomes[perturbation.unit] = _Outcome()
            outcome.free = outcome.pinned = run(perturbation, deciders, partial(_count, outcome))
            if outcome.flipped.total():
                outcome.pinned = run(perturbation, deciders, lambda _, __, made: made)
    return outcomes


def _count(outcome: _Outcome, unit: str, outputs: Arrays, made: Arrays) -> Arrays:
    for tap, value in made.items():
        outcome.flipped[unit] += int(np.count_nonzero(outputs[tap] != value))
        outcome.made[unit] += value.size
    return {}

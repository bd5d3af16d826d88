"""Blocks: the units under one name prefix or module, teacher-forced as a whole."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

import numpy as np

from tracer.analysis import thresholds
from tracer.analysis.trials import TrialRunner, emulate_fully
from tracer.core.case import Case
from tracer.core.errors import CannotRun, InputError
from tracer.core.protocols import Arrays, Step, Unit
from tracer.execution.candidates import golden_outputs
from tracer.metrics.comparing import GoldenTensor
from tracer.metrics.outputs import GoldenOutputs, Scorer
from tracer.metrics.scores import Scores
from tracer.metrics.stats import Sums, joined, total

Blocks = Mapping[str, Sequence[str]]  # unit names, in execution order


@dataclass(frozen=True)
class BlockTally:
    emulated: Sums | None
    target: Sums | None
    target_vs_emulated: Sums | None
    scores: Scores

    def __add__(self, other: "BlockTally") -> "BlockTally":
        return BlockTally(
            joined(self.emulated, other.emulated),
            joined(self.target, other.target),
            joined(self.target_vs_emulated, other.target_vs_emulated),
            self.scores + other.scores,
        )


def choose_blocks(units: Sequence[Unit], patterns: Sequence[str], depth: int | None = None) -> Blocks:
    """The scopes that match a pattern or lie at the depth, or else the outermost that are not most of the model."""
    if depth is not None:
        scopes = [unit.scope for unit in units]
        if depth > (deepest := max(map(len, scopes))):
            raise InputError(f"The depth is {depth}, but the model's blocks are nested only {deepest} deep. Give less.")
        patterns = tuple(dict.fromkeys(scope[depth - 1] for scope in scopes if len(scope) >= depth))
    members = defaultdict(list)
    for unit in units:
        for scope in unit.scope:
            members[scope].append(unit.name)

    def is_block(scope: str) -> bool:
        if patterns:
            return any(scope_matches(scope, pattern) for pattern in patterns)
        return 1 < len(members[scope]) <= thresholds.BLOCK_SHARE * len(units)

    for pattern in patterns:
        if not any(scope_matches(scope, pattern) for scope in members):
            known = ", ".join(list(choose_blocks(units, ()))[:6]) or "none, since its nodes have no name prefixes"
            raise InputError(f"No block matches {pattern!r}. The model's blocks include: {known}.")
    chosen = (next(filter(is_block, unit.scope), None) for unit in units)
    return {scope: members[scope] for scope in chosen if scope is not None}


def leading_blocks(blocks: Blocks, ranks: Mapping[str, int]) -> Blocks:
    """Those with the first units. Running each of very many to the outputs takes time in the square of their number."""
    leaders = set(sorted(blocks, key=lambda name: min(ranks[unit] for unit in blocks[name]))[: thresholds.MOST_BLOCKS])
    return {name: members for name, members in blocks.items() if name in leaders}


def scope_matches(scope: str, pattern: str) -> bool:
    return scope == pattern or any(fnmatchcase(scope, start + pattern.rstrip("/")) for start in ("", "*/", "*."))


def exits(units: Sequence[Unit], members: Sequence[str]) -> dict[str, str]:
    """The taps that leave a block, each with its unit."""
    inside = set(members)
    read_inside = {name for unit in units if unit.name in inside for name in unit.inputs}
    read_outside = {name for unit in units if unit.name not in inside for name in unit.inputs}
    taps = ((name, unit.name) for unit in units if unit.name in inside for name in unit.outputs)
    return {name: unit for name, unit in taps if name in read_outside or name not in read_inside}


def measure_blocks(runner: TrialRunner, blocks: Blocks, samples: Sequence[int]) -> dict[str, BlockTally]:
    tallies: dict[str, BlockTally] = {}
    jobs = [(batch, {name: blocks[name] for name in hand}) for batch, hand in runner.deal(list(blocks), samples)]
    for results in runner.workers.map("Blocks", _measure_batch, jobs):
        tallies |= {name: joined(tallies.get(name), tally) for name, tally in results.items()}
    return {name: tallies[name] for name in blocks}


class _Recorder:
    """Runs a block's units in some way, and keeps the float taps that leave it."""

    def __init__(self, taps: Mapping[str, str], run: Callable[[Step], Arrays], stop_after: str | None = None) -> None:
        self.taps: dict[str, np.ndarray] = {}
        self.has_run = False
        self._wanted, self._run, self._stop_after = taps, run, stop_after

    def __call__(self, step: Step) -> Arrays:
        try:
            outputs = self._run(step)
            self.has_run = True
        except CannotRun:
            outputs = step.outputs
        for name, value in outputs.items():
            if name in self._wanted and isinstance(value, np.ndarray) and value.dtype.kind == "f":
                self.taps[name] = value
        if step.unit.name == self._stop_after:
            raise CannotRun("the rest is not needed")
        return outputs


class _BlockRuns(NamedTuple):
    golden: _Recorder
    emulated: _Recorder
    target: _Recorder | None


def _measure_batch(case: Case, job: tuple[tuple[int, ...], Blocks]) -> dict[str, BlockTally]:
    """Blocks come in execution order, so each one's runs are sorted by their first unit, as `resume` asks."""
    samples, blocks = job
    batch, points, target, units = case.data.load(samples), case.setup.points, case.setup.target, case.model.units
    judge = GoldenOutputs(golden_outputs(case, batch), batch, Scorer(case.tasks))
    runs: dict[str, _BlockRuns] = {}
    changes: list[tuple[_Recorder, Sequence[str]]] = []
    for name, members in blocks.items():
        leaving, last = exits(units, members), members[-1]
        runs[name] = _BlockRuns(
            _Recorder(leaving, lambda step: step.outputs, last),
            _Recorder(leaving, partial(emulate_fully, case.setup), last if target else None),
            _Recorder(leaving, target.run_unit) if target else None,
        )
        changes += [(recorder, members) for recorder in runs[name] if recorder]
    results = case.model.resume(batch, [dict.fromkeys(members, recorder) for recorder, members in changes])
    scores = {recorder: judge.judge(result) for (recorder, _), result in zip(changes, results, strict=True)}
    axes = {name: unit.channel_axis for unit in units for name in unit.outputs}

    def compare(expected: _Recorder | None, got: _Recorder | None) -> Sums | None:
        if expected is None or got is None or not got.has_run:
            return None
        shared = [name for name in got.taps if name in expected.taps]
        parts = [GoldenTensor(expected.taps[name], samples, 0, axes[name]).compare(got.taps[name]) for name in shared]
        return total(parts) if parts else None

    tallies = {}
    for name, (golden, emulation, real) in runs.items():
        emulated = emulation if all(member in points for member in blocks[name]) else None
        sums = compare(golden, emulated), compare(golden, real), compare(emulated, real)
        tallies[name] = BlockTally(*sums, scores[real or emulation])
    return tallies

"""Runs candidate models on the data. One part of it is set aside, for the proof alone."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tracer.analysis.shape_probe import unusable_data
from tracer.core.case import Case
from tracer.core.errors import CannotRun
from tracer.core.protocols import Arrays, Batch
from tracer.execution.workers import Workers
from tracer.metrics.goals import Goal, judged_outputs, standing
from tracer.metrics.outputs import as_array
from tracer.metrics.scores import RowScores, Scorer
from tracer.planning import margins
from tracer.planning.groups import Fix

Runner = Callable[[Batch], Arrays]
Samples = tuple[int, ...]

_FEWEST_BATCHES = 32
_MOST_SEARCH_SAMPLES = 2048
_GOLDEN_BYTES = 2**30
# A plan that is this far off on the first quarter of the samples gets no more.
_HOPELESS, _FEWEST_TO_GIVE_UP = 5, 16


@dataclass(frozen=True)
class Outcome:
    scores: RowScores
    budget_used: float  # 1 or less where the goals hold with their margin
    error: float  # the largest rel-L2 of an output that a goal is about
    worst_first: Samples
    is_count: bool = False  # the strain comes from counting flips
    refused: frozenset[Fix] = frozenset()  # the fixes for which no model could be made
    thin_budget_used: float = math.inf  # the same with the thinnest margin


class Bench:
    def __init__(
        self, case: Case, workers: Workers, goals: Sequence[Goal], scorer: Scorer, batch_size: int, baseline: Runner
    ) -> None:
        self._case, self._workers, self.goals, self._scorer = case, workers, goals, scorer
        self._golden: dict[Samples, Arrays] = {}
        self._room, self._lock = _GOLDEN_BYTES, threading.Lock()
        self._is_stressed = any(goal.measure in margins.DECISIONS for goal in goals)
        batches = self._shuffled_batches(batch_size)
        # A goal that fits no output should fail now, and not after the whole data.
        golden = self.golden_of(case.data.load(batches[0]))
        flawless = scorer.score(batches[0], golden, golden)
        for goal in goals:
            if goal.measure not in ("pcc", "cosine"):
                standing(goal, flawless)
        self._before = dict(zip(batches, self._run("The target as it is", baseline, batches), strict=True))
        self.search, self.holdout = self._split(batches)
        self.unseen = sum(map(len, self.holdout))
        self._fp32 = self.flawless(batches)
        self.allowances = {goal: margins.allowance(goal, self._fp32) for goal in goals}

    def _shuffled_batches(self, batch_size: int) -> list[Samples]:
        """Data is often sorted by class or length."""
        data = self._case.data
        order = np.random.default_rng(0).permutation(len(data)).tolist()
        return data.split(order, max(1, min(batch_size, len(data) // _FEWEST_BATCHES)))

    def flawless(self, batches: Sequence[Samples]) -> RowScores:
        """FP32's own figures. They come with any run that reached its outputs in good order."""
        scores = self.before(batches)
        if scores.failure or any(output.broken for output in scores.outputs.values()):
            return self.score("FP32", self.golden_of, batches)
        return scores

    def _split(self, batches: Sequence[Samples]) -> tuple[list[Samples], list[Samples]]:
        """Batches that the target gets about equally wrong are dealt to either side, so that a rare fault shows in
        both. The very worst goes to the search, or it could not be mended.
        """
        ranked = sorted(batches, key=lambda batch: -self._error(self._before[batch][1.0], everywhere=True))
        stride = max(2, math.ceil(len(self._case.data) / _MOST_SEARCH_SAMPLES))
        generator = np.random.default_rng(0)
        groups = [ranked[start : start + stride] for start in range(0, len(ranked), stride)]
        chosen = {group[generator.integers(len(group)) if at else 0] for at, group in enumerate(groups)}
        return [batch for batch in batches if batch in chosen], [batch for batch in batches if batch not in chosen]

    def before(self, batches: Sequence[Samples]) -> RowScores:
        return sum((self._before[batch][1.0] for batch in batches), RowScores())

    def baseline(self) -> Outcome:
        return self._outcome([self._before[batch] for batch in self.search])

    def try_out(self, stage: str, runner: Runner, may_give_up: bool) -> Outcome:
        first = self.search[: len(self.search) // 4]
        first = first if may_give_up and sum(map(len, first)) >= _FEWEST_TO_GIVE_UP else []
        results = self._run(stage, runner, first)
        if first and (early := self._outcome(results)).thin_budget_used > _HOPELESS:
            return early
        return self._outcome(results + self._run(stage, runner, self.search[len(first) :]))

    def score(self, stage: str, runner: Runner, batches: Sequence[Samples]) -> RowScores:
        return sum((result[1.0] for result in self._run(stage, runner, batches, stress=False)), RowScores())

    def golden_of(self, batch: Batch) -> Arrays:
        if batch.samples in self._golden:
            return self._golden[batch.samples]
        golden = next(self._case.model.resume(batch, [{}]))
        if isinstance(golden, CannotRun):
            raise unusable_data(batch.samples, golden)
        with self._lock:
            self._room -= sum(getattr(value, "nbytes", 0) for value in golden.values())
            if self._room >= 0:
                self._golden[batch.samples] = golden
        return golden

    def _run(
        self, stage: str, runner: Runner, batches: Sequence[Samples], stress: bool = True
    ) -> list[Mapping[float, RowScores]]:
        def task(case: Case, samples: Samples) -> Mapping[float, RowScores]:
            batch = case.data.load(samples)
            golden = self.golden_of(batch)
            try:
                got = runner(batch)
            except CannotRun as error:
                return {1.0: RowScores(samples, failure=str(error))}
            results = {1.0: self._scorer.score(samples, golden, got)}
            for size in margins.STRESSES if stress and self._is_stressed else ():
                stressed = _stressed(golden, got, size)
                results[size] = Scorer().score(samples, {name: golden[name] for name in stressed}, stressed)
            return results

        return list(self._workers.map(stage, task, batches))

    def _outcome(self, results: Sequence[Mapping[float, RowScores]]) -> Outcome:
        scores = sum((result[1.0] for result in results), RowScores())
        stressed = {
            size: sum((result.get(size, RowScores()) for result in results), RowScores()) for size in margins.STRESSES
        }
        budget_used, is_count = max(
            (
                margins.budget_used(goal, allowed, scores, stressed, self.unseen, False),
                goal.measure in margins.DECISIONS,
            )
            for goal, allowed in self.allowances.items()
        )
        thin = max(margins.budget_used(*pair, scores, stressed, self.unseen, True) for pair in self.allowances.items())
        errors = [entry for result in results for entry in _sample_errors(result[1.0])]
        worst_first = tuple(sample for _, sample in sorted(errors, key=lambda entry: -entry[0]))
        return Outcome(scores, budget_used, self._error(scores), worst_first, is_count, thin_budget_used=thin)

    @property
    def watched(self) -> set[str]:
        """The outputs that a goal is about."""
        names = {name for goal in self.goals for name in judged_outputs(goal, self._fp32)}
        return set(self._fp32.outputs) if None in names else set(filter(None, names))

    def _error(self, scores: RowScores, everywhere: bool = False) -> float:
        errors = [scores.figure("rel_l2", name) for name in (scores.outputs if everywhere else self.watched)]
        return math.inf if scores.failure or any(map(math.isnan, errors)) else max(errors, default=0.0)


def _stressed(golden: Arrays, got: Arrays, size: float) -> Arrays:
    stressed = {}
    for name, value in golden.items():
        expected, ours = as_array(value), as_array(got.get(name))
        if expected is not None and ours is not None and expected.dtype.kind == "f" and expected.shape == ours.shape:
            with np.errstate(all="ignore"):
                stressed[name] = np.where(ours == expected, expected, expected + size * (ours.astype(float) - expected))
    return stressed


def _sample_errors(scores: RowScores) -> list[tuple[float, int]]:
    errors = np.full(len(scores.samples), math.inf if scores.failure else 0.0)
    for output in scores.outputs.values():
        rows = output.rows
        power = rows["spread_ref"] + rows["count"] * rows["mean_ref"] ** 2
        is_broken = (rows["nan"] + rows["inf"] > 0) | bool(output.mismatch)
        errors = np.maximum(errors, np.where(is_broken, math.inf, rows["error"] / np.maximum(power, 1e-300)))
    return list(zip(errors.tolist(), scores.samples, strict=True))

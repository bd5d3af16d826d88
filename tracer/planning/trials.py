"""Runs candidate models on the data. One part of it is set aside, for the proof alone."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tracer.core.protocols import Arrays, Batch, Runner
from tracer.core.tasks import Task
from tracer.execution.evaluator import Evaluator, Samples
from tracer.metrics.comparing import as_array
from tracer.metrics.goals import Goal, judged_outputs, standing
from tracer.metrics.outputs import GoldenOutputs, Scorer
from tracer.metrics.scores import Scores
from tracer.planning import margins
from tracer.planning.groups import Fix

_POOLED = ("rel_l2", "pcc", "cosine", "max_abs", "mean_abs")
_FEWEST_BATCHES = 32
_MOST_SEARCH_SAMPLES = 2048
# A plan that is this far off on the first quarter of the samples gets no more.
_HOPELESS, _FEWEST_TO_GIVE_UP = 5, 16


@dataclass(frozen=True)
class Outcome:
    scores: Scores
    budget_used: float  # 1 or less where the goals hold with their margin
    error: float  # the largest of an output that a goal is about
    worst_first: Samples
    is_count: bool = False  # the budget used comes from counting flips
    refused: frozenset[Fix] = frozenset()  # the fixes for which no model could be made
    margin: float = 1.0  # the budget used would be so many times smaller with the thinnest margin
    size_bytes: int | None = None  # of the model that was written for it
    is_optimizer_fault: bool = False  # it holds in strict fp16, and these are its scores in a default session


class DataSplit:
    def __init__(
        self,
        evaluator: Evaluator,
        goals: Sequence[Goal],
        batch_size: int,
        baseline: Runner,
        keeps_batches: bool,
        seen: Sequence[int] = (),
    ) -> None:
        """With `keeps_batches` a sample's result depends on its batch, so they are those that `check` makes.

        Samples that were `seen` cannot be held out. If there are some, the search gets just those.
        """
        self._evaluator, self._data, self.goals = evaluator, evaluator.data, goals
        self.batch_size = batch_size
        self._is_stressed = any(goal.measure in margins.DECISIONS for goal in goals)
        parts = [self._data.split(part, batch_size) for part in (seen, sorted({*range(len(self._data))} - {*seen}))]
        batches = [*parts[0], *parts[1]] if seen else self._shuffled_batches(batch_size, keeps_batches)
        # A goal that fits no output should fail now, and not after the whole data.
        flawless = self.score("FP32", evaluator.golden, batches[:1])
        for goal in goals:
            if goal.measure not in ("pcc", "cosine"):
                standing(goal, flawless)
        self._before = dict(zip(batches, self._run("The model as it is", baseline, batches), strict=True))
        self.search, self.holdout = parts if seen else self._split(batches)
        self.unseen = sum(map(len, self.holdout))
        self._fp32 = self.flawless(batches)
        self.allowances = {goal: margins.allowance(goal, self._fp32) for goal in goals}

    def _shuffled_batches(self, batch_size: int, keeps_batches: bool) -> list[Samples]:
        """Data is often sorted by class or length."""
        if keeps_batches:
            batches = self._evaluator.batches(batch_size)
            return [batches[at] for at in np.random.default_rng(0).permutation(len(batches))]
        order = np.random.default_rng(0).permutation(len(self._data)).tolist()
        return self._data.split(order, max(1, min(batch_size, len(order) // _FEWEST_BATCHES)))

    def flawless(self, batches: Sequence[Samples]) -> Scores:
        """FP32's own metrics. They come with any run that reached its outputs in good order."""
        scores = self.before(batches)
        if scores.failure or any(output.broken for output in scores.outputs.values()):
            return self.score("FP32", self._evaluator.golden, batches)
        return scores

    def _split(self, batches: Sequence[Samples]) -> tuple[list[Samples], list[Samples]]:
        """Batches that the target gets about equally wrong are dealt to either side, so that a rare fault shows in
        both. The very worst goes to the search, or it could not be fixed.
        """
        ranked = sorted(batches, key=lambda batch: -self._before[batch][1.0].size)
        stride = max(2, math.ceil(len(self._data) / _MOST_SEARCH_SAMPLES))
        generator = np.random.default_rng(0)
        groups = [ranked[start : start + stride] for start in range(0, len(ranked), stride)]
        chosen = {group[generator.integers(len(group)) if at else 0] for at, group in enumerate(groups)}
        return [batch for batch in batches if batch in chosen], [batch for batch in batches if batch not in chosen]

    def before(self, batches: Sequence[Samples]) -> Scores:
        return sum((self._before[batch][1.0] for batch in batches), Scores())

    def baseline(self) -> Outcome:
        return self._outcome([self._before[batch] for batch in self.search])

    def try_out(self, stage: str, runner: Runner, may_give_up: bool) -> Outcome:
        first = self.search[: len(self.search) // 4]
        first = first if may_give_up and sum(map(len, first)) >= _FEWEST_TO_GIVE_UP else []
        results = self._run(stage, runner, first)
        if first and (early := self._outcome(results)).budget_used > _HOPELESS * early.margin:
            return early
        return self._outcome(results + self._run(stage, runner, self.search[len(first) :]))

    def confirmed(self, outcome: Outcome, as_users_run_it: Runner | None) -> Outcome:
        """A model that holds in strict fp16 can still fail in a default session, by a fault of its optimizer."""
        if as_users_run_it is None or outcome.budget_used > outcome.margin:
            return outcome
        other = self.try_out("In a default session", as_users_run_it, may_give_up=False)
        return replace(other, is_optimizer_fault=True) if other.budget_used > other.margin else outcome

    def score(self, stage: str, runner: Runner, batches: Sequence[Samples]) -> Scores:
        return sum(self._evaluator.each_batch(stage, runner, batches), Scores())

    def _run(self, stage: str, runner: Runner, batches: Sequence[Samples]) -> list[Mapping[float, Scores]]:
        """For each batch, its scores by the factor on its error."""
        stressed: dict[Samples, dict[float, Scores]] = {}
        plain = Scorer(self._evaluator.scorer.tasks, for_any_goal=True)

        def stress(batch: Batch, golden: Arrays, got: Arrays) -> None:
            judge = GoldenOutputs(golden, batch, plain)
            stressed[batch.samples] = {size: judge.judge(_stressed(golden, got, size)) for size in margins.STRESSES}

        results = self._evaluator.each_batch(stage, runner, batches, stress if self._is_stressed else None)
        return [{1.0: scores, **stressed.get(batch, {})} for scores, batch in zip(results, batches, strict=True)]

    def _outcome(self, results: Sequence[Mapping[float, Scores]]) -> Outcome:
        scores = sum((result[1.0] for result in results), Scores())
        stressed = {
            size: sum((result.get(size, Scores()) for result in results), Scores()) for size in margins.STRESSES
        }
        used = [
            (margins.budget_used(goal, allowed, scores, stressed, self.unseen), goal.measure in margins.DECISIONS)
            for goal, allowed in self.allowances.items()
        ]
        (full, _), is_count = max(used, default=((0.0, 0.0), False))
        thin = max((thin for (_, thin), _ in used), default=0.0)
        margin = full / thin if 0 < thin < math.inf else 1.0
        return Outcome(scores, full, self.error(scores), tuple(scores.worst_first()), is_count, margin=margin)

    @cached_property
    def _watched(self) -> dict[str, bool]:
        """The outputs that a goal is about, and whether one of those asks more than a pooled norm."""
        watched = {} if self.goals else {name: True for name, one in self._fp32.outputs.items() if one.task.is_judged}
        for goal in self.goals:
            for output in judged_outputs(goal, self._fp32):
                for name in self._fp32.outputs if output is None else [output]:
                    watched[name] = watched.get(name, False) or goal.measure not in _POOLED
        return watched

    @cached_property
    def task(self) -> Task | None:
        """The one whose measure the errors are in, unless that is rel-L2."""
        tasks = (self._fp32.outputs[name].task for name, goes_by_task in self._watched.items() if goes_by_task)
        return next((task for task in tasks if task.measure != "rel_l2"), None)

    def error(self, scores: Scores) -> float:
        outputs = [(scores.outputs[name], by_task) for name, by_task in self._watched.items() if name in scores.outputs]
        sizes = (
            output.error.size if by_task and output.task.is_judged else output.sums.size for output, by_task in outputs
        )
        return math.inf if scores.failure else max(sizes, default=0.0)


def _stressed(golden: Arrays, got: Arrays, size: float) -> Arrays:
    stressed = {}
    for name, value in golden.items():
        expected, ours = as_array(value), as_array(got.get(name))
        if expected is not None and ours is not None and expected.dtype.kind == "f" and expected.shape == ours.shape:
            with np.errstate(all="ignore"):
                stressed[name] = np.where(ours == expected, expected, expected + size * (ours.astype(float) - expected))
    return stressed

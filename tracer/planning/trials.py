"""Runs candidate models on the data. One part of it is set aside, for the proof alone."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import TypeVar

import numpy as np

from tracer.core.protocols import Runner
from tracer.core.tasks import Task
from tracer.data.queries import candidate_lists
from tracer.execution.evaluator import Evaluator, Samples
from tracer.metrics.goals import Goal, judged_outputs, standing
from tracer.metrics.scores import Scores
from tracer.planning.groups import Fix
from tracer.planning.standing import allowance, budget_used

_Bundle = tuple[Samples, ...]  # batches that go to one side together
_Part = TypeVar("_Part")

_POOLED = ("rel_l2", "pcc", "cosine", "max_abs", "mean_abs")
_OF_MANY_SAMPLES = ("pcc", "cosine", "r2", "neighbours", "best_kept", "order_kept", "worst_class", "box_iou", "matched")
_FEWEST_BATCHES, _FEWEST_IN_A_HURRY = 32, 4
_MOST_SEARCH_SAMPLES = 2048
# A plan that is this far off on the first quarter of the samples gets no more.
_HOPELESS, _FEWEST_TO_GIVE_UP = 5, 16


@dataclass(frozen=True)
class Outcome:
    scores: Scores
    budget_used: float  # 1 or less where the goals can be expected to hold on other samples
    error: float  # the largest of an output that a goal is about
    worst_first: Samples
    refused: frozenset[Fix] = frozenset()  # the fixes for which no model could be made
    size_bytes: int | None = None  # of the model that was written for it
    is_optimizer_fault: bool = False  # it holds in strict fp16, and these are its scores in a default session


class DataSplit:
    def __init__(
        self,
        evaluator: Evaluator,
        goals: Sequence[Goal] | Callable[[Scores], Sequence[Goal]],
        batch_size: int,
        baseline: Runner,
        keeps_batches: bool,
        seen: Sequence[int] = (),
        has_time: Callable[[], bool] = lambda: True,
        is_fair: bool = False,
        queries: Sequence[int] = (),
    ) -> None:
        """`goals` may be a function of the model's scores as it is. Samples that were `seen` cannot be held out.

        With `keeps_batches` a sample's result depends on its batch, so they are those that `check` makes.
        Once `has_time` says no, the batches that have not run yet are left out. With `is_fair`, every batch
        is as likely to be held out, as a bound needs it. The candidates of one of the `queries` stay on one side.
        """
        self._evaluator, self._data, self.batch_size = evaluator, evaluator.data, batch_size
        size = batch_size if keeps_batches else max(1, min(batch_size, len(self._data) // _FEWEST_BATCHES))
        parts = [self._data.split(part, size) for part in (seen, sorted({*range(len(self._data))} - {*seen}))]
        if queries:
            lists = candidate_lists(queries, sorted({*range(len(self._data))} - {*seen}))
            bundles = _shuffled([tuple(self._data.split(one, size)) for one in lists])
        else:
            bundles = [(one,) for one in (_shuffled(parts[1]) if seen else self._shuffled_batches(size, keeps_batches))]
        batches = [*parts[0], *chain(*bundles)]
        # A goal that fits no output should fail now, and not after the whole data.
        flawless = self.score("FP32", evaluator.golden, batches[:1])
        for goal in () if callable(goals) else goals:
            if goal.measure not in _OF_MANY_SAMPLES:
                standing(goal, flawless)
        self._before: dict[Samples, Scores] = {}
        for batch, scores in zip(batches, evaluator.each_batch("The model as it is", baseline, batches), strict=True):
            self._before[batch] = scores
            if len(self._before) >= max(2 * len(parts[0]), _FEWEST_IN_A_HURRY) and not has_time():
                break
        batches = list(self._before)
        unseen = batches[len(parts[0]) :]
        bundles = [run for bundle in bundles if (run := tuple(one for one in bundle if one in self._before))]
        most = (len(batches) // 2 - len(parts[0])) * len(bundles) // max(len(unseen), 1) if seen else None
        self.search = [*parts[0], *self._to_search(bundles, is_fair, most)]
        searched = set(self.search)
        self.holdout = [batch for batch in unseen if batch not in searched]
        self._fp32 = self.flawless(batches)
        self.goals = goals(self._fp32) if callable(goals) else goals
        self.has_default_goals = callable(goals)
        self.allowances = {goal: allowance(goal, self._fp32) for goal in self.goals}

    def positions(self, samples: Iterable[int]) -> list[int]:
        """Returns where these samples stand in the user's data."""
        return [self._data.position(int(sample)) for sample in samples]

    def _shuffled_batches(self, batch_size: int, keeps_batches: bool) -> list[Samples]:
        """Data is often sorted by class or length."""
        if keeps_batches:
            return _shuffled(self._evaluator.batches(batch_size))
        order = np.random.default_rng(0).permutation(len(self._data)).tolist()
        return self._data.split(order, batch_size)

    def flawless(self, batches: Sequence[Samples]) -> Scores:
        """Returns scores that hold FP32's own metrics, as those of any run do that reached its outputs in order."""
        scores = self.before(batches)
        if scores.failure or any(output.broken for output in scores.outputs.values()):
            return self.score("FP32", self._evaluator.golden, batches)
        return scores

    def _to_search(self, bundles: Sequence[_Bundle], is_fair: bool, most: int | None) -> list[Samples]:
        """Bundles that the target gets about equally wrong are dealt to either side, so that a rare fault shows in
        both. The very worst goes to the search, or it could not be fixed.
        """
        ranked = sorted(bundles, key=lambda bundle: -max(self._before[batch].size for batch in bundle))
        if most is not None and most < 1:
            return []
        stride = max(2, math.ceil(len(self._data) / _MOST_SEARCH_SAMPLES), math.ceil(len(bundles) / (most or math.inf)))
        generator = np.random.default_rng(0)
        groups = [ranked[start : start + stride] for start in range(0, len(ranked), stride)]
        chosen = {group[generator.integers(len(group)) if at or is_fair else 0] for at, group in enumerate(groups)}
        return [batch for bundle in bundles if bundle in chosen for batch in bundle]

    def before(self, batches: Sequence[Samples]) -> Scores:
        return sum((self._before[batch] for batch in batches), Scores())

    def baseline(self) -> Outcome:
        return self._outcome(self.before(self.search))

    def try_out(self, stage: str, runner: Runner, may_give_up: bool) -> Outcome:
        first = self.search[: len(self.search) // 4]
        first = first if may_give_up and sum(map(len, first)) >= _FEWEST_TO_GIVE_UP else []
        scores = self.score(stage, runner, first)
        if first and (early := self._outcome(scores, has_holdout=False)).budget_used > _HOPELESS:
            return early
        return self._outcome(scores + self.score(stage, runner, self.search[len(first) :]))

    def confirmed(self, outcome: Outcome, as_users_run_it: Runner | None) -> Outcome:
        """A model that holds in strict fp16 can still fail in a default session, by a fault of its optimizer."""
        if as_users_run_it is None or outcome.budget_used > 1:
            return outcome
        other = self.try_out("In a default session", as_users_run_it, may_give_up=False)
        return replace(other, is_optimizer_fault=True) if other.budget_used > 1 else outcome

    def golden(self, batches: Sequence[Samples]) -> Scores:
        """Returns the scores of FP32 against itself, which no plan can beat."""
        return self.score("FP32", self._evaluator.golden, batches)

    def score(self, stage: str, runner: Runner, batches: Sequence[Samples]) -> Scores:
        return sum(self._evaluator.each_batch(stage, runner, batches), Scores())

    def _outcome(self, scores: Scores, has_holdout: bool = True) -> Outcome:
        has_holdout = has_holdout and bool(self.holdout)
        used = (budget_used(*pair, scores, has_holdout, self.has_default_goals) for pair in self.allowances.items())
        return Outcome(scores, max(used, default=0.0), self.error(scores), tuple(scores.worst_first()))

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


def _shuffled(parts: Sequence[_Part]) -> list[_Part]:
    return [parts[at] for at in np.random.default_rng(0).permutation(len(parts))]

"""A whole plan: split the data, search on one part, write the result, and prove it on the other."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from reports.records.plan import Alternative, Footprint, PartResult, PlanReport
from tracer.analysis.tracing import usual_tolerance
from tracer.core.errors import BrokenModel, InputError
from tracer.core.progress import Progress, silent
from tracer.core.protocols import Runner
from tracer.data import Dataset
from tracer.execution.evaluator import Evaluator
from tracer.execution.state import fed_back
from tracer.execution.timing import Latency, latencies
from tracer.metrics import limits
from tracer.metrics.goals import Goal, standing
from tracer.metrics.scores import Scores
from tracer.metrics.verdict import default_goals
from tracer.planning import explain, proof, starts
from tracer.planning.allocation import Allocation
from tracer.planning.arguments import Wishes
from tracer.planning.backend import Delivery, Opened, Subject, Trial
from tracer.planning.groups import Plan
from tracer.planning.repair import Repair
from tracer.planning.starts import Screened, Start
from tracer.planning.trials import DataSplit, Outcome

# After each miss on the held-out samples, the next plan may have this share of the last one's error. The last step
# changes all that can be changed, so a goal is out of reach only if no plan meets it.
_SAFER = (0.8, 0.6, 0.3, 0.0)
_MOST_CALIBRATION_SAMPLES = 128
_SCREENING_SECONDS, _TIMING_SECONDS = 0.5, 1.0  # for each model


class _OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class _Choice:
    screened: Screened
    repair: Repair
    plan: Plan

    @property
    def outcome(self) -> Outcome | None:
        return self.repair.search.tried.get(self.plan)

    @property
    def error(self) -> float:
        return math.inf if self.outcome is None else self.outcome.error

    @property
    def holds(self) -> bool:
        return self.outcome is not None and self.repair.search.holds(self.plan)


class Planner:
    def __init__(
        self,
        subject: Subject,
        wishes: Wishes,
        given: Opened | None,
        others: Callable[[Dataset], Sequence[Start]] | None = None,
        progress: Progress | None = None,
    ) -> None:
        """`given` is the user's target or recipe. `others` gives more models to start from, calibrated on some data."""
        self._subject, self._wishes, self._given = subject, wishes, given
        self._progress = progress or silent
        self._deadline: float | None = None
        self._stopped: Literal["time_budget", "interrupted"] | None = None
        self._repairs: dict[Screened, Repair] = {}
        self._repaired_times: dict[_Choice, float] = {}
        self._most_error = math.inf
        self._missed: _Choice | None = None
        evaluator = Evaluator(subject.data, subject.golden, subject.scorer, self._tick, subject.threads)
        trial = Trial(evaluator.golden) if given is None else given.backend.as_it_is()
        baseline = trial.runner if given is None else self._fed_back(trial.runner)
        is_dynamic = given is None or others is not None or "dynamic" in wishes.remedies
        keeps_batches = is_dynamic or (given is not None and given.case.setup.depends_on_batch)
        batch_size = wishes.batch_size or (
            subject.batch_size if keeps_batches else evaluator.bulk_batch_size(subject.batch_size)
        )
        goals = wishes.goals or (() if wishes.budget else self._default_goals(evaluator, baseline, batch_size))
        self.split = DataSplit(evaluator, goals, batch_size, baseline, keeps_batches, given.seen if given else ())
        self._screened: list[Screened] = []
        if given is not None:
            start = Start(given.candidate.label or "", lambda: given.candidate, lambda _: given)
            lenient = trial.as_users_run_it and self._fed_back(trial.as_users_run_it)
            as_it_is = replace(
                self.split.confirmed(self.split.baseline(), lenient), size_bytes=given.candidate.size_bytes
            )
            self._screened.append(Screened(start, given.candidate, as_it_is))
        if others is not None:
            samples = [sample for batch in self.split.search for sample in batch][:_MOST_CALIBRATION_SAMPLES]
            self._screened += map(self._screen, others(subject.data.subset(samples)))
        if not any(one.outcome for one in self._screened):
            raise InputError(f"No recipe gives a model that runs. {self._screened[0].failure}")
        if wishes.cost == "latency":
            self._time_starts()

    def _default_goals(self, evaluator: Evaluator, baseline: Runner, batch_size: int) -> Sequence[Goal]:
        """A given target shows which guards it needs. Without one, any of them may be needed."""
        batches = evaluator.batches(batch_size)
        scores = sum(evaluator.each_batch("The model as it is", baseline, batches), Scores())
        if scores.failure or any(output.broken for output in scores.outputs.values()):
            scores = sum(evaluator.each_batch("FP32", evaluator.golden, batches[:1]), Scores())
        if self._given is None:
            return default_goals(scores, limits.TOLERANCE, "all guards")
        return default_goals(scores, usual_tolerance(self._given.case.setup), "missed guards")

    def _fed_back(self, runner: Runner) -> Runner:
        return fed_back(runner, self._subject.data, self._subject.state)

    def _tick(self, stage: str, done: int, total: int) -> None:
        self._progress(stage, done, total)
        if self._deadline is not None and time.monotonic() > self._deadline:
            raise _OutOfTime

    def _screen(self, start: Start) -> Screened:
        try:
            candidate = start.build()
            runner = self._fed_back(candidate.strict_runner() or candidate.runner())
        except BrokenModel as error:
            return Screened(start, failure=error.reason)
        outcome = self.split.try_out(f"Screening {start.name}", runner, may_give_up=False)
        if outcome.scores.failure:
            return Screened(start, failure=outcome.scores.failure)
        return Screened(start, candidate, replace(outcome, size_bytes=candidate.size_bytes))

    def _latencies(self, runners: Sequence[Runner | None], seconds: float) -> list[Latency | None]:
        """FP32's first."""
        if not any(runners):
            return [None] * (1 + len(runners))
        return latencies([self._timed_fp32, *runners], self._subject.timing_batch(), self._progress, seconds)

    @cached_property
    def _timed_fp32(self) -> Runner | None:
        try:
            return self._subject.fp32().timed_runner()
        except BrokenModel:  # an integer-only device
            return None

    def _time_starts(self) -> None:
        runners = [one.candidate.timed_runner() if one.candidate else None for one in self._screened]
        for one, latency in zip(self._screened, self._latencies(runners, _SCREENING_SECONDS)[1:], strict=True):
            one.latency_ratio = latency.ratio if latency else None
        if not any(one.latency_ratio for one in self._screened):
            raise InputError("Nothing here runs as a whole model, so it cannot be timed. Give --cost macs or bytes.")

    def _repair(self, screened: Screened) -> Repair:
        if screened not in self._repairs:
            assert screened.candidate is not None and screened.outcome is not None
            self._progress(f"Reading {screened.start.name}", 0, 1)
            opened = screened.start.open(screened.candidate)
            self._repairs[screened] = (Allocation if opened.backend.layers else Repair)(
                opened, self._wishes, self.split, screened.outcome, self._tick, screened.latency_ratio
            )
        return self._repairs[screened]

    def _search(self, screened: Screened, most_bytes: int | None) -> _Choice:
        search = (repair := self._repair(screened)).search
        search.most_error, self._deadline = self._most_error, self._wishes.deadline
        search.missed = self._missed.plan if self._missed and self._missed.repair is repair else None
        try:
            if most_bytes is not None:
                return _Choice(screened, repair, search.fill(most_bytes, repair.can_shrink))
            search.find()
        except _OutOfTime:
            self._stopped = "time_budget"
        except KeyboardInterrupt:
            self._stopped = "interrupted"
        finally:
            self._deadline = None
        return _Choice(screened, repair, search.best if most_bytes is None else search.best_within(most_bytes))

    @cached_property
    def _most_bytes(self) -> int | None:
        return self._wishes.budget.in_bytes(self._subject.count_weights) if self._wishes.budget else None

    def _choose(self) -> _Choice:
        most_bytes, by_size = self._most_bytes, self._wishes.cost != "latency"
        if most_bytes is not None:
            order = starts.within_budget(self._screened, most_bytes)
        else:
            order = starts.promising(self._screened, self._holds_as_it_is, by_size)
        choices: list[_Choice] = []
        for screened in order:
            least = min((self._cost(choice) for choice in choices if choice.holds), default=math.inf)
            if most_bytes is not None or screened.cost(by_size) < least or not choices:
                choices.append(self._search(screened, most_bytes))
            if self._stopped:
                break
        if len(choices) == 1:
            return choices[0]
        holding = [choice for choice in choices if choice.holds and most_bytes is None]
        return min(holding, key=self._cost) if holding else min(choices, key=lambda choice: choice.error)

    def _holds_as_it_is(self, outcome: Outcome) -> bool:
        margin = outcome.margin if self._wishes.cost == "latency" else 1
        return outcome.budget_used <= margin and outcome.error <= self._most_error

    def _cost(self, choice: _Choice) -> float:
        """Measured on the repaired model."""
        if self._wishes.cost != "latency":
            return (choice.outcome and choice.outcome.size_bytes) or math.inf
        if not choice.plan:
            return choice.screened.cost(by_size=False)
        if choice not in self._repaired_times:
            _, latency = self._latencies([choice.repair.deliver(choice.plan).timed], _SCREENING_SECONDS)
            self._repaired_times[choice] = math.inf if latency is None else latency.ratio
        return self._repaired_times[choice]

    def _settle(self) -> tuple[_Choice, Delivery, PartResult, int]:
        """The plan to hand over, its metrics on the held-out samples, and how many plans were tried on those."""
        split, choice, shares, looks = self.split, self._choose(), iter(_SAFER), 0
        while True:
            self._progress("Writing the model", 0, 1)
            delivery, looks = choice.repair.deliver(choice.plan), looks + 1
            held_out = split.score("Proof on held-out samples", delivery.runner, split.holdout)
            holdout = proof.judge(split, split.holdout, held_out, looks)
            is_hopeless = explain.beyond_fp32(split, holdout, split.holdout, "held-out") or not choice.holds
            if holdout.met is not False or self._stopped or self._wishes.budget or is_hopeless:
                return choice, delivery, holdout, looks
            # The search learns one thing only from the held-out samples: that it must aim further inside the goal.
            for share in shares:
                self._most_error = share * choice.error
                self._missed = choice if share == _SAFER[0] else None  # after that, only a measured gain counts
                if (safer := self._choose()) != choice:
                    break
            else:
                return choice, choice.repair.deliver(choice.plan), holdout, looks
            choice = safer
            del delivery  # and its session, before the next is loaded

    def _footprints(self, choice: _Choice, delivery: Delivery) -> tuple[list[Footprint], Latency | None]:
        """Those of FP32, of what the user gave, and of the result, timed in turns."""
        given, fp32 = self._given, self._subject.fp32() if delivery.timed else None
        runners = [given.candidate.timed_runner() if given and delivery.timed else None, delivery.timed]
        times = self._latencies(runners, _TIMING_SECONDS)
        whole = Footprint(float_mac_share=1, size_bytes=fp32.size_bytes if fp32 else None)
        before = whole
        if given is not None:
            share = self._repair(self._screened[0]).costs.float_mac_share(())
            before = given.backend.footprint(share)
        after = delivery.footprint
        if not choice.repair.opened.backend.layers:
            after = replace(after, float_mac_share=choice.repair.costs.float_mac_share(choice.plan))
        sides = zip((whole, before, after), (times[0], times[1] if given else times[0], times[2]), strict=True)
        timed = [
            replace(side, latency_ms=t.ms if t else None, latency_spread=t.spread if t else None) for side, t in sides
        ]
        return timed, times[2]

    def _alternatives(self, chosen: Screened) -> tuple[Alternative, ...]:
        return tuple(
            Alternative(
                name=one.start.name,
                size_bytes=one.size_bytes,
                latency_ratio=one.latency_ratio,
                figures={str(g): standing(g, one.outcome.scores).value for g in self.split.goals if one.outcome},
                error=one.error,
                failure=one.failure,
                is_repaired=one in self._repairs and len(self._repairs[one].search.tried) > 1,
                chosen=one is chosen,
            )
            for one in (self._screened if len(self._screened) > 1 else ())
        )

    def _batch_note(self) -> list[str]:
        asked, used = self._wishes.batch_size, max(map(len, self.split.search))
        if asked is None or used >= min(asked, len(self._subject.data)):
            return []
        return [f"Batches of {used} ran in place of {asked}, to split the data evenly. No scale depends on the batch."]

    def run(self, output: str | None) -> PlanReport:
        split, wishes = self.split, self._wishes
        choice, delivery, holdout, looks = self._settle()
        repair, plan, opened = choice.repair, choice.plan, choice.repair.opened
        tried = choice.outcome.scores if delivery.was_tried and choice.outcome else None
        if tried is not None and len(tried.samples) == sum(map(len, split.search)):
            searched = tried
        else:
            searched = split.score("Proof on the search's samples", delivery.runner, split.search)
        search = proof.judge(split, split.search, searched, 1)
        misses = proof.misses_as_users_run_it(split, delivery)
        if not search.met or holdout.met is False:
            misses += explain.obstacles(repair.ending(self._stopped), split, search, holdout, repair.layout, plan)
        changes = repair.changes(plan, with_reasons=not self._stopped)
        (fp32, before, after), latency = self._footprints(choice, delivery)
        misses += proof.misses_in_cost(wishes.latency_goal, latency, self._most_bytes, after.size_bytes)
        report = PlanReport(
            met=not misses,
            kept=tuple(dict.fromkeys(change.unit for change in changes)),
            float_mac_share=after.float_mac_share,
            search=search,
            holdout=holdout,
            holdout_looks=looks,
            judged=opened.backend.judged,
            output=output,
            cost=wishes.cost,
            before=before,
            after=after,
            fp32=fp32,
            latency_batch=latency.batch_size if latency else None,
            latency_ratio=latency.ratio if latency else None,
            latency_ratio_range=latency.ratio_range if latency else None,
            latency_goal=wishes.latency_goal.limit if wishes.latency_goal else None,
            budget_bytes=self._most_bytes,
            start=None if opened is self._given else choice.screened.start.name,
            alternatives=self._alternatives(choice.screened),
            changes=tuple(changes),
            curve=explain.curve(repair.search.tried, plan, repair.costs, split.goals, repair.in_order),
            plans_tried=sum(len(one.search.tried) - 1 for one in self._repairs.values()),
            stopped=self._stopped,
            obstacles=tuple(misses),
            warnings=(*delivery.warnings, *proof.hidden_channels(searched)),
            notes=(*opened.case.setup.notes, *delivery.notes, *self._batch_note()),
            not_checked=tuple(dict.fromkeys((*opened.case.setup.not_checked, *delivery.gaps()))),
            recipe=explain.recipe_text(delivery.recipe),
            settings=delivery.settings,
            other_settings=delivery.other_settings,
            provenance=(self._given or opened).provenance,
        )
        report = explain.in_measure(report, split.task)
        delivery.publish()  # last, so that a run that is cut off leaves no model without its proof
        return report

"""A whole plan: split the data, search on one part, write the result, and prove it on the other."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Literal

from reports.records.plan import Alternative, Footprint, PartResult, PlanReport
from tracer.core.errors import BrokenModel, InputError
from tracer.core.protocols import Runner
from tracer.execution.candidates import timer_if_any
from tracer.execution.evaluator import Evaluator
from tracer.execution.judge import Judge
from tracer.execution.state import fed_back
from tracer.execution.timing import Latency, Timer
from tracer.execution.workers import cores, thread_count
from tracer.metrics.goals import Goal, standing
from tracer.metrics.scores import Scores
from tracer.metrics.verdict import default_goals
from tracer.planning import explain, proof, starts
from tracer.planning.backend import Trial, WrittenModel
from tracer.planning.evidence import RoundingSensitivity
from tracer.planning.groups import Plan
from tracer.planning.offers import PlanOffer
from tracer.planning.repair import Repair
from tracer.planning.space import SearchSpace
from tracer.planning.starts import Screened, Start
from tracer.planning.trials import DataSplit, Outcome
from tracer.planning.widths import WidthSensitivity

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
    def __init__(self, judge: Judge, offer: PlanOffer) -> None:
        options, given, others = offer.options, offer.given, offer.others
        self._judge, self._options, self._given, self._progress = judge, options, given, judge.progress
        self._data = data = (given.candidate if given else judge.reference).data
        self._fp32 = cache(offer.fp32 or judge.reference.as_candidate)
        self._deadline: float | None = None
        self._stopped: Literal["time_budget", "interrupted"] | None = None
        self._repairs: dict[Screened, Repair] = {}
        self._repaired_times: dict[_Choice, float] = {}
        self._most_error = math.inf
        self._missed: _Choice | None = None
        threads = cores() if given is None else thread_count(given.case)
        evaluator = Evaluator(data, judge.reference.golden(), judge.scorer(data), self._tick, threads)
        trial = Trial(evaluator.golden) if given is None else given.backend.as_it_is()
        baseline = trial.runner if given is None else self._fed_back(trial.runner)
        is_dynamic = given is None or others is not None or "dynamic" in options.remedies
        keeps_batches = is_dynamic or (given is not None and given.case.setup.depends_on_batch)
        is_fixed = keeps_batches or judge.request.batch_size is not None
        batch_size = judge.batch_size() if is_fixed else evaluator.bulk_batch_size(judge.batch_size())
        goals = options.goals or (() if options.budget else self._default_goals(evaluator, baseline, batch_size))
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
            self._screened += map(self._screen, others(data.subset(samples)))
        if not any(one.outcome for one in self._screened):
            raise InputError(f"No recipe gives a model that runs. {self._screened[0].failure}")
        if options.cost == "latency":
            self._time_starts()

    def _default_goals(self, evaluator: Evaluator, baseline: Runner, batch_size: int) -> Sequence[Goal]:
        """A given target shows which guards it needs. Without one, any of them may be needed."""
        batches = evaluator.batches(batch_size)
        scores = sum(evaluator.each_batch("The model as it is", baseline, batches), Scores())
        if scores.failure or any(output.broken for output in scores.outputs.values()):
            scores = sum(evaluator.each_batch("FP32", evaluator.golden, batches[:1]), Scores())
        given = self._given.candidate if self._given else None
        return default_goals(scores, self._judge.tolerance(given), "missed guards" if given else "all guards")

    def _fed_back(self, runner: Runner) -> Runner:
        return fed_back(runner, self._data, self._judge.state)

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

    def _latencies(self, timers: Sequence[Timer | None], seconds: float) -> list[Latency | None]:
        """Returns the latencies, with FP32's first."""
        if not any(timers):
            return [None] * (1 + len(timers))
        like = next(one.candidate for one in self._screened if one.candidate)
        return self._judge.latencies(self._fp32(), like, [self._fp32_timer, *timers], seconds)

    @cached_property
    def _fp32_timer(self) -> Timer | None:
        return timer_if_any(self._fp32())

    def _time_starts(self) -> None:
        timers = [timer_if_any(one.candidate) for one in self._screened]
        for one, latency in zip(self._screened, self._latencies(timers, _SCREENING_SECONDS)[1:], strict=True):
            one.latency_ratio = latency.ratio if latency else None
        if not any(one.latency_ratio for one in self._screened):
            if "cost" in self._options.asked or self._options.latency_goal:
                raise InputError(
                    "Nothing here can be timed against FP32: it is emulated, simulated, or does not run as a whole. "
                    "Give --cost macs or bytes, and no goal on latency."
                )
            self._options = replace(self._options, cost="macs")

    def _repair(self, screened: Screened) -> Repair:
        if screened not in self._repairs:
            assert screened.candidate is not None and screened.outcome is not None
            self._progress(f"Reading {screened.start.name}", 0, 1)
            target = screened.start.open(screened.candidate)
            space = SearchSpace(target, self._options, self.split, self._tick, screened.latency_ratio)
            sensitivity = WidthSensitivity(space) if target.backend.layers else RoundingSensitivity(space)
            self._repairs[screened] = Repair(space, sensitivity, screened.outcome)
        return self._repairs[screened]

    def _search(self, screened: Screened, most_bytes: int | None) -> _Choice:
        search = (repair := self._repair(screened)).search
        search.most_error, self._deadline = self._most_error, self._options.deadline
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
        return self._options.budget.in_bytes(self._judge.reference.count_weights) if self._options.budget else None

    def _choose(self) -> _Choice:
        most_bytes, by_size = self._most_bytes, self._options.cost != "latency"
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
        margin = outcome.margin if self._options.cost == "latency" else 1
        return outcome.budget_used <= margin and outcome.error <= self._most_error

    def _cost(self, choice: _Choice) -> float:
        """Measured on the repaired model."""
        if self._options.cost != "latency":
            return (choice.outcome and choice.outcome.size_bytes) or math.inf
        if not choice.plan:
            return choice.screened.cost(by_size=False)
        if choice not in self._repaired_times:
            _, latency = self._latencies([choice.repair.write(choice.plan).timer], _SCREENING_SECONDS)
            self._repaired_times[choice] = math.inf if latency is None else latency.ratio
        return self._repaired_times[choice]

    def _settle(self) -> tuple[_Choice, WrittenModel, PartResult, int]:
        """The plan to hand over, its metrics on the held-out samples, and how many plans were tried on those."""
        split, choice, shares, looks = self.split, self._choose(), iter(_SAFER), 0
        while True:
            self._progress("Writing the model", 0, 1)
            written, looks = choice.repair.write(choice.plan), looks + 1
            held_out = split.score("Proof on held-out samples", written.runner, split.holdout)
            holdout = proof.judge(split, split.holdout, held_out, looks)
            is_hopeless = explain.beyond_fp32(split, holdout, split.holdout, "held-out") or not choice.holds
            if holdout.met is not False or self._stopped or self._options.budget or is_hopeless:
                return choice, written, holdout, looks
            # The search learns one thing only from the held-out samples: that it must aim further inside the goal.
            for share in shares:
                self._most_error = share * choice.error
                self._missed = choice if share == _SAFER[0] else None  # after that, only a measured gain counts
                if (safer := self._choose()) != choice:
                    break
            else:
                return choice, choice.repair.write(choice.plan), holdout, looks
            choice = safer
            del written  # and its session, before the next is loaded

    def _footprints(self, choice: _Choice, written: WrittenModel) -> tuple[list[Footprint], Latency | None]:
        """Those of FP32, of what the user gave, and of the result, timed in turns."""
        given, fp32 = self._given, self._fp32() if written.timer else None
        timers = [timer_if_any(given.candidate) if given and written.timer else None, written.timer]
        times = self._latencies(timers, _TIMING_SECONDS)
        whole = Footprint(float_mac_share=1, size_bytes=fp32.size_bytes if fp32 else None)
        before = whole
        if given is not None:
            share = self._repair(self._screened[0]).space.costs.float_mac_share(())
            before = given.backend.footprint(share)
        after = written.footprint
        if not choice.repair.space.target.backend.layers:
            after = replace(after, float_mac_share=choice.repair.space.costs.float_mac_share(choice.plan))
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
        asked, used = self._judge.request.batch_size, max(map(len, self.split.search))
        if asked is None or used >= min(asked, len(self._data)):
            return []
        return [f"Batches of {used} ran in place of {asked}, to split the data evenly. No scale depends on the batch."]

    def run(self, output: str | None) -> tuple[PlanReport, Sequence[Path]]:
        """Returns the report, and the temporary files of the model that it is about."""
        split, options = self.split, self._options
        choice, written, holdout, looks = self._settle()
        repair, plan, target = choice.repair, choice.plan, choice.repair.space.target
        tried = choice.outcome.scores if written.was_tried and choice.outcome else None
        if tried is not None and len(tried.samples) == sum(map(len, split.search)):
            searched = tried
        else:
            searched = split.score("Proof on the search's samples", written.runner, split.search)
        search = proof.judge(split, split.search, searched, 1)
        misses = proof.misses_as_users_run_it(split, written)
        if not search.met or holdout.met is False:
            misses += explain.obstacles(repair.ending(self._stopped), split, search, holdout, repair.space.layout, plan)
        changes = repair.sensitivity.changes(plan, repair.search.tried[frozenset()], with_reasons=not self._stopped)
        (fp32, before, after), latency = self._footprints(choice, written)
        misses += proof.misses_in_cost(options.latency_goal, latency, self._most_bytes, after.size_bytes)
        report = PlanReport(
            met=not misses,
            kept=tuple(dict.fromkeys(change.unit for change in changes)),
            float_mac_share=after.float_mac_share,
            search=search,
            holdout=holdout,
            holdout_looks=looks,
            judged=target.backend.judged,
            judged_on=written.judged_on,
            allocated_from=written.allocated_from,
            output=output,
            cost=options.cost,
            before=before,
            after=after,
            fp32=fp32,
            latency_batch=latency.batch_size if latency else None,
            latency_ratio=latency.ratio if latency else None,
            latency_ratio_range=latency.ratio_range if latency else None,
            latency_goal=options.latency_goal.limit if options.latency_goal else None,
            budget_bytes=self._most_bytes,
            start=None if target is self._given else choice.screened.start.name,
            alternatives=self._alternatives(choice.screened),
            changes=tuple(changes),
            curve=explain.curve(repair.search.tried, plan, repair.space.costs, split.goals, repair.space.in_order),
            plans_tried=sum(len(one.search.tried) - 1 for one in self._repairs.values()),
            stopped=self._stopped,
            obstacles=tuple(misses),
            warnings=(*written.warnings, *proof.hidden_channels(searched)),
            notes=(*target.case.setup.notes, *written.notes, *self._batch_note()),
            not_checked=tuple(dict.fromkeys((*target.case.setup.not_checked, *written.gaps()))),
            recipe=explain.recipe_text(written.recipe),
            settings=written.settings,
            other_settings=written.other_settings,
            provenance=(self._given or target).provenance,
        )
        return explain.in_measure(report, split.task), written.files

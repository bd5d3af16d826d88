"""A whole plan: split the data, search on one part, write the result, and prove it on the other."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Literal

from reports.records.plan import Alternative, Footprint, PartResult, PlanReport
from reports.text import count
from tracer.core.errors import BrokenModel, InputError
from tracer.core.protocols import Runner
from tracer.data.queries import are_shared, candidate_lists
from tracer.execution.candidates import timer_if_any
from tracer.execution.evaluator import Evaluator
from tracer.execution.judge import Judge
from tracer.execution.opener import MOST_TO_CALIBRATE, scores_pairs
from tracer.execution.state import fed_back
from tracer.execution.timing import Latency, Timer
from tracer.execution.workers import cores, thread_count
from tracer.metrics import limits
from tracer.metrics.goals import standing
from tracer.metrics.scores import Scores
from tracer.metrics.verdict import Assessment, default_goals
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

# The shares of its error that ever safer plans may have. The last changes all that can be changed, so a goal is out of
# reach only if no plan meets it.
_SAFER = (0.8, 0.6, 0.3, 0.0)
# A time budget is shared out: the first pass over the data, and the screening of recipes, end at these shares of it.
_FIRST_PASS_SHARE, _SCREENING_SHARE = 0.15, 0.45
_PROOF_PASSES = 2  # over all samples, that are kept back for writing the model and proving it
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


@dataclass(frozen=True)
class _Proof:
    choice: _Choice
    written: WrittenModel
    holdout: PartResult
    assessment: Assessment | None  # None if there were no samples to hold out

    @property
    def passes(self) -> bool:
        return bool(self.holdout.met and self.assessment and self.assessment.verdict == "ok")


class Planner:
    def __init__(self, judge: Judge, offer: PlanOffer) -> None:
        options, given, others = offer.options, offer.given, offer.others
        self._judge, self._options, self._given, self._progress = judge, options, given, judge.progress
        self._data = data = (given.candidate if given else judge.reference).data
        self._package = offer.package
        self._fp32 = cache(offer.fp32 or judge.reference.as_candidate)
        self._deadline: float | None = None  # of the search, while one runs
        self._stopped: Literal["time_budget", "interrupted"] | None = None
        self._repairs: dict[Screened, Repair] = {}
        self._repaired_times: dict[_Choice, float] = {}
        self._most_error = math.inf
        self._started = time.monotonic()
        threads = cores() if given is None else thread_count(given.case)
        evaluator = Evaluator(data, judge.reference.golden(), judge.scorer(data), self._tick, threads)
        trial = Trial(evaluator.golden) if given is None else given.backend.as_it_is()
        baseline = trial.runner if given is None else self._fed_back(trial.runner)
        is_dynamic = given is None or others is not None or "dynamic" in options.remedies
        keeps_batches = is_dynamic or (given is not None and given.case.setup.depends_on_batch)
        is_fixed = keeps_batches or judge.request.batch_size is not None
        batch_size = judge.batch_size() if is_fixed else evaluator.bulk_batch_size(judge.batch_size())
        self._tolerance = judge.tolerance(given.candidate if given else None)
        # A given target shows which guards it needs. Without one, any of them may be needed.
        defaults = partial(default_goals, tolerance=self._tolerance, guards="missed guards" if given else "all guards")
        goals, seen = options.goals if options.goals or options.budget else defaults, given.seen if given else ()
        is_fair = judge.request.confidence is not None
        has_time = partial(self._has_time, _FIRST_PASS_SHARE)
        # A model with a fixed batch would fill a query's last batch with the other side's samples.
        queries = data.queries() if (data.store.fixed_batch or 1) == 1 and scores_pairs(judge.reference) else []
        queries = queries if are_shared(queries) and len(candidate_lists(queries, range(len(data)))) > 1 else []
        self.split = DataSplit(evaluator, goals, batch_size, baseline, keeps_batches, seen, has_time, is_fair, queries)
        self._proof_seconds = _PROOF_PASSES * (time.monotonic() - self._started) + 3 * self._seconds(_TIMING_SECONDS)
        self._unscreened = 0
        self._screened: list[Screened] = []
        if given is not None:
            start = Start(given.candidate.label or "", lambda: given.candidate, lambda _: given)
            lenient = trial.as_users_run_it and self._fed_back(trial.as_users_run_it)
            as_it_is = replace(
                self.split.confirmed(self.split.baseline(), lenient), size_bytes=given.candidate.size_bytes
            )
            self._screened.append(Screened(start, given.candidate, as_it_is))
        if others is not None:
            samples = [sample for batch in self.split.search for sample in batch][:MOST_TO_CALIBRATE]
            for start in others(data.subset(samples)):
                if self._has_time(_SCREENING_SHARE) or not any(one.outcome for one in self._screened):
                    self._screened.append(self._screen(start))
                else:
                    self._unscreened += 1
        if not any(one.outcome for one in self._screened):
            raise InputError(f"No recipe gives a model that runs. {self._screened[0].failure}")
        if options.cost == "latency":
            self._time_starts()

    def _has_time(self, share: float) -> bool:
        deadline = self._options.deadline
        return deadline is None or time.monotonic() < self._started + share * (deadline - self._started)

    def _seconds(self, usual: float) -> float:
        """Returns how long to time each model, which is less under a short time budget."""
        return usual * min(1, max(((self._options.deadline or math.inf) - self._started) / 60, 0))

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
        return self._judge.latencies(self._fp32(), like, [self._fp32_timer, *timers], self._seconds(seconds))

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
        search.most_error = self._most_error
        self._deadline = self._options.deadline and self._options.deadline - self._proof_seconds
        try:
            if most_bytes is not None:
                return _Choice(screened, repair, search.fill(most_bytes, repair.can_shrink))
            search.find()
            if (roomier := self._with_room(repair)) is not None:
                return _Choice(screened, repair, roomier)
        except _OutOfTime:
            self._stopped = "time_budget"
        except KeyboardInterrupt:
            self._stopped = "interrupted"
        finally:
            self._deadline = None
        return _Choice(screened, repair, search.best if most_bytes is None else search.best_within(most_bytes))

    def _with_room(self, repair: Repair) -> Plan | None:
        """The smallest model lies right at a default limit, and one of nearly the same size often has far less loss."""
        search, is_for_size = repair.search, self._options.cost == "bytes" and not repair.space.target.backend.layers
        if not (is_for_size and self.split.has_default_goals and search.best and search.holds(best := search.best)):
            return None
        if (size := search.tried[best].size_bytes) is None:
            return None
        plan = search.fill(int(starts.SAME_SIZE * size))
        return plan if search.holds(plan) and search.tried[plan].error < search.tried[best].error else None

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
        most = min(map(self._cost, holding), default=0) * (starts.SAME_SIZE if by_size else starts.SAME_TIME)
        return min([one for one in holding if self._cost(one) <= most] or choices, key=lambda choice: choice.error)

    def _holds_as_it_is(self, outcome: Outcome) -> bool:
        return outcome.budget_used <= 1 and outcome.error <= self._most_error

    def _cost(self, choice: _Choice) -> float:
        """Returns the size or the time of the repaired model, as measured."""
        if self._options.cost != "latency":
            return (choice.outcome and choice.outcome.size_bytes) or math.inf
        if not choice.plan:
            return choice.screened.cost(by_size=False)
        if choice not in self._repaired_times:
            _, latency = self._latencies([choice.repair.write(choice.plan).timer], _SCREENING_SECONDS)
            self._repaired_times[choice] = math.inf if latency is None else latency.ratio
        return self._repaired_times[choice]

    def _assess(self, scores: Scores) -> Assessment:
        options = self._options
        if options.budget and not options.goals:
            return Assessment("ok", (), ())
        return self._judge.assess(scores, options.goals, self._tolerance)

    def _prove(self, choice: _Choice) -> _Proof:
        self._progress("Writing the model", 0, 1)
        split, written = self.split, choice.repair.write(choice.plan)
        scores = split.score("Proof on held-out samples", written.runner, split.holdout)
        assessment = self._assess(scores) if split.holdout else None
        is_lost = assessment is None or assessment.verdict == "lost"
        confidence, outputs = self._judge.request.confidence, assessment.outputs if assessment else ()
        holdout = proof.part_result(split, split.holdout, scores, confidence, is_lost, outputs)
        return _Proof(choice, written, holdout, assessment)

    def _safer(self, choice: _Choice) -> Iterator[_Choice]:
        """Yields ever safer plans. They come from the search's samples alone."""
        for share in _SAFER:
            if self._stopped or self._options.budget:
                return
            self._most_error = share * choice.error
            if (safer := self._choose()) != choice and safer.error < choice.error:
                yield (choice := safer)

    @cached_property
    def _can_pass(self) -> bool:
        """Whether FP32's answers would pass on the held-out samples. If not, a safer plan cannot settle the doubt.

        FP32 also passes on too few, by having no error at all. A plan could follow it only by rounding nothing.
        """
        found = self._assess(self.split.golden(self.split.holdout))
        is_excused = any(one.is_negligible for output in found.outputs for one in output.criteria)
        return found.verdict == "ok" and not (is_excused and self.split.has_default_goals)

    def _settle(self) -> tuple[_Proof, int]:
        """Returns the plan to hand over with its proof, and how many plans were tried on the held-out samples."""
        first, split = self._choose(), self.split
        if self._judge.request.confidence is not None and split.holdout and self._can_pass:
            # Trying them from the safest on, and stopping at the first that fails, keeps the bound valid.
            passed = None
            for choice in reversed([first, *self._safer(first)]):
                if not (found := self._prove(choice)).passes:
                    break
                passed = choice
            return found if found.passes or passed is None else self._prove(passed), 1
        found, looks = self._prove(first), 1
        safer = self._safer(first)
        while split.holdout and not found.passes and found.choice.holds:
            if explain.beyond_fp32(split, found.holdout, split.holdout, "held-out"):
                break
            # The search learns one thing only from the held-out samples: that it must aim further inside the goal.
            is_in_doubt = found.holdout.met and found.assessment and found.assessment.verdict == "incomplete"
            if is_in_doubt and not self._can_pass:
                break
            if (next_choice := next(safer, None)) is None:  # Timing other plans has replaced the written files.
                return self._prove(found.choice), looks
            found, looks = self._prove(next_choice), looks + 1
        return found, looks

    def _footprints(self, choice: _Choice, written: WrittenModel) -> tuple[list[Footprint], Latency | None]:
        """Returns those of FP32, of what the user gave, and of the result, timed in turns."""
        is_weighed = written.footprint.size_bytes and not choice.repair.space.target.backend.layers
        given, fp32 = self._given, self._fp32() if written.timer or is_weighed else None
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

    def _notes(self) -> Iterator[str]:
        split = self.split
        asked, used = self._judge.request.batch_size, max(map(len, split.search))
        if asked is not None and used < min(asked, len(self._data)):
            yield f"Batches of {used} ran in place of {asked}, to split the data evenly. No scale depends on the batch."
        if (taken := sum(map(len, (*split.search, *split.holdout)))) < len(self._data):
            yield f"The time budget allowed {taken:,} of the {len(self._data):,} samples."
        if self._unscreened:
            yield f"The time budget left {count(self._unscreened, 'recipe')} untried."

    def run(self, output: str | None) -> tuple[PlanReport, Sequence[Path]]:
        """Returns the report, and the temporary files of the model that it is about."""
        split, options = self.split, self._options
        proved, looks = self._settle()
        choice, written, holdout = proved.choice, proved.written, proved.holdout
        repair, plan, target = choice.repair, choice.plan, choice.repair.space.target
        tried = choice.outcome.scores if written.was_tried and choice.outcome else None
        if tried is not None and len(tried.samples) == sum(map(len, split.search)):
            searched = tried
        else:
            searched = split.score("Proof on the search's samples", written.runner, split.search)
        search = proof.part_result(split, split.search, searched, None, not choice.holds)
        misses = proof.misses_as_users_run_it(split, written)
        if not search.met or holdout.met is False:
            misses += explain.obstacles(repair.ending(self._stopped), split, search, holdout, repair.space.layout, plan)
        changes = repair.sensitivity.changes(plan, repair.search.tried[frozenset()], with_reasons=not self._stopped)
        (fp32, before, after), latency = self._footprints(choice, written)
        misses += proof.misses_in_cost(options.latency_goal, latency, self._most_bytes, after.size_bytes)
        assessment = proved.assessment or self._assess(searched)
        misses += assessment.reasons if not misses and assessment.verdict == "lost" else ()
        doubts = (
            []
            if misses
            else [f"On the held-out samples, {reason[:1].lower()}{reason[1:]}." for reason in assessment.reasons]
        )
        report = PlanReport(
            met=not misses and not doubts,
            doubts=(*doubts, *(["A plan holds out half of the data, so it needs twice as many."] if doubts else [])),
            confidence=self._judge.request.confidence or limits.CONFIDENCE,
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
            warnings=(*written.warnings, *proof.hidden_channels(searched, split.goals)),
            notes=(*target.case.setup.notes, *written.notes, *self._notes()),
            not_checked=tuple(dict.fromkeys((*target.case.setup.not_checked, *written.gaps()))),
            recipe=explain.recipe_text(written.recipe),
            settings=written.settings,
            other_settings=written.other_settings,
            provenance=(self._given or target).provenance,
        )
        return explain.in_measure(report, split.task), self._package(written.files)

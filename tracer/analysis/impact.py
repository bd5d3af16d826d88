"""Impact: the error at the outputs when one unit alone loses what it loses in the target.

An exact scan costs half a pass for each unit. So the units are screened: all on a few samples, the leaders on more.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType

from tracer.analysis import thresholds
from tracer.analysis.measure import Tally
from tracer.analysis.sampling import SampleOrder, affordable_samples
from tracer.analysis.screening import screen
from tracer.analysis.thresholds import Round
from tracer.analysis.trials import Perturbation, TrialRunner
from tracer.core.protocols import Point
from tracer.metrics.scores import Scores
from tracer.metrics.stats import ratio_of_norms


@dataclass(frozen=True)
class Impact:
    scores: Scores
    samples: int
    history: Mapping[int, float]  # its size after each round, by the samples so far
    discount: float = 1.0  # what is likely to remain of its size on all samples, since the first are bad ones
    on_picked: bool = False  # it saw no random samples, so its discount cannot be estimated
    rounds: Mapping[range, float] = field(default_factory=dict)  # its size on each round's own samples, by their places

    @property
    def size(self) -> float:
        return self.scores.size


def whole_perturbation(name: str, points: Sequence[Point] | None, tally: Tally) -> Perturbation | None:
    """All that a unit is the reason for, or None if that changes nothing."""
    owned = tuple(position for position, point in enumerate(points or ()) if point.owned)
    if tally.emulated is None or not tally.emulated.size:
        owned = ()
    mismatch = bool(tally.kernel_mismatches) or (points is None and tally.target is not None and tally.target.size > 0)
    return Perturbation(name, owned, mismatch) if owned or mismatch else None


def sift(
    runner: TrialRunner, perturbations: Mapping[str, Perturbation], samples: Sequence[int]
) -> dict[str, tuple[int, Scores]]:
    """The units that need no screening, each with the size and the scores of the quiet group that it was tested in.

    Running each of very many units to the outputs would take time in the square of their number.
    """
    if len(perturbations) <= thresholds.MOST_SCREENED:
        return {}
    quiet: dict[str, tuple[int, Scores]] = {}
    groups = _divided(tuple(perturbations), thresholds.FIRST_GROUPS)
    while sum(map(len, groups)) > thresholds.MOST_SCREENED // 2:
        scored = runner.run(
            f"Impact of {len(groups)} groups",
            {group: tuple(perturbations[n] for n in group) for group in groups},
            samples,
        )
        worst = sorted(groups, key=lambda group: -scored[group].size)
        quiet |= {name: (len(group), scored[group]) for group in worst[thresholds.KEPT_GROUPS :] for name in group}
        groups = [part for group in worst[: thresholds.KEPT_GROUPS] for part in _divided(group, 3)]
    return quiet


def _divided(names: tuple[str, ...], parts: int) -> list[tuple[str, ...]]:
    size = -(-len(names) // parts)
    return [names[start : start + size] for start in range(0, len(names), size)]


def measure_impacts(
    runner: TrialRunner,
    perturbations: Mapping[str, Perturbation],
    order: SampleOrder,
    exact: bool,
    leader_samples: Sequence[int] = (),
    close_samples: Sequence[int] = (),
) -> dict[str, Impact]:
    """With `leader_samples`, the estimates have done the screening. Those start with the `close_samples`."""
    if leader_samples and len(perturbations) <= 2 * thresholds.LEADERS:
        close, rest = leader_samples[: len(close_samples)], leader_samples[len(close_samples) :]
        trials, done = {name: (one,) for name, one in perturbations.items()}, len(leader_samples)
        first = runner.run(f"Impact of {len(trials)} units on {len(close)} samples", trials, close)
        later = runner.run(f"Impact of {len(trials)} units on {done} samples", trials, rest)
        whole = {name: scores + later.get(name, Scores()) for name, scores in first.items()}
        return {
            name: Impact(scores, done, {len(close): first[name].size, done: scores.size}, on_picked=True)
            for name, scores in whole.items()
        }
    count, picked = len(order.samples), len(order.first(thresholds.PICKED_SAMPLES))
    most = affordable_samples(count)
    rounds = [this.within(most) for this in thresholds.TRACE_ROUNDS]
    rounds = [this._replace(samples=len(order.first(this.samples))) for this in rounds]
    rounds = [Round(count)] if exact else rounds
    impacts, by_round = {}, defaultdict[str, dict[range, float]](dict)

    def note(name: str, span: range, scores: Scores) -> None:
        by_round[name][span] = scores.size

    histories = screen(runner, "units", perturbations, order.samples, rounds, lambda one: one.size, watch=note)
    for name, history in histories.items():
        sizes, samples = {done: scores.size for done, scores in history.items()}, max(history)
        impact = Impact(history[samples], samples, sizes, on_picked=exact or samples <= picked, rounds=by_round[name])
        if not impact.on_picked:
            impact = replace(impact, discount=_discount(history[picked], picked, impact, count))
        impacts[name] = impact
    return _with_early_discounts(impacts)


def _discount(picked: Scores, picked_samples: int, whole: Impact, count: int) -> float:
    """The picked samples stand for themselves, and the random ones after them for all the rest."""
    name = max(whole.scores.outputs, key=lambda name: whole.scores.outputs[name].error.size, default=None)
    if name is None or name not in picked.outputs or not 0 < whole.size < math.inf:
        return 1.0
    first, both = picked.outputs[name].sums, whole.scores.outputs[name].sums
    if not math.isclose(whole.size, both.size):  # a mean over samples, of which the size is the root
        later = (whole.size**2 * whole.samples - picked.size**2 * picked_samples) / (whole.samples - picked_samples)
        mean = (picked.size**2 * picked_samples + max(later, 0) * (count - picked_samples)) / count
        return min(math.sqrt(mean) / whole.size, 1.0)
    if not 0 < both.size < math.inf or both.flips is not None:
        return 1.0
    weight = (count - picked_samples) / (whole.samples - picked_samples)
    error, power = first.error + weight * (both.error - first.error), first.power + weight * (both.power - first.power)
    return min(ratio_of_norms(max(error, 0), power) / both.size, 1.0)


def _with_early_discounts(impacts: Mapping[str, Impact]) -> dict[str, Impact]:
    """A unit that saw only picked samples is taken to matter no more than any that beat it."""
    further = (impact for impact in impacts.values() if not impact.on_picked)
    ceiling = min((impact.size * impact.discount for impact in further), default=math.inf)
    return {
        name: replace(impact, discount=ceiling / impact.size)
        if impact.on_picked and ceiling < impact.size < math.inf
        else impact
        for name, impact in impacts.items()
    }


def ranking(
    names: Sequence[str],
    impacts: Mapping[str, Impact],
    tallies: Mapping[str, Tally],
    quiet: Mapping[str, tuple[int, Scores]],
    estimated: Mapping[str, float] = MappingProxyType({}),
) -> list[str]:
    """Broken outputs first, where the fault arises before where it is passed on. Then by how far a unit got in the
    screening, since it beat those that dropped out on the same samples, and by impact. Ties keep their order.
    """
    fewest = min((impact.samples for impact in impacts.values()), default=0)

    def standing(name: str) -> tuple[float, ...]:
        impact = impacts.get(name)
        if estimated.get(name):
            return 1, -fewest, -estimated[name]
        if name in quiet:
            return 1, 0, -quiet[name][1].size
        if impact is None or not impact.size:
            return 2, name not in tallies
        if math.isinf(impact.size):
            if impact.scores.resized:
                return 0, 2, -impact.samples, -impact.scores.resized
            return 0, bool(name in tallies and tallies[name].inherited_overflows)
        return 1, -impact.samples, -impact.size

    return sorted(names, key=standing)

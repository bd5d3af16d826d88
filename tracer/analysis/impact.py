"""Impact: the error at the outputs when one unit alone loses what it loses in the target.

An exact scan costs half a pass for each unit. So the units are raced: all on a few samples, the leaders on more.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tracer.analysis.measure import Tally
from tracer.analysis.sampling import CLOSE_LOOK_SAMPLES, SampleOrder
from tracer.analysis.trials import Perturbation, TrialRunner
from tracer.core.protocols import Point
from tracer.metrics.outputs import Scores
from tracer.metrics.stats import ratio_of_norms

MOST_RACERS = 300
_FIRST_GROUPS, _LOUD_GROUPS = 96, 32


class _Round(NamedTuple):
    samples: int  # that a unit has been run on after it
    places: int | None = None
    floor: float = 0.0  # a unit under this share of the leader's impact has no chance left


# Few samples tell little: a mask does no harm in a sentence without padding. So the field narrows slowly at first.
_ROUNDS = (
    _Round(1),
    _Round(2, 32, 0.001),
    _Round(CLOSE_LOOK_SAMPLES, 20, 0.01),
    _Round(12, 14, 0.05),
    _Round(32, 2, 0.5),
)


@dataclass(frozen=True)
class Impact:
    harm: Scores
    samples: int
    history: Mapping[int, float]  # its size after each round, by the samples so far
    discount: float = 1.0  # what is likely to remain of its size on all samples, since the race starts on bad ones

    @property
    def size(self) -> float:
        return self.harm.size


def whole_perturbation(name: str, points: Sequence[Point] | None, tally: Tally) -> Perturbation | None:
    """All that a unit is the reason for, or None if that changes nothing."""
    owned = tuple(position for position, point in enumerate(points or ()) if point.owned)
    if tally.emulated is None or not tally.emulated.size:
        owned = ()
    departure = bool(tally.kernel_mismatches) or (points is None and tally.target is not None and tally.target.size > 0)
    return Perturbation(name, owned, departure) if owned or departure else None


def sift(lab: TrialRunner, losses: Mapping[str, Perturbation], samples: Sequence[int]) -> dict[str, tuple[int, Scores]]:
    """The units that need no race, each with the size and the harm of the quiet group that it was tested in.

    Running each of very many units to the outputs would take time in the square of their number.
    """
    if len(losses) <= MOST_RACERS:
        return {}
    quiet: dict[str, tuple[int, Scores]] = {}
    groups = _divided(tuple(losses), _FIRST_GROUPS)
    while sum(map(len, groups)) > MOST_RACERS // 2:
        harms = lab.run(
            f"Impact of {len(groups)} groups", {group: tuple(losses[n] for n in group) for group in groups}, samples
        )
        loudest = sorted(groups, key=lambda group: -harms[group].size)
        quiet |= {name: (len(group), harms[group]) for group in loudest[_LOUD_GROUPS:] for name in group}
        groups = [part for group in loudest[:_LOUD_GROUPS] for part in _divided(group, 3)]
    return quiet


def _divided(names: tuple[str, ...], parts: int) -> list[tuple[str, ...]]:
    size = -(-len(names) // parts)
    return [names[start : start + size] for start in range(0, len(names), size)]


def race(lab: TrialRunner, losses: Mapping[str, Perturbation], order: SampleOrder, exact: bool) -> dict[str, Impact]:
    impacts: dict[str, Impact] = {}
    on_picked: dict[str, Impact] = {}
    racing, done, count = list(losses), 0, len(order.samples)
    for this in [_Round(count)] if exact else _ROUNDS:
        samples = len(order.first(this.samples))
        if samples == done:
            continue
        if impacts:
            racing = _contenders({name: impacts[name] for name in racing}, this)
        stage = f"Impact of {len(racing)} units on {samples} samples"
        harms = lab.run(stage, {name: (losses[name],) for name in racing}, order.samples[done:samples])
        for name, harm in harms.items():
            earlier = impacts.get(name, Impact(Scores(), 0, {}))
            so_far = earlier.harm + harm
            impact = Impact(so_far, samples, {**earlier.history, samples: so_far.size})
            if done < len(order.first(CLOSE_LOOK_SAMPLES)):
                impacts[name] = on_picked[name] = impact
            else:
                impacts[name] = replace(impact, discount=_discount(on_picked[name], impact, count))
        done = samples
    return _with_early_discounts(impacts, on_picked)


def _discount(picked: Impact, whole: Impact, count: int) -> float:
    """The picked samples stand for themselves, and the random ones after them for all the rest."""
    name = max(whole.harm.outputs, key=lambda name: whole.harm.outputs[name].sums.size, default=None)
    if name is None or name not in picked.harm.outputs:
        return 1.0
    first, both = picked.harm.outputs[name].sums, whole.harm.outputs[name].sums
    if not 0 < both.size < math.inf or both.flips is not None:
        return 1.0
    weight = (count - picked.samples) / (whole.samples - picked.samples)
    error, power = first.error + weight * (both.error - first.error), first.power + weight * (both.power - first.power)
    return min(ratio_of_norms(max(error, 0), power) / both.size, 1.0)


def _with_early_discounts(impacts: Mapping[str, Impact], on_picked: Mapping[str, Impact]) -> dict[str, Impact]:
    """A unit that saw only picked samples is taken to matter no more than any that beat it."""
    further = (impact for name, impact in impacts.items() if impact is not on_picked[name])
    ceiling = min((impact.size * impact.discount for impact in further), default=math.inf)
    return {
        name: replace(impact, discount=ceiling / impact.size)
        if impact is on_picked[name] and ceiling < impact.size < math.inf
        else impact
        for name, impact in impacts.items()
    }


def _contenders(impacts: Mapping[str, Impact], this: _Round) -> list[str]:
    # More samples cannot mend a NaN, so such a unit needs no place in the next round.
    finite = sorted((name for name in impacts if math.isfinite(impacts[name].size)), key=lambda n: -impacts[n].size)
    close = [name for name in finite if impacts[name].size >= this.floor * impacts[finite[0]].size]
    # Changed shapes have a race of their own, or they would leave no place for the units that follow them.
    resizing = sorted((name for name in impacts if impacts[name].harm.resized), key=lambda n: -impacts[n].harm.resized)
    return close[: this.places] + resizing[: this.places]


def ranking(
    names: Sequence[str],
    impacts: Mapping[str, Impact],
    tallies: Mapping[str, Tally],
    quiet: Mapping[str, tuple[int, Scores]],
) -> list[str]:
    """Broken outputs first, where the fault arises before where it is passed on. Then by how far a unit got in the
    race, since it beat those that dropped out on the same samples, and by impact. Ties keep their order.
    """

    def standing(name: str) -> tuple[float, ...]:
        impact = impacts.get(name)
        if name in quiet:
            return 1, 0, -quiet[name][1].size
        if impact is None or not impact.size:
            return 2, name not in tallies
        if math.isinf(impact.size):
            if impact.harm.resized:
                return 0, 2, -impact.samples, -impact.harm.resized
            return 0, bool(name in tallies and tallies[name].inherited_overflows)
        return 1, -impact.samples, -impact.size

    return sorted(names, key=standing)

"""Screening: every candidate runs on a few samples, and only the leaders on more."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

from tracer.analysis.thresholds import Round
from tracer.analysis.trials import Key, Perturbation, TrialRunner
from tracer.metrics.scores import Scores

History = dict[int, Scores]  # after each round that a candidate was in, by the samples so far


def latest(history: History) -> Scores:
    return history[max(history)] if history else Scores()


def screen(
    runner: TrialRunner,
    noun: str,
    candidates: Mapping[Key, Perturbation],
    samples: Sequence[int],
    rounds: Sequence[Round],
    size: Callable[[Scores], float],
    at_once: int | None = None,
    watch: Callable[[Key, range, Scores], None] | None = None,
) -> dict[Key, History]:
    """`at_once` limits the candidates in one job, for a caller that must look at the clock between jobs.

    `watch` sees a candidate's scores on each round's own samples, with their places in `samples`.
    """
    histories: dict[Key, History] = {key: {} for key in candidates}
    left, done = list(candidates), 0
    for this in rounds:
        count = min(this.samples, len(samples))
        if count == done:
            continue
        if done:
            most = max(math.ceil(this.share * len(candidates)), rounds[-1].places or 0)
            this = this._replace(places=min(this.places or most, most))
            left = _leaders({key: histories[key][done] for key in left}, this, size)
        stage, stride = (
            f"Impact of {len(left)} {noun} on {count} sample{'s' if count > 1 else ''}",
            at_once or len(left) or 1,
        )
        for start in range(0, len(left), stride):
            trials = {key: (candidates[key],) for key in left[start : start + stride]}
            for key, scores in runner.run(stage, trials, samples[done:count]).items():
                histories[key][count] = latest(histories[key]) + scores
                if watch is not None:
                    watch(key, range(done, count), scores)
        done = count
    return histories


def on_one_scale(sizes: Mapping[Key, Mapping[int, float]]) -> dict[Key, float]:
    """Each candidate's last size, as it would be on the last round's samples. `sizes` are by the samples so far.

    The first samples are the worst, and a KL on them can be ten times the mean. So those that dropped out are scaled
    by how the sizes of those that stayed typically changed.
    """
    counts = sorted({count for history in sizes.values() for count in history})
    factors = dict.fromkeys(counts, 1.0)
    for few, more in reversed(list(pairwise(counts))):
        pairs = [(history[few], history[more]) for history in sizes.values() if more in history]
        ratios = [after / before for before, after in pairs if 0 < before < math.inf and 0 < after < math.inf]
        factors[few] = factors[more] * statistics.median(ratios or [1.0])
    return {key: history[max(history)] * factors[max(history)] for key, history in sizes.items()}


def _leaders(scores: Mapping[Key, Scores], this: Round, size: Callable[[Scores], float]) -> list[Key]:
    sizes = {key: size(one) for key, one in scores.items()}
    # More samples cannot undo a NaN, so it needs no place in the next round.
    finite = sorted((key for key in sizes if math.isfinite(sizes[key])), key=lambda key: -sizes[key])
    close = [key for key in finite if sizes[key] >= this.floor * sizes[finite[0]]]
    # Changed shapes have places of their own, or they would leave none for the candidates that follow them.
    resizing = [key for key in sizes if scores[key].resized and math.isinf(sizes[key])]
    resizing.sort(key=lambda key: -scores[key].resized)
    return close[: this.places] + resizing[: this.places]

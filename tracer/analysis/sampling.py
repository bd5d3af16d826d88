"""Which samples to spend the experiments on, where they cannot be run on all."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tracer.analysis import thresholds
from tracer.analysis.measure import Tally
from tracer.metrics.output_scores import OutputScores
from tracer.metrics.scores import Scores
from tracer.metrics.stats import WORST_KEPT


@dataclass(frozen=True)
class SampleOrder:
    samples: Sequence[int]
    odd: int  # so many lead that no experiment may leave out
    stride: int  # where samples are small, as the rows of a table are, so many count as one

    def first(self, count: int) -> Sequence[int]:
        return self.samples[: max(count * self.stride, self.odd)]


def affordable_samples(count: int) -> int:
    """Returns how many of `count` samples an experiment may take, so that its cost follows that of a pass."""
    return max(thresholds.SCREENED_ANYWAY, int(thresholds.SCREENED_SHARE * count))


def sample_order(
    tallies: Mapping[str, Tally], runs: Sequence[Scores | None], count: int, work_per_sample: int
) -> SampleOrder:
    """A fault may strike in one sample only, so any that stand out go first. Then the worst, then random ones.

    `work_per_sample` is the values in all taps, times the units that lose bits.
    """
    odd = [
        sums.first_broken
        for tally in tallies.values()
        for sums in (tally.emulated, tally.target)
        if sums is not None and sums.first_broken is not None and not tally.inherited_overflows
    ]
    outputs = [output for scores in filter(None, runs) for output in scores.outputs.values()]
    for output in outputs:
        worst = output.sums.worst_samples
        usual = worst[-1][0] if worst and len(worst) >= min(count, WORST_KEPT) else 0.0
        odd += [sample for size, sample in worst if size > thresholds.ODD_SAMPLE * usual or math.isinf(size)][:2]
        odd += _odd_for_task(output)
    ranks = ([sample for _, sample in output.worst_margins] for output in sorted(outputs, key=lambda o: -o.sums.size))
    worst_margins = next(filter(None, ranks), [0])
    worst_of_all = max((entry for output in outputs for entry in output.sums.worst_samples[:1]), default=(0.0, 0))
    leading = list(dict.fromkeys(odd))[: thresholds.MOST_ODD_SAMPLES] or worst_margins[:1]
    shuffled = np.random.default_rng(0).permutation(count).tolist()
    samples = list(dict.fromkeys([*leading, *worst_margins, worst_of_all[1], *shuffled]))
    return SampleOrder(samples, len(leading), max(1, thresholds.ROUND_WORK // max(work_per_sample, 1)))


def _odd_for_task(output: OutputScores) -> list[int]:
    """A sample with most of the KL, say, whose rel-L2 an offset may hide. These measures go as a squared error."""
    if output.error.measure == "rel_l2" or output.broken or len(output.rows) <= WORST_KEPT:
        return []
    sizes = output.by_sample(output.error.measure)
    worst, usual = int(sizes.argmax()), np.sort(sizes)[-WORST_KEPT]
    sample = int(output.rows["sample"][worst])
    return [sample] if sample >= 0 and sizes[worst] > max(thresholds.ODD_SAMPLE**2 * usual, sizes.sum() / 2) else []

"""What fp16 accumulators would cost on the runtimes that have them, where this one sums in FP32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from emulators.inner_values import InnerRounder
from reports.text import amount, count
from tracer.core.protocols import Point, Setup
from tracer.metrics.scores import Scores

# Shares of the tolerance, on a few samples: below the first the loss is not worth a word, and from the second on it
# is estimated on all samples.
_WORTH_A_WARNING, _WORTH_ALL_SAMPLES = 0.1, 0.4
FEW_SAMPLES = 2


@dataclass(frozen=True)
class ShortSums:
    warnings: tuple[str, ...] = ()
    gaps: tuple[str, ...] = ()  # they keep the verdict from being ok


def hides_short_sums(setup: Setup) -> bool:
    """Whether it has fp16 kernels, and runs on no runtime that shows what they do inside."""
    has_kernels = any(isinstance(point.rounder, InnerRounder) for points in setup.points.values() for point in points)
    return has_kernels and (setup.target is None or setup.target.skips_roundings)


def with_short_sums(setup: Setup) -> Setup:
    """The same setup, with fp16's precision inside its kernels as well as fp16's range."""

    def changed(point: Point) -> Point:
        rounder = point.rounder
        return (
            replace(point, rounder=replace(rounder, loses_precision=True))
            if isinstance(rounder, InnerRounder)
            else point
        )

    return replace(setup, points={name: list(map(changed, points)) for name, points in setup.points.items()})


def judge_short_sums(
    estimate: Callable[[Sequence[int]], Scores],
    few: Sequence[int],
    samples: int,
    tolerance: float,
    is_lost: Callable[[Scores], bool],
    where: Callable[[], str] = str,
) -> ShortSums:
    """`estimate` scores the model with fp16 accumulators on some samples, and `where` names the worst units."""
    scores = estimate(few)
    if scores.size < _WORTH_A_WARNING * tolerance and not is_lost(scores):
        return ShortSums()
    if len(few) < samples and (scores.size >= _WORTH_ALL_SAMPLES * tolerance or is_lost(scores)):
        scores, few = estimate(range(samples)), range(samples)
    error = scores.worst[0]
    size = "NaN or infinity" if scores.missing else amount(error.value, error.measure)
    size = f"rel-L2 {size}" if error.measure == "rel_l2" and not scores.missing else size
    text = (
        f"Some runtimes, such as WebGPU, sum in fp16 inside their kernels{where()}. There the output error would be "
        f"about {size} (estimated on {count(len(few), 'sample')})"
    )
    if len(few) == samples and is_lost(scores):
        return ShortSums(gaps=(f"{text}, which is past the limit. Run with --provider webgpu, or your own provider.",))
    return ShortSums(warnings=(f"{text}.",))

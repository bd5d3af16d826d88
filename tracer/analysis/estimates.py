"""The KL that each of many changes would cause, from one backward pass.

KL has no gradient at the FP32 model, so this takes its second order, the Fisher form: half the expected square of
gradient times error, where the gradient at the logits is noise with the covariance that a sampled token's would have.
It misjudges overflow and masks, so it only orders candidates, and what it gives is labelled an estimate.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np

from tracer.analysis import thresholds
from tracer.analysis.sampling import SampleOrder
from tracer.analysis.shape_probe import ShapeProbe
from tracer.analysis.trials import Perturbation, TrialRunner, perturb
from tracer.core.case import Case
from tracer.core.errors import CannotRun
from tracer.core.long_logits import LongLogits, at_positions, sampled, sampled_like
from tracer.core.protocols import Arrays, Batch, Differentiable, Receiver, Step
from tracer.core.spool import Spool, Spooled
from tracer.metrics.distributions import probabilities
from tracer.metrics.output_scores import size_at
from tracer.metrics.padding import along
from tracer.metrics.scores import Scores

Key = TypeVar("Key", bound=Hashable)
# A unit, and what to put in place of its outputs. Several may be for one unit.
Option = tuple[str, Callable[[Case, Step], Arrays]]


def token_output(case: Case) -> str | None:
    """The output whose KL can be estimated, if that is all that the model is judged by."""
    judged = {name: task for name, task in case.tasks.outputs.items() if task.is_judged}
    if not isinstance(case.model, Differentiable) or len(judged) != 1:
        return None
    ((name, task),) = judged.items()
    return name if task.kind == "tokens" and task.measure == "kl" and not task.is_probabilities else None


def tokens_a_sample(case: Case) -> int:
    return max(np.size(value) for value in case.data.load(case.data.split([0], 1)[0]).feed.values())


def usual_batch_size(case: Case, shape_probe: ShapeProbe) -> int:
    """A language model's weights are widened or unpacked for each batch, so short windows go several at a time."""
    if token_output(case) is None:
        return shape_probe.batch_size
    by_taps = thresholds.TEXT_BATCH_VALUES * shape_probe.samples // max(map(math.prod, shape_probe.shapes.values()))
    return max(shape_probe.batch_size, min(thresholds.TEXT_BATCH_TOKENS // tokens_a_sample(case), by_taps))


@dataclass(frozen=True)
class Estimates:
    """The units that need no screening, since their estimates are below the leaders'."""

    kl: Mapping[str, float] = field(default_factory=dict)
    sizes: Mapping[str, float] = field(default_factory=dict)
    output: str | None = None
    samples: int = 0
    leader_samples: Sequence[int] = ()  # enough to measure the others on
    close_samples: Sequence[int] = ()  # the first of those, enough to look for causes on


def estimate_impacts(
    runner: TrialRunner, perturbations: Mapping[str, Perturbation], order: SampleOrder, outputs: Scores
) -> Estimates:
    """Nothing, unless a real run of all those units together bears their estimates out."""
    if (name := token_output(runner.case)) is None or name not in outputs.outputs:
        return Estimates()
    task, rows = runner.case.tasks.of(name), outputs.outputs[name].rows
    tokens = outputs.outputs[name].total("decisions") / len(rows) or 1
    many, few, close = (
        order.samples[: max(math.ceil(wanted / tokens), order.odd)]
        for wanted in (thresholds.ESTIMATE_TOKENS, thresholds.LEADER_TOKENS, thresholds.CLOSE_LOOK_TOKENS)
    )
    options = {unit: (unit, partial(_perturbed, one)) for unit, one in perturbations.items()}
    found = estimate_kl(runner, options, many)
    lesser = {unit: found[unit] for unit in sorted(found, key=lambda unit: -found[unit])[thresholds.LEADERS :]}
    if not (trial := tuple(perturbations[unit] for unit in lesser)):
        return Estimates()
    together = runner.run("Checking the estimates", {trial: trial}, order.first(1))[trial]
    if together.size > thresholds.REPRODUCED * size_at(sum(lesser.values()), task):
        return Estimates()
    return Estimates(lesser, {unit: size_at(kl, task) for unit, kl in lesser.items()}, name, len(many), few, close)


def _perturbed(perturbation: Perturbation, case: Case, step: Step) -> Arrays:
    return perturb(case.setup, perturbation, step)


def estimate_kl(runner: TrialRunner, options: Mapping[Key, Option], samples: Sequence[int]) -> dict[Key, float]:
    """In nats a token. It leaves out what no gradient can judge, which is everything if the model has none."""
    if token_output(runner.case) is None:
        return {}
    sums: dict[Key, float] = defaultdict(float)
    tokens, unjudged = 0, set[Key]()
    jobs = [(batch, options) for batch in runner.batches(samples)]
    for found, count in runner.workers.map("Sensitivity by gradients", _estimate_batch, jobs):
        tokens += count
        unjudged |= {key for key, value in found.items() if not math.isfinite(value)}
        for key, value in found.items():
            sums[key] += value
    return {key: value / max(tokens, 1) for key, value in sums.items() if key not in unjudged}


def _estimate_batch(case: Case, job: tuple[tuple[int, ...], Mapping[Key, Option]]) -> tuple[dict[Key, float], int]:
    """The sums over the batch's tokens, and their number."""
    samples, options = job
    by_unit: dict[str, list[Key]] = defaultdict(list)
    for key, (unit, _) in options.items():
        by_unit[unit].append(key)
    found, spool = dict[Key, float](), Spool()
    errors: dict[str, list[tuple[Key, Spooled]]] = defaultdict(list)  # by tap, until its gradient comes

    def watch(step: Step) -> Receiver:
        for key in by_unit[step.unit.name]:
            try:
                own = _errors(step.outputs, options[key][1](case, step))
            except CannotRun:
                own = None
            found[key] = math.nan if own is None else 0.0
            for tap, error in (own or {}).items():
                errors[tap].append((key, spool.keep(error)))
        return receive

    def receive(tap: str, gradient: np.ndarray) -> None:
        for key, error in errors.pop(tap, ()):
            found[key] += _half_square(few := sampled(gradient), error()) * gradient.size / max(few.size, 1)

    try:
        tokens = noise_gradients(case, case.data.load(samples), by_unit, watch)
    except CannotRun:
        return dict.fromkeys(options, math.nan), 0
    # A tensor that is written in place gets no gradient.
    return found | {key: math.nan for left in errors.values() for key, error in left if error().any()}, tokens


def noise_gradients(case: Case, batch: Batch, units: Collection[str], watch: Callable[[Step], Receiver]) -> int:
    """Takes them back to the taps of these units, and returns the number of tokens. Raises CannotRun."""
    assert isinstance(case.model, Differentiable)
    counts: list[int] = []
    case.model.gradients(batch, units, watch, partial(_noise, case, batch, counts))
    return sum(counts)


def _noise(case: Case, batch: Batch, counts: list[int], outputs: Arrays) -> Arrays:
    name = token_output(case) or ""
    task, logits = case.tasks.of(name), outputs[name]
    kept = along(case.tasks.positions(batch.feed), logits.shape, task.token_axis)
    tokens = logits.size // logits.shape[task.axis]
    counts.append(tokens if kept is None else int(kept.sum()) * tokens // kept.size)

    def noise(values: np.ndarray, numbers: np.ndarray, kept: np.ndarray | None) -> np.ndarray:
        found = np.moveaxis(_token_noise(np.moveaxis(values, task.axis, -1), batch.samples, numbers), -1, task.axis)
        return found if kept is None else found * kept

    def at(positions: np.ndarray) -> np.ndarray:
        numbers = np.arange(tokens).reshape(logits.shape[:2])[:, positions]
        return noise(at_positions(logits, positions), numbers, None if kept is None else at_positions(kept, positions))

    if isinstance(logits, LongLogits):
        return {name: LongLogits(logits.shape, at).as_array()}
    return {name: noise(logits, np.arange(tokens), kept)}


def _token_noise(logits: np.ndarray, samples: tuple[int, ...], numbers: np.ndarray) -> np.ndarray:
    """Random signs give the covariance diag(p) - pp' as a sampled token does, without its rare large values.

    They follow from the token's number in its batch, so that any piece of the noise can be made again.
    """
    rows = logits.reshape(-1, logits.shape[-1])
    noise: np.ndarray = np.empty_like(rows)
    for row, out, number in zip(rows, noise, numbers.reshape(-1).tolist(), strict=True):
        p, random = probabilities(row), np.random.default_rng((samples[0], number))
        signs = np.unpackbits(np.frombuffer(random.bytes(len(p) // 8 + 1), np.uint8), count=len(p))
        np.multiply(np.sqrt(p), signs.astype(np.float32) * 2 - 1, out=out)
        out -= p * out.sum()
    return noise.reshape(logits.shape)


@np.errstate(all="ignore")
def _errors(exact: Arrays, changed: Arrays) -> dict[str, np.ndarray] | None:
    """By tap. None where an index or a shape has changed, which no gradient can judge."""
    errors = {}
    for tap, values in exact.items():
        if (got := changed.get(tap, values)) is values:
            continue
        if values.dtype.kind == "f" and got.shape == values.shape:
            errors[tap] = np.asarray(sampled_like(values, got) - sampled(values))
        elif not np.array_equal(got, values):
            return None
    return errors


@np.errstate(all="ignore")
def _half_square(gradient: np.ndarray, error: np.ndarray) -> float:
    """Each token's term is squared by itself. That drops the products between tokens, which are mostly noise."""
    return float(np.square(np.vecdot(np.atleast_1d(gradient), np.atleast_1d(error)), dtype=np.float64).sum()) / 2

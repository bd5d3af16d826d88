"""Scores the outputs of a run on one batch. Every command's metrics come from here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tracer.core.errors import CannotRun, InputError
from tracer.core.protocols import Arrays, Batch
from tracer.core.tasks import Task, Tasks
from tracer.metrics.channels import Channels
from tracer.metrics.comparing import Reference, as_arrays
from tracer.metrics.decisions import Decisions, has_decisions
from tracer.metrics.detections import match_rows
from tracer.metrics.distributions import Distributions
from tracer.metrics.output_scores import OUTPUT_ROW, OutputScores
from tracer.metrics.padding import along
from tracer.metrics.scores import SAMPLE_ROW, Scores
from tracer.metrics.stats import MOMENTS, Rows, Sums
from tracer.metrics.user_metric import Metric, apply_metric


@dataclass(frozen=True)
class Scorer:
    """What outputs are judged by, besides golden."""

    tasks: Tasks = field(default_factory=Tasks)
    # A row for each sample of the data, by output. Those under None are for whichever output they fit.
    labels: Mapping[str | None, np.ndarray] = field(default_factory=dict)
    metric: Metric | None = None
    for_any_goal: bool = False  # also count what the outputs' tasks do not ask for


class GoldenOutputs:
    """One batch's golden outputs, ready to score any number of other runs."""

    def __init__(self, outputs: Arrays, batch: Batch, scorer: Scorer) -> None:
        self._golden, self._batch, self._scorer = outputs, batch, scorer
        self._labels = {name: labels[list(batch.samples)] for name, labels in scorer.labels.items()}
        kept, arrays = scorer.tasks.positions(batch.feed), as_arrays(outputs)
        self._detected = {name: value for name, value in arrays.items() if scorer.tasks.of(name).kind == "detections"}
        self._outputs = {
            name: _Output(
                value, scorer.tasks.of(name), batch, kept, self._labels.get(name, self._labels.get(None)), scorer
            )
            for name, value in arrays.items()
            if name not in self._detected
        }
        self._names = list(arrays)

    def judge(self, outputs: Arrays | CannotRun) -> Scores:
        table = np.full(len(self._batch.samples), np.array((0, math.nan, math.nan), SAMPLE_ROW))
        table["sample"] = self._batch.samples
        if isinstance(outputs, CannotRun):
            return Scores(failure=str(outputs), table=Rows((table,)), failed_node=outputs.node)
        got = as_arrays(outputs)
        found = {name: output.judge(got[name]) for name, output in self._outputs.items() if name in got}
        found |= self._detections(got)
        scores = {name: found[name] for name in self._names if name in found}
        if self._scorer.metric is not None:
            has_strays = any(one.sums.nan_count or one.sums.inf_count for one in scores.values())
            try:
                table["golden_metric"], table["metric"] = apply_metric(
                    self._scorer.metric, self._batch, self._golden, None if has_strays else outputs, self._labels
                )
            except InputError:
                # A metric that takes FP32's outputs, and fails on another shape, is not at fault.
                if not any(one.mismatch for one in scores.values()):
                    raise
        nan_count = sum(output.nan_count for output in self._outputs.values())
        return Scores(scores, None, Rows((table,)), nan_count, labelled=frozenset(self._labels))

    def _detections(self, got: Arrays) -> dict[str, OutputScores]:
        """Outputs with as many rows are one table. Values are compared in the rows that match."""
        samples, tables = self._batch.samples, dict[tuple[int, bool], dict[str, int]]()
        for name, value in self._detected.items():
            if name in got and got[name].ndim == value.ndim:
                axis = self._scorer.tasks.of(name).axis % value.ndim
                is_cut = axis > 0 and len(value) == len(got[name]) == len(samples)
                tables.setdefault((value.shape[axis], is_cut or len(samples) == 1), {})[name] = axis
        scores: dict[str, OutputScores] = {}
        for (_, is_cut), axes in tables.items():
            for at, sample in enumerate(samples if is_cut else [-1]):
                part = slice(at, at + 1) if is_cut and len(samples) > 1 else slice(None)
                ours, theirs = ({name: side[name][part] for name in axes} for side in (self._detected, got))
                rows, others, both = match_rows(ours, theirs, axes)
                for name, axis in axes.items():
                    reference = Reference(ours[name].take(rows, axis), (sample,) if is_cut else ())
                    sums, table = _compared(reference, theirs[name].take(others, axis))
                    if (strays := Reference(np.zeros_like(theirs[name])).compare(theirs[name])).is_broken:
                        sums = strays  # a NaN matches no row, and must not pass for a missing one
                    table["matched"], table["detected"] = 2 * len(rows), both
                    one = OutputScores(self._scorer.tasks.of(name), sums, Rows((table,)))
                    scores[name] = scores[name] + one if name in scores else one
        return scores


class _Output:
    def __init__(
        self,
        values: np.ndarray,
        task: Task,
        batch: Batch,
        positions: np.ndarray | None,
        labels: np.ndarray | None,
        scorer: Scorer,
    ) -> None:
        samples, self._task, self._for_any_goal = batch.samples, task, scorer.for_any_goal
        self._is_codes = task.kind == "tensor" and values.dtype.kind in "iu" and values.itemsize == 1
        values = values.astype(np.float32) if self._is_codes else values
        is_cut, is_float = len(samples) == 1 or values.shape[:1] == (len(samples),), values.dtype.kind == "f"
        self._samples_a_row = 1 if is_cut else len(samples)
        self._kept = kept = along(positions, values.shape, task.token_axis)
        self._reference = Reference(values, samples if is_cut else (), 0, 1 if values.ndim == 4 else -1, kept)
        rows, is_finite = len(self._reference.rows), math.isfinite(sum(self._reference.extremes))
        self.nan_count = int(np.isnan(self._reference.values).sum()) if is_float and not is_finite else 0
        is_plain = task.kind == "tensor" and task.is_judged and is_float and is_finite and values.size > 0
        self._channels = Channels.of(self._reference.values) if is_plain else Channels()
        is_scores = task.kind in ("classes", "tokens")
        axis = task.axis if is_scores else 1 if values.ndim >= 4 and values.shape[1] > 1 else -1
        self._decisions = self._distributions = None
        if (is_scores or (scorer.for_any_goal and task.is_judged)) and has_decisions(values, rows, axis):
            self._decisions = Decisions(values, rows, axis, kept, labels)
            if is_scores and is_float:
                self._distributions = Distributions(values, task, rows, kept, batch.feed.get(task.token_ids or ""))
        self._vectors = self._pooled(values) if task.kind == "embedding" and values.size else None

    def _pooled(self, values: np.ndarray) -> np.ndarray:
        """Of length 1, as [rows, vectors, width]. The mean over tokens has the direction of their sum."""
        if values.ndim == 3:
            kept = True if self._kept is None else self._kept
            values = values.sum(self._task.token_axis or 1, np.float64, where=kept)
        vectors = values.astype(np.float64).reshape(len(self._reference.rows), -1, values.shape[-1])
        return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-300)

    def judge(self, got: np.ndarray) -> OutputScores:
        got = got.astype(np.float32) if self._is_codes else got
        sums, rows = _compared(self._reference, got)
        if sums.shapes:
            rows["reshaped"] = self._samples_a_row
            return OutputScores(self._task, sums, Rows((rows,)))
        channels, tokens = Channels(), Rows()
        if self._decisions is not None:
            self._decisions.count(got, rows, self._for_any_goal)
        if self._distributions is not None and not sums.is_broken:
            found = self._distributions.count(got, rows)
            if self._task.kind == "tokens" and self._reference.samples:
                found["sample"] = np.take(self._reference.samples, found["sample"])
                tokens = Rows((found,))
        if self._vectors is not None and not sums.is_broken:
            ours, theirs = self._vectors, self._pooled(got)
            # Half the squared distance keeps the digits that 1 - cosine loses. A zero vector has no direction.
            distances = np.where(ours.any(-1) == theirs.any(-1), np.sum((ours - theirs) ** 2, -1) / 2, 1)
            rows["vectors"], rows["cosine_distance"] = distances.shape[1], distances.sum(1)
        if self._channels.axes and not sums.is_broken:
            with np.errstate(over="ignore"):
                channels = self._channels.with_error(self._reference.shown(got) - self._reference.values)
        is_one_decision = self._decisions is not None and self._decisions.per_row == self._samples_a_row
        return OutputScores(self._task, sums, Rows((rows,)), channels, is_one_decision, tokens)


def _compared(reference: Reference, got: np.ndarray) -> tuple[Sums, np.ndarray]:
    sums, moments = reference.compare_samples(got)
    rows = np.zeros(len(moments), OUTPUT_ROW)
    rows[list(MOMENTS.names or ())], rows["sample"] = moments, reference.samples or -1
    return sums, rows

"""Scores the outputs of a run on one batch. Every command's metrics come from here."""

import math
from dataclasses import dataclass

import numpy as np

from tracer.core.errors import CannotRun, InputError
from tracer.core.protocols import Arrays
from tracer.metrics.channels import Channels
from tracer.metrics.comparing import Reference, as_arrays
from tracer.metrics.decisions import Decisions
from tracer.metrics.scores import OUTPUT_ROW, SAMPLE_ROW, OutputScores, Scores
from tracer.metrics.stats import MOMENTS, Rows
from tracer.metrics.user_metric import Metric, apply_metric


@dataclass(frozen=True)
class Scorer:
    """What the user gave to judge by, besides golden. `labels` has a row for each sample of the data."""

    labels: np.ndarray | None = None
    metric: Metric | None = None


class GoldenOutputs:
    """One batch's golden outputs, ready to score any number of other runs."""

    def __init__(self, outputs: Arrays, samples: tuple[int, ...], scorer: Scorer | None = None) -> None:
        self._golden, self._samples, self._scorer = outputs, samples, scorer or Scorer()
        self._labels = None if self._scorer.labels is None else self._scorer.labels[list(samples)]
        self._outputs = {name: _Output(value, samples, self._labels) for name, value in as_arrays(outputs).items()}

    def judge(self, outputs: Arrays | CannotRun) -> Scores:
        table = np.full(len(self._samples), np.array((0, math.nan, math.nan), SAMPLE_ROW))
        table["sample"] = self._samples
        if isinstance(outputs, CannotRun):
            return Scores(failure=str(outputs), table=Rows((table,)), failed_node=outputs.node)
        got = as_arrays(outputs)
        scores = {name: output.judge(got[name]) for name, output in self._outputs.items() if name in got}
        if self._scorer.metric is not None:
            has_strays = any(one.sums.nan_count or one.sums.inf_count for one in scores.values())
            try:
                table["golden_metric"], table["metric"] = apply_metric(
                    self._scorer.metric, self._samples, self._golden, None if has_strays else outputs, self._labels
                )
            except InputError:
                # A metric that takes FP32's outputs, and fails on another shape, is not at fault.
                if not any(one.mismatch for one in scores.values()):
                    raise
        return Scores(scores, None, Rows((table,)), sum(output.nan_count for output in self._outputs.values()))


class _Output:
    def __init__(self, values: np.ndarray, samples: tuple[int, ...], labels: np.ndarray | None) -> None:
        is_cut = len(samples) == 1 or values.shape[:1] == (len(samples),)
        self._reference = Reference(values, samples if is_cut else (), channel_axis=1 if values.ndim == 4 else -1)
        self._decisions = Decisions(values, len(self._reference.rows), labels)
        self._samples_a_row = 1 if is_cut else len(samples)
        self._is_classes = self._decisions.wanted is not None and self._decisions.wanted.size == len(samples)
        is_float, is_finite = values.dtype.kind == "f", math.isfinite(sum(self._reference.extremes))
        self._channels = Channels.of(values) if is_float and is_finite and values.size else Channels()
        self.nan_count = int(np.isnan(values).sum()) if is_float and not is_finite else 0

    def judge(self, got: np.ndarray) -> OutputScores:
        sums, moments = self._reference.compare_samples(got)
        rows = np.zeros(len(moments), OUTPUT_ROW)
        rows[list(MOMENTS.names or ())], rows["sample"] = moments, self._reference.samples or -1
        if sums.shapes:
            rows["reshaped"] = self._samples_a_row
            return OutputScores(sums, Rows((rows,)))
        self._decisions.count(got, rows)
        channels = Channels()
        if self._channels.axes and not sums.is_broken:
            with np.errstate(over="ignore"):
                channels = self._channels.with_error(got - self._reference.values)
        return OutputScores(sums, Rows((rows,)), channels, self._is_classes)

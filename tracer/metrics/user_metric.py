"""The user's own metric.

It is called for each sample as `metric(outputs, labels, golden)`, or with as many of these as it takes: arrays by
output name and the labels, all as a batch of one. A parameter named `inputs` gets the sample's inputs.
It returns a number, and the metric is their mean.

A metric whose first parameter is named `all_outputs`, as for mAP or nDCG, is called once for the whole data set. Each
of its arguments is then a list with one such entry for each sample.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tracer.core.errors import InputError
from tracer.core.files import is_function_reference, load_function
from tracer.core.protocols import Arrays, Batch
from tracer.metrics.stats import Rows

Metric = Callable[..., Any]
_MOST_RECORDED_BYTES = 4 * 2**30


class _Sample(NamedTuple):
    number: int
    outputs: Arrays | None  # None for a run that is broken
    labels: Any
    golden: Arrays
    inputs: Arrays


def load_metric(source: Any) -> Metric | None:
    """From `file.py:function`, or as it is."""
    if source is None or callable(source):
        return source
    if not is_function_reference(source):
        raise InputError(f"The metric {source} does not name a function. Write it as file.py:function.")
    return load_function(source)


def _parameters(metric: Metric) -> Mapping[str, inspect.Parameter]:
    try:
        return {
            name.removeprefix("all_") if at else name: one
            for at, (name, one) in enumerate(inspect.signature(metric).parameters.items())
        }
    except (TypeError, ValueError):  # a function that is written in C
        return {}


def is_over_data_set(metric: Metric) -> bool:
    return next(iter(_parameters(metric)), "") == "all_outputs"


def apply_metric(
    metric: Metric, batch: Batch, golden: Arrays, got: Arrays | None, labels: Mapping[str | None, np.ndarray]
) -> np.ndarray:
    """Returns its values for FP32 and for the run, as [2, samples]."""
    values = []
    for one in _samples(batch, golden, got, labels):
        best, ours = (
            math.nan if side is None else _call(metric, _copy(side), one.labels, _copy(one.golden), _copy(one.inputs))
            for side in (one.golden, one.outputs)
        )
        if got is not None and math.isnan(best) and math.isnan(ours):
            raise InputError(f"The metric gives no number for sample {one.number}, even in FP32. Make it return one.")
        values.append((best, ours))
    return np.array(values).T


@dataclass(frozen=True)
class Recorded:
    """The outputs of each sample, for a metric over the whole data set."""

    metric: Metric
    samples: Rows
    size: int  # in bytes

    @staticmethod
    def of(
        metric: Metric, batch: Batch, golden: Arrays, got: Arrays | None, labels: Mapping[str | None, np.ndarray]
    ) -> "Recorded":
        batch = batch if "inputs" in _parameters(metric) else Batch(batch.samples, {})
        # Copies, since a runtime may write to its outputs' memory again.
        samples = _samples(batch, _copy(golden), got and _copy(got), labels)
        size = sum(getattr(value, "nbytes", 0) for side in (golden, got or {}, batch.feed) for value in side.values())
        return Recorded(metric, Rows((np.fromiter(samples, object),)), size)

    def __add__(self, other: "Recorded") -> "Recorded":
        if self.size + other.size > _MOST_RECORDED_BYTES:
            raise InputError(
                "A metric over the whole data set keeps all outputs in memory, and these pass "
                f"{_MOST_RECORDED_BYTES >> 30} GiB. Use fewer --samples, or a metric for each sample."
            )
        return Recorded(self.metric, self.samples + other.samples, self.size + other.size)

    @cached_property
    def _values(self) -> tuple[float, float]:
        return self._over(self.samples.array)

    def values(self, picks: np.ndarray | slice | None = None) -> tuple[float, float]:
        """Returns the metric for FP32 and for the run."""
        return self._values if picks is None else self._over(self.samples.array[picks])

    def _over(self, picked: Sequence[_Sample] | np.ndarray) -> tuple[float, float]:
        samples = sorted(picked, key=lambda one: one.number)
        labels = [one.labels for one in samples] if samples and samples[0].labels is not None else None

        def call(sides: Sequence[Arrays | None]) -> float:
            if not sides or any(side is None for side in sides):
                return math.nan
            golden = [_copy(one.golden) for one in samples] if len(_parameters(self.metric)) > 2 else None
            outputs = [_copy(side or {}) for side in sides]
            return _call(self.metric, outputs, labels, golden, [_copy(one.inputs) for one in samples])

        return call([one.golden for one in samples]), call([one.outputs for one in samples])


def _copy(arrays: Arrays) -> Arrays:
    """The metric may well write to its arguments."""
    return {name: value.copy() for name, value in arrays.items()}


def _samples(
    batch: Batch, golden: Arrays, got: Arrays | None, labels: Mapping[str | None, np.ndarray]
) -> Iterator[_Sample]:
    count = len(batch.samples)
    for at, sample in enumerate(batch.samples):
        own = {name: rows[at : at + 1] for name, rows in labels.items()}
        inputs = {
            name: v[at : at + 1] if count > 1 and v.shape[:1] == (count,) else v for name, v in batch.feed.items()
        }
        outputs = None if got is None else _cut(got, at, count)
        yield _Sample(sample, outputs, own.get(None, own or None), _cut(golden, at, count), inputs)


def _cut(outputs: Arrays, at: int, count: int) -> Arrays:
    if count == 1:
        return outputs
    for name, value in outputs.items():
        if np.shape(value)[:1] != (count,):
            raise InputError(f"The metric takes one sample, and {name} cannot be cut into samples. Use --batch-size 1.")
    return {name: value[at : at + 1] for name, value in outputs.items()}


def _call(metric: Metric, outputs: Any, labels: Any, golden: Any, inputs: Any) -> float:
    parameters = _parameters(metric)
    asks_inputs = parameters.get("inputs")
    try:
        rest = iter((outputs, labels, golden, inputs))
        places = [p for p in parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        places = places[: 3 + bool(asks_inputs)] if any(p.default is not p.empty for p in places[3:]) else places[:4]
        arguments = [inputs if at and p is asks_inputs else next(rest) for at, p in enumerate(places)]
        keywords = {asks_inputs.name: inputs} if asks_inputs and asks_inputs not in places else {}
        return float(np.asarray(metric(*(arguments or (outputs, labels)), **keywords), np.float64).item())
    except (Exception, SystemExit) as error:  # an exit with status 0 would pass a check
        how = (
            "once as metric(all_outputs, all_labels), with lists that hold each sample's"
            if is_over_data_set(metric)
            else "for each sample as metric(outputs, labels) or metric(outputs, labels, golden), with"
        )
        raise InputError(
            f"The metric failed with {type(error).__name__}: {error}. It is called {how} arrays by output name as a "
            f"batch of one{' and None for the labels, as none were given' if labels is None else ''}, and must return "
            "one number."
        ) from error

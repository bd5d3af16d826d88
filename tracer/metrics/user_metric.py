"""The user's own metric.

It is called for each sample as `metric(outputs, labels, golden)`, or with as many of these as it takes: arrays by
output name and the labels, all as a batch of one. It returns a number, and the metric is their mean.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tracer.core.errors import InputError
from tracer.core.files import is_function_reference, load_function
from tracer.core.protocols import Arrays

Metric = Callable[..., Any]


def load_metric(source: Any) -> Metric | None:
    """From `file.py:function`, or as it is."""
    if source is None or callable(source):
        return source
    if not is_function_reference(source):
        raise InputError(f"The metric {source} does not name a function. Write it as file.py:function.")
    return load_function(source)


def apply_metric(
    metric: Metric, samples: tuple[int, ...], golden: Arrays, got: Arrays | None, labels: np.ndarray | None
) -> np.ndarray:
    """Its values for FP32 and for the run, as [2, samples]. `got` is None for a run that is broken."""
    values = []
    for at, sample in enumerate(samples):
        reference, label = _sample(golden, at, len(samples)), None if labels is None else labels[at : at + 1]
        best = _call(metric, reference, label, reference)
        ours = math.nan if got is None else _call(metric, _sample(got, at, len(samples)), label, reference)
        if got is not None and math.isnan(best) and math.isnan(ours):
            raise InputError(f"The metric gives no number for sample {sample}, even in FP32. Make it return one.")
        values.append((best, ours))
    return np.array(values).T


def _sample(outputs: Arrays, at: int, count: int) -> Arrays:
    if count == 1:
        return outputs
    for name, value in outputs.items():
        if np.shape(value)[:1] != (count,):
            raise InputError(f"The metric takes one sample, and {name} cannot be cut into samples. Use --batch-size 1.")
    return {name: value[at : at + 1] for name, value in outputs.items()}


def _call(metric: Metric, outputs: Arrays, labels: np.ndarray | None, golden: Arrays) -> float:
    try:
        parameters = inspect.signature(metric).parameters.values()
        takes = sum(p.kind is p.POSITIONAL_ONLY or p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
        # Copies, since the metric may well write to them.
        given = [{name: value.copy() for name, value in side.items()} for side in (outputs, golden)]
        return float(np.asarray(metric(*(given[0], labels, given[1])[: takes or 2]), np.float64).item())
    except (Exception, SystemExit) as error:  # an exit with status 0 would pass a check
        raise InputError(
            f"The metric failed with {type(error).__name__}: {error}. It is called for each sample as "
            "metric(outputs, labels) or metric(outputs, labels, golden), with arrays by output name as a batch of "
            f"one{' and None for the labels, as none were given' * (labels is None)}, and must return one number."
        ) from error

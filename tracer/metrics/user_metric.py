"""The user's own metric.

It is called for each sample as `metric(outputs, labels, golden)`, or with as many of these as it takes: arrays by
output name and the labels, all as a batch of one. A parameter named `inputs` gets the sample's inputs.
It returns a number, and the metric is their mean.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from tracer.core.errors import InputError
from tracer.core.files import is_function_reference, load_function
from tracer.core.protocols import Arrays, Batch

Metric = Callable[..., Any]


def load_metric(source: Any) -> Metric | None:
    """From `file.py:function`, or as it is."""
    if source is None or callable(source):
        return source
    if not is_function_reference(source):
        raise InputError(f"The metric {source} does not name a function. Write it as file.py:function.")
    return load_function(source)


def apply_metric(
    metric: Metric, batch: Batch, golden: Arrays, got: Arrays | None, labels: Mapping[str | None, np.ndarray]
) -> np.ndarray:
    """Its values for FP32 and for the run, as [2, samples]. `got` is None for a run that is broken."""
    values, count = [], len(batch.samples)
    for at, sample in enumerate(batch.samples):
        own = {name: rows[at : at + 1] for name, rows in labels.items()}
        inputs = {
            name: v[at : at + 1] if count > 1 and v.shape[:1] == (count,) else v for name, v in batch.feed.items()
        }
        reference = _sample(golden, at, count)
        call = partial(_call, metric, labels=own.get(None, own or None), golden=reference, inputs=inputs)
        best, ours = call(reference), math.nan if got is None else call(_sample(got, at, count))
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


def _call(metric: Metric, outputs: Arrays, labels: Any, golden: Arrays, inputs: Arrays) -> float:
    try:
        parameters = inspect.signature(metric).parameters
        # Copies, since the metric may well write to them.
        outputs, golden, inputs = (
            {name: value.copy() for name, value in side.items()} for side in (outputs, golden, inputs)
        )
        rest = iter((outputs, labels, golden, inputs))
        places = [p for p in parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        places = (
            places[: 3 + ("inputs" in parameters)] if any(p.default is not p.empty for p in places[3:]) else places[:4]
        )
        arguments = [inputs if at and p.name == "inputs" else next(rest) for at, p in enumerate(places)]
        is_keyword = "inputs" in parameters and parameters["inputs"] not in places
        value = metric(*(arguments or (outputs, labels)), **({"inputs": inputs} if is_keyword else {}))
        return float(np.asarray(value, np.float64).item())
    except (Exception, SystemExit) as error:  # an exit with status 0 would pass a check
        raise InputError(
            f"The metric failed with {type(error).__name__}: {error}. It is called for each sample as "
            "metric(outputs, labels) or metric(outputs, labels, golden), with arrays by output name as a batch of "
            f"one{' and None for the labels, as none were given' * (labels is None)}, and must return one number."
        ) from error

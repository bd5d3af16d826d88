"""What the work on units takes: a model cut into units, one low-precision setup of it, and data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tracer.core.protocols import Arrays, Data, Model, Setup
from tracer.core.tasks import Tasks


@dataclass(frozen=True)
class Case:
    model: Model
    setup: Setup
    data: Data
    tasks: Tasks = field(default_factory=Tasks)
    state: Mapping[str, str] = field(default_factory=dict)  # the input that each output feeds at the next step
    tolerance: float = 0.05  # the output rel-L2 that counts as ordinary noise
    batch_size: int | None = None  # the judge's, where the results depend on it or the user gave one
    labels: Mapping[str | None, np.ndarray] = field(default_factory=dict)  # by output, with a row for each sample
    text: Any = None  # the Scores of what an encoder-decoder target writes by itself, which decide its verdict
    metric: Callable[..., Any] | None = None  # the user's
    # The golden outputs of the last few batches that trials ran on, by their samples.
    recent_golden: dict[tuple[int, ...], Arrays] = field(default_factory=dict, init=False, compare=False, repr=False)

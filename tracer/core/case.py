"""What the work on units takes: a model cut into units, one low-precision setup of it, and data."""

from dataclasses import dataclass

from tracer.core.protocols import Data, Model, Setup


@dataclass(frozen=True)
class Case:
    model: Model
    setup: Setup
    data: Data

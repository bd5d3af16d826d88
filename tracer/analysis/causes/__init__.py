"""The causes of lost accuracy, a file for each, in the order in which they are asked."""

from tracer.analysis.causes.amplification import Amplification
from tracer.analysis.causes.cause import Cause, Effect, Mismatch, Symptom
from tracer.analysis.causes.clipping import Clipping
from tracer.analysis.causes.decision import Decision
from tracer.analysis.causes.graph_mismatch import GraphMismatch
from tracer.analysis.causes.mixed_ranges import MixedRanges
from tracer.analysis.causes.outliers import Outliers
from tracer.analysis.causes.overflow import Overflow
from tracer.analysis.causes.resolution import Resolution
from tracer.analysis.causes.runtime import RuntimeFault
from tracer.analysis.causes.underflow import Underflow
from tracer.analysis.causes.unknown import Unknown
from tracer.analysis.causes.values import PointValues
from tracer.analysis.causes.weight_range import WeightRange
from tracer.analysis.measure import Tally
from tracer.core.errors import InputError
from tracer.core.protocols import Unit

__all__ = ["CAUSES", "Cause", "Effect", "Mismatch", "PointValues", "Symptom", "mismatch_in", "register_cause"]

_BUILT_IN: tuple[Cause, ...] = (
    Overflow(),
    Clipping(),
    WeightRange(),
    MixedRanges(),
    Outliers(),
    Underflow(),
    Decision(),
    Amplification(),
    Resolution(),
    GraphMismatch(),
    RuntimeFault(),
    Unknown(),
)
CAUSES = {cause.name: cause for cause in _BUILT_IN}


def register_cause(cause: Cause) -> None:
    """It is asked before those that are there already, which between them explain everything."""
    if cause.name in CAUSES:
        raise InputError(f"There is a cause named {cause.name!r} already. Give this one another name.")
    if "" not in cause.remedies:
        raise InputError(f'The cause {cause.name!r} has no usual remedy. Give one in `remedies`, under the key "".')
    CAUSES[cause.name] = cause
    for name in list(CAUSES)[:-1]:
        CAUSES[name] = CAUSES.pop(name)


def mismatch_in(unit: Unit, tally: Tally) -> tuple[Cause, Mismatch] | None:
    """Why the target is not the emulation in this unit, if it is not."""
    return next(((cause, found) for cause in CAUSES.values() if (found := cause.in_target(unit, tally))), None)

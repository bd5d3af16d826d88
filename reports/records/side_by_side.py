"""The record of several traces of one model."""

from dataclasses import dataclass, replace

from reports.records.record import Report
from reports.records.trace import TraceReport


@dataclass(frozen=True, kw_only=True)
class Configuration:
    name: str
    trace: TraceReport


@dataclass(frozen=True, kw_only=True)
class SideBySideReport(Report):
    configurations: tuple[Configuration, ...]

    def __post_init__(self) -> None:
        if not self.configurations:
            raise ValueError("it has no configurations")

    def for_saving(self) -> "SideBySideReport":
        return replace(
            self, configurations=tuple(replace(one, trace=one.trace.for_saving()) for one in self.configurations)
        )

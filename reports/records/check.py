"""The record of a check."""

from dataclasses import dataclass
from typing import Literal

from reports.records.closeness import Closeness
from reports.records.provenance import Provenance
from reports.records.record import FORMS, Report
from reports.records.trace import Finding
from reports.records.verdict import NextCommand, Verdict

# INCOMPLETE: nothing failed, but the evidence does not earn a pass. XFAIL: a known limit. XPASS: a known limit that
# now passes. ERROR: the check's own input is bad.
Status = Literal["PASS", "INCOMPLETE", "FAIL", "XFAIL", "XPASS", "ERROR"]


@dataclass(frozen=True, kw_only=True)
class CheckResult(Closeness):
    """`name` is that of the recipe or target."""

    model: str
    status: Status
    reasons: tuple[str, ...] = ()  # why it does not pass
    known_limit: str | None = None
    next_commands: tuple[NextCommand, ...] = ()  # where there is no finding to fix
    finding: Finding | None = None  # the first of a trace
    runtime: str | None = None
    samples: int = 0
    positions: tuple[int, ...] | None = None  # of those samples in the data; None for its first
    seconds: float = 0.0
    notes: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        return f"{self.model} / {self.name}"


@dataclass(frozen=True, kw_only=True)
class CheckReport(Report):
    results: tuple[CheckResult, ...]
    suite: str | None = None
    strict: bool = False  # an XPASS fails the run
    allow_incomplete: bool = False
    provenance: Provenance

    @property
    def exit_status(self) -> int:
        found = {result.status for result in self.results}
        fails = "FAIL" in found or (self.strict and "XPASS" in found)
        return 2 if "ERROR" in found else int(fails or (self.is_incomplete and not self.allow_incomplete))

    @property
    def is_incomplete(self) -> bool:
        """An old report has a PASS with something not checked in place of INCOMPLETE."""
        return any(one.status == "INCOMPLETE" or (one.status == "PASS" and one.not_checked) for one in self.results)

    @property
    def verdict(self) -> Verdict:
        found = {result.status for result in self.results}
        return "lost" if "FAIL" in found else "incomplete" if self.is_incomplete or "ERROR" in found else "ok"

    @property
    def passed(self) -> bool:
        return self.exit_status == 0

    def derived_fields(self) -> dict[str, object]:
        return {"verdict": self.verdict, "passed": self.passed, "exit_status": self.exit_status}

    def to_junit(self) -> str:
        return FORMS["junit"](self)

"""Assertions for pytest and unittest."""

from collections.abc import Sequence
from typing import Any

from reports.records.check import CheckResult
from tracer.commands.check import check

__all__ = ["assert_close"]


def assert_close(model: Any, target: Any, data: Any, goal: str | Sequence[str] = (), **options: Any) -> CheckResult:
    """Raises an AssertionError that holds the top finding of a trace, unless `target` meets every goal.

    `options` are those of `tracer.check`. To check a recipe, give None for the target and `recipe="int8"`.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    report = check(model, data, target=target, goal=goal, **options)
    if not report.passed:
        raise AssertionError(str(report).rstrip())
    return report.results[0]

import gc
import os
import re

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read at import, and tests import onnxruntime themselves
# Tests run side by side, and threads that spin for a busy core cost more than they give on models this small.
for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(name, "1")

# The same examples on every run, and no failure because the machine is busy.
settings.register_profile(
    "repeatable", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")

# With PyTorch and transformers imported, each full collection walks a million objects.
gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def short_timing_turns(monkeypatch):
    """No test depends on how steady a measured time is."""
    monkeypatch.setattr("tracer.execution.timing._TURN_SECONDS", 0.001)
    monkeypatch.setattr("tracer.execution.timing._MOST_ROUNDS", 3)


@pytest.fixture(autouse=True)
def no_terminal_settings(monkeypatch):
    """Reports follow these, and a shell or a parallel test run may have set them."""
    for name in ("COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _refusing_missing_programs((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refusing_missing_programs((yield))


def _refusing_missing_programs(report):
    """CI installs every program and package that a test needs, so there a lack of one is a failure."""
    is_lacking = report.skipped and re.search("on the PATH|not installed|could not import", str(report.longrepr))
    if is_lacking and os.environ.get("TRACER_TESTS_NEED_ALL"):
        report.outcome, report.longrepr = "failed", f"CI must not skip this: {report.longrepr}"
    return report

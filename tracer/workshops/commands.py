"""The `tracer plan` command that would mend each finding of a trace."""

import os
import shlex
from dataclasses import replace

from reports.trace import RUN, Finding, TraceReport
from tracer.cases import Request, is_device, is_module
from tracer.targets.dumps import is_dump

_WITH_CHEAPER_REMEDIES = ("weight_range", "clipping", "outliers", "runtime")
_AGREEMENT = 0.97
_MOST_PINS = 8


def with_commands(report: TraceReport, request: Request) -> TraceReport:
    """Unchanged where a shell cannot name what was traced, or `plan` cannot mend it."""
    flags = {
        "--target": request.target,
        "--recipe": request.recipe,
        "--data": request.data,
        "--calibration-data": request.calibration_data,
        "--provider": request.provider,
        "--device": request.device,
    }
    given = {flag: value for flag, value in flags.items() if value is not None}
    has_file = request.target is not None and not is_device(request.target)
    is_named = all(isinstance(value, str | os.PathLike) for value in (request.model, *given.values()))
    if not is_named or is_dump(request.target) or (has_file and is_module(request.model)):
        return report
    words = ["tracer", "plan", os.fspath(request.model), *(w for f, v in given.items() for w in (f, os.fspath(v)))]
    words += [
        w for key, value in (request.session_options or {}).items() for w in ("--session-option", f"{key}={value}")
    ]
    words += [] if request.samples is None else ["--samples", str(request.samples)]
    is_edited = report.provenance.target is not None and not is_module(request.model) and not is_device(request.target)
    has_integers = is_edited and "int" in report.provenance.recipe

    def mended(finding: Finding) -> Finding:
        cheaper = ["--remedies", "all"] if has_integers and finding.cause in _WITH_CHEAPER_REMEDIES else []
        output = "fixed.onnx" if is_edited else "plan.toml"
        output = f"more-{output}" if output in map(os.path.basename, words) else output
        command = shlex.join([*words, *_goal(report, finding), *cheaper, "--output", output])
        return replace(finding, remedy=f"{finding.remedy}{RUN}{command}")

    return replace(report, findings=tuple(map(mended, report.findings)))


def _goal(report: TraceReport, finding: Finding) -> list[str]:
    """One that the target misses now. Where no whole output shows the fault, its units are pinned."""
    if any(output.agreement is not None and output.agreement < _AGREEMENT - 0.05 for output in report.outputs):
        return ["--goal", f"agreement>={_AGREEMENT}"]
    errors = [output.rel_l2 for output in (*report.outputs, *report.traced_outputs)]
    worst = max(filter(None, errors), default=0.0)
    goal = ["--goal", f"rel_l2<={report.tolerance:g}"]
    if None in errors or worst > report.tolerance:
        return goal
    if len(finding.units) > _MOST_PINS and worst:
        return ["--goal", f"rel_l2<={0.7 * worst:.2g}"]
    return goal + [word for unit in finding.units for word in ("--keep", unit)]

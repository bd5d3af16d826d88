"""The `tracer plan` command that would mend each finding of a trace."""

from dataclasses import replace

from reports.records.trace import RUN, Finding, TraceReport
from tracer.analysis.causes import CAUSES
from tracer.backends.device.dumps import is_dump
from tracer.commands.spelling import command_line, unlike
from tracer.inputs import Request, is_device, is_module

_SHARED_OPTIONS = (
    *("target", "recipe", "data", "calibration_data", "samples"),
    *("provider", "session_options", "custom_ops", "device"),
)
_AGREEMENT = 0.97
_MOST_PINS = 8
# A trace needs fewer samples than a plan, which holds half of them out, and counts flips where a trace sums errors.
_SAMPLES_FOR_AGREEMENT, _SAMPLES_FOR_AN_ERROR = 256, 32


def with_commands(report: TraceReport, request: Request) -> TraceReport:
    """Unchanged where a shell cannot name what was traced, or `plan` cannot mend it."""
    has_file = request.target is not None and not is_device(request.target)
    if is_dump(request.target) or (has_file and is_module(request.model)):
        return report
    given = {name: getattr(request, name) for name in _SHARED_OPTIONS}
    is_edited = report.provenance.target is not None and not is_module(request.model) and not is_device(request.target)
    has_integers = is_edited and any(p.step_low is not None for unit in report.units for p in unit.points)
    output = unlike("fixed.onnx" if is_edited else "plan.toml", [request.model, *given.values()])
    # A plan is judged on ONNX Runtime, where another runtime's fault does not show.
    is_elsewhere = (request.runtime or "onnxruntime").strip().casefold() != "onnxruntime"
    remedies = "all" if has_integers and any(CAUSES[f.cause].has_cheaper_remedies for f in report.findings) else None

    def mended(finding: Finding) -> Finding:
        goal, keep = _goal(report, finding)
        fewest = _SAMPLES_FOR_AGREEMENT if goal.startswith("agreement") else _SAMPLES_FOR_AN_ERROR
        shared = given | {"samples": request.samples and max(request.samples, fewest)}
        command = command_line("plan", request.model, **shared, goal=goal, keep=keep, remedies=remedies, output=output)
        if command is None or (is_elsewhere and finding.blame == "runtime"):
            return finding
        return replace(finding, remedy=f"{finding.remedy}{RUN}{command}")

    return replace(report, findings=tuple(map(mended, report.findings)))


def _goal(report: TraceReport, finding: Finding) -> tuple[str, tuple[str, ...]]:
    """One that the target misses now, and the units to pin where no whole output shows the fault."""
    if any(output.agreement is not None and output.agreement < _AGREEMENT - 0.05 for output in report.outputs):
        return f"agreement>={_AGREEMENT}", ()
    errors = [output.rel_l2 for output in (*report.outputs, *report.traced_outputs)]
    worst = max(filter(None, errors), default=0.0)
    goal = f"rel_l2<={report.tolerance:g}"
    if None in errors or worst > report.tolerance:
        return goal, ()
    if len(finding.units) > _MOST_PINS and worst:
        return f"rel_l2<={0.7 * worst:.2g}", ()
    return goal, finding.units

"""The shell commands that a report offers as the next step."""

import math
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from emulators.floats import FloatRounder
from reports.records.trace import RUN, Finding, TraceReport
from tracer.analysis.causes import CAUSES
from tracer.core.request import Request
from tracer.data import Dataset
from tracer.execution.candidates import Candidate
from tracer.inputs import is_checkpoint, is_gguf, model_kind, needs_calibration, read_recipe, target_kind
from tracer.metrics import limits

_SHARED_OPTIONS = (
    *("target", "recipe", "data", "calibration_data", "samples", "custom_ops", "dump_mode"),
    *("task", "mask", "state", "batch_size"),
    *("processor", "context", "trust_remote_code"),
    *("provider", "provider_options", "session_options", "device", "runtime", "precision_hint"),
)
_MOST_PINS = 8
# A trace needs fewer samples than a plan, which holds half of them out, and counts flips where a trace sums errors.
_SAMPLES_FOR_AGREEMENT, _SAMPLES_FOR_AN_ERROR = 256, 32


def command_line(command: str, request: Request, **others: Any) -> str | None:
    """None if the request holds a live object, which a shell cannot name. `others` are keywords of the function."""
    options = {name: getattr(request, name) for name in _SHARED_OPTIONS} | others
    if isinstance(request.data, Dataset) and request.data.paths:
        options["data"] = request.data.label
    if request.target is not None or request.recipe is None or not needs_calibration(read_recipe(request.recipe)):
        options["calibration_data"] = None
    words = ["tracer", command, request.model, *(word for pair in options.items() for word in _words(*pair))]
    if not all(isinstance(word, str | os.PathLike) for word in words):
        return None
    return shell_line(list(map(os.fspath, words)))


def shell_line(words: Sequence[str]) -> str:
    if sys.platform != "win32":
        return shlex.join(words)
    return " ".join(map(_for_windows, words))


def _for_windows(word: str) -> str:
    """cmd.exe knows only double quotes, and would take the > of a goal for a redirection."""
    quoted = subprocess.list2cmdline([word])  # it quotes only what has blanks
    if re.fullmatch(r"[\w./\\:=+-]+", word) or quoted.startswith('"'):
        return quoted
    return subprocess.list2cmdline([f" {word}"]).replace(" ", "", 1)


def _words(name: str, value: Any) -> Iterator[Any]:
    values = (
        value
        if name in ("custom_ops", "keep", "goal", "task", "labels") and isinstance(value, list | tuple)
        else [value]
    )
    if name in ("provider_options", "session_options"):
        name, values = name.removesuffix("s"), [f"{key}={entry}" for key, entry in (value or {}).items()]
    elif isinstance(value, Mapping) and name in ("state", "task"):
        values = [f"{key}{'=' if name == 'state' else ':'}{entry}" for key, entry in value.items()]
    for one in values:
        if one is True:
            yield f"--{name.replace('_', '-')}"
        elif one is not None and one is not False:
            yield from (f"--{name.replace('_', '-')}", str(one) if isinstance(one, int) else one)


def plan_command(request: Request, candidate: Candidate, goals: Sequence[str], **others: Any) -> str | None:
    """None where `plan` cannot fix this candidate, too."""
    is_edited = candidate.kind == "onnx" and bool(model_kind(request.model) == "onnx" or request.target)
    if candidate.kind == "dump" or (candidate.kind == "onnx" and not is_edited and request.runtime):
        return None
    output = "fixed.onnx" if is_edited else "plan.toml"
    if target_kind(request.target) == "gguf":
        if not is_gguf(request.model):
            return None
        request, output, goals = replace(request, target=None), "better.gguf", ()
        others = {"budget": f"{math.ceil((candidate.size_bytes or 0) / 1e4) / 100}MB", "samples": others.get("samples")}
    if target_kind(request.target) == "module":
        if (recipe := _weights_recipe(candidate)) is None or not is_checkpoint(request.model):
            return None
        request, output = replace(request, target=None, recipe=recipe), "mixed"
        others = {name: value for name, value in others.items() if name not in ("keep", "remedies")}
    taken = set(map(os.path.basename, (*request.paths, *candidate.files)))
    while output in taken:
        output = f"more-{output}"
    return command_line("plan", request, goal=list(goals), **others, output=output)


def _weights_recipe(candidate: Candidate) -> str | None:
    """The one to allocate bits from, for a module whose integers are its weights alone."""
    points = [point for points in candidate.case.setup.points.values() for point in points]
    narrow = [point for point in points if point.rounder.encoding.bits <= 8]
    if not narrow or not all(point.is_constant and point.rounder.encoding.is_integer for point in narrow):
        return None
    coarsest = min((point.rounder.encoding for point in narrow), key=lambda encoding: encoding.bits)
    name = "int8-weights" if coarsest.bits == 8 else "int4-weights"
    return f"{name}:group_size={coarsest.block_size}" if coarsest.block_size else f"{name}:per=channel"


def with_commands(report: TraceReport, request: Request, candidate: Candidate) -> TraceReport:
    """Each finding with the `tracer plan` command that would fix it."""
    rounders = (point.rounder for points in candidate.case.setup.points.values() for point in points)
    is_edited = candidate.kind == "onnx" and model_kind(request.model) == "onnx"
    has_integers = is_edited and not all(isinstance(rounder, FloatRounder) for rounder in rounders)
    remedies = "all" if has_integers and any(CAUSES[f.cause].has_cheaper_remedies for f in report.findings) else None

    def with_command(finding: Finding) -> Finding:
        goal, keep = _goal(report, finding)
        fewest = _SAMPLES_FOR_AGREEMENT if "agreement" in goal else _SAMPLES_FOR_AN_ERROR
        samples = request.samples and max(request.samples, fewest)
        command = plan_command(request, candidate, [goal], samples=samples, keep=keep, remedies=remedies)
        if finding.blame != "format" and target_kind(request.target) in ("module", "gguf"):
            return finding  # a plan makes a new target, and does not mend this one
        return finding if command is None else replace(finding, remedy=f"{finding.remedy}{RUN}{command}")

    return replace(report, findings=tuple(map(with_command, report.findings)))


def _goal(report: TraceReport, finding: Finding) -> tuple[str, tuple[str, ...]]:
    """One that the target misses now, and the units to pin where no whole output shows the fault."""
    for output in (*report.judged_outputs, *report.traced_outputs):
        for missed in [criterion for criterion in output.criteria if not criterion.met and criterion.value is not None][
            :1
        ]:
            # A trained classifier's KL only stands in for flips that few samples do not show.
            is_answers = output.criteria[0].measure == "agreement"
            measure, limit = ("agreement", limits.AGREEMENT) if is_answers else (missed.measure, missed.limit)
            named = f"{output.name}:" if len({one.task for one in report.outputs}) > 1 else ""
            return f"{named}{measure}{'>=' if is_answers or missed.limit > (missed.value or 0) else '<='}{limit:g}", ()
    errors = [output.rel_l2 for output in (*report.outputs, *report.traced_outputs)]
    worst = max(filter(None, errors), default=0.0)
    goal = f"rel_l2<={report.tolerance:g}"
    if None in errors or worst > report.tolerance:
        return goal, ()
    if len(finding.units) > _MOST_PINS and worst:
        return f"rel_l2<={0.7 * worst:.2g}", ()
    return goal, finding.units

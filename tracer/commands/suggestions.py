"""The shell commands that a report offers as the next step."""

import math
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from reports.measures import MEASURES
from reports.records.measures import OutputReport
from reports.records.trace import Finding, TraceReport
from reports.records.verdict import NextCommand
from tracer.commands.keywords import options_of
from tracer.commands.resolving import configurations
from tracer.core.errors import InputError
from tracer.core.request import Request, listed
from tracer.data import Dataset
from tracer.execution.candidates import Candidate
from tracer.execution.opener import Opener

_MOST_PINS = 8
_AS_THEY_ARE = "Without more data, to judge these samples alone"
_SPARE_SAMPLES = 2  # times those that settle a verdict if the new ones are just like the old
# A trace needs fewer samples than a plan, which holds half of them out, and counts flips where a trace sums errors.
_SAMPLES_FOR_AGREEMENT, _SAMPLES_FOR_AN_ERROR = 256, 32


def command_line(opener: Opener, command: str, request: Request, **others: Any) -> str | None:
    """Returns None if the request holds a live object, which a shell cannot name. `others` are more keywords."""
    known, data = options_of(command), request.data
    unused = opener.unused(request, opener.used(request)) if request.target or request.recipe else {}
    given = {"target": request.target and request.target.value, "recipe": request.recipe_source}
    given["data"] = data.label if isinstance(data, Dataset) and data.paths else data
    given |= {name: value for name, value in request.settings.items() if name in known and name not in unused}
    return line_of(command, request.model.value, given | others)


def line_of(command: str, model: Any, keywords: Mapping[str, Any]) -> str | None:
    """Returns None if any of them is a live object."""
    known, words = options_of(command), ["tracer", command, model]
    for name, value in keywords.items():
        words += _words(known[name].flag_for(name) if name in known else f"--{name}", value)
    return shell_line(list(map(os.fspath, words))) if all(isinstance(one, str | os.PathLike) for one in words) else None


def offered(title: str, line: str | None) -> tuple[NextCommand, ...]:
    return (NextCommand(title, line),) if line else ()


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


def _words(flag: str, value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping) and flag not in ("--data", "--calibration-data", "--labels"):
        value = [f"{key}{':' if flag == '--task' else '='}{entry}" for key, entry in value.items()]
    for one in [value] if flag.endswith("data") and value is not None else listed(value):
        is_switch = isinstance(one, bool)
        yield from [flag.rpartition("/")[2]] if is_switch else [flag, str(one) if isinstance(one, int | float) else one]


def plan_command(
    opener: Opener, request: Request, candidate: Candidate, blame: str = "format", **others: Any
) -> str | None:
    """Also returns None where `plan` cannot fix this candidate."""
    advice = opener.maker(request).advise_plan(request, candidate)
    if advice is None or (blame != "format" and not advice.mends):
        return None
    sources = (request.model.value, request.target and request.target.value, request.recipe_source, request.data)
    output, taken = advice.output, {os.path.basename(one) for one in sources if isinstance(one, str | os.PathLike)}
    while output in taken:
        output = f"more-{output}"
    return command_line(opener, "plan", advice.request, **others | advice.options, output=output)


def with_commands(opener: Opener, report: TraceReport, request: Request, candidate: Candidate) -> TraceReport:
    """Returns the report with the `tracer plan` command that would fix each finding."""
    counts_flips = any(one.measure == "agreement" for output in report.outputs for one in output.criteria)
    samples = request.samples and max(
        request.samples, _SAMPLES_FOR_AGREEMENT if counts_flips else _SAMPLES_FOR_AN_ERROR
    )

    def with_command(finding: Finding) -> Finding:
        aim = _aim(report, finding)
        return replace(finding, command=plan_command(opener, request, candidate, finding.blame, samples=samples, **aim))

    settling = settling_commands(opener, "trace", request, report.open_outputs) if report.verdict != "lost" else ()
    if report.verdict == "lost" and not report.findings and not report.faults:
        line = plan_command(opener, request, candidate, samples=samples)
        settling = offered("No unit stands out. To fix the many small losses", line)
    findings = tuple(map(with_command, report.findings))
    if report.verdict != "ok" and not settling and not any(one.command for one in findings):
        settling = _by_hand(opener, request, report)
    return replace(report, findings=findings, next_commands=settling)


def _by_hand(opener: Opener, request: Request, report: TraceReport) -> tuple[NextCommand, ...]:
    """Returns the command after a trace whose fault or gap no command of ours can mend."""
    if report.verdict == "incomplete" and report.not_checked and report.judged_outputs:
        with suppress(InputError):  # A check refuses a target that cannot run whole.
            opener.used(request, is_whole=True)
            line = command_line(opener, "check", request, **{"allow-incomplete": True})
            return offered("To accept it without what was not checked", line)
    return offered("Once that is mended, to trace it again", command_line(opener, "trace", request))


def other_recipes(opener: Opener, request: Request, goals: Sequence[object]) -> tuple[NextCommand, ...]:
    """Returns the sweep of the default recipes, for a model whose own low-precision form is of no use."""
    bare = replace(request, target=None, recipe=None, recipe_source=None)
    try:
        backend = opener.model_backend
        if not backend.builds_from_file:  # Naming the recipes would take an export, which can last minutes.
            return ()
        requests = configurations(bare, [], backend.default_recipes())
        used = {name for one in requests for name in opener.used(one, is_whole=True)}
        _ = opener.reference
    except InputError:  # The FP32 model is itself broken, or takes no recipe.
        return ()
    flags = dict.fromkeys(opener.unused(bare, used)) | {"goal": list(map(str, goals))}
    return offered("To try the default recipes in its place", command_line(opener, "sweep", bare, **flags))


def has_more_data(opener: Opener, request: Request) -> bool:
    return request.samples is not None and request.samples < (opener.reference.data.total or math.inf)


def against_doubt(
    opener: Opener, request: Request, goals: Sequence[str], samples: int | None
) -> tuple[str, dict[str, Any]]:
    """Returns a title, and the flags that end a doubt: so many `samples`, or without more data no claim about it."""
    if has_more_data(opener, request):
        most = samples and min(samples, opener.reference.data.total or samples)
        return f"To settle it on {'more' if most else 'all'} of the data", {"samples": most}
    return _AS_THEY_ARE, {"goal": list(goals), "confidence": None}


def settling_commands(
    opener: Opener, command: str, request: Request, outputs: Sequence[OutputReport]
) -> tuple[NextCommand, ...]:
    """Returns the commands that would settle the first output whose verdict is incomplete."""
    output = next((one for one in outputs if one.verdict == "incomplete"), None)
    if output is None:
        return ()
    found: dict[str, str | None] = {}
    if output.rivals:
        tasks = (
            request.task.items() if isinstance(request.task, Mapping) else [(None, one) for one in listed(request.task)]
        )
        given = [task if name is None else f"{name}:{task}" for name, task in tasks]
        for option in (output.task_option, *(one.option for one in output.rivals)):
            task = option.removeprefix("--task ").replace(" --pooling ", ":pooling=")
            found[f"To judge it as {task}"] = command_line(
                opener, command, request, task=[*given, f"{output.name}:{task}"]
            )
    elif unsettled := [one for one in output.criteria if one.is_open and one.value is not None]:
        needed = max(one.samples_needed or 0 for one in unsettled)
        if needed and request.samples == output.samples:  # so the data may hold more
            found["To settle it"] = command_line(opener, command, request, samples=_SPARE_SAMPLES * needed)
        else:
            goals = [f"{output.name}:{one.measure}{MEASURES[one.measure].sign}{one.limit:g}" for one in unsettled]
            found[_AS_THEY_ARE] = command_line(opener, "check", request, goal=goals)
    return tuple(NextCommand(title, line) for title, line in found.items() if line)


def _aim(report: TraceReport, finding: Finding) -> dict[str, Any]:
    """A plan has the trace's limits by default. Where the outputs meet those, it needs pins or a stricter goal."""
    outputs = (*report.outputs, *report.traced_outputs)
    if not all(criterion.met for output in outputs for criterion in output.criteria):
        return {}
    worst = max((output.rel_l2 or 0 for output in outputs), default=0)
    is_scattered = len(finding.units) > _MOST_PINS and worst
    return {"goal": f"rel_l2<={0.7 * worst:.2g}"} if is_scattered else {"keep": finding.units}

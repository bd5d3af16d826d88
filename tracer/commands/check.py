"""`tracer.check`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from reports.records.check import CheckReport, CheckResult
from tracer.commands.checking.checker import Check, Checker
from tracer.commands.checking.suites import is_suite, read_suite
from tracer.commands.keywords import FORMS, options_of
from tracer.commands.resolving import resolve
from tracer.commands.saving import Saving
from tracer.commands.suggestions import line_of, offered
from tracer.core import environment
from tracer.core.errors import InputError
from tracer.core.options import Option
from tracer.core.progress import Progress
from tracer.core.request import label_of
from tracer.data import Dataset
from tracer.metrics.goals import parse_goals

_BESIDE_A_SUITE = ("custom_ops", "strict_fp16", "confidence")


def check(
    model: Any,
    data: Any = None,
    *,
    target: Any = None,
    recipe: Any = None,
    goal: str | Sequence[str] = (),
    strict: bool = False,
    allow_incomplete: bool = False,
    explain: bool = True,
    progress: Progress | None = None,
    **options: Any,
) -> CheckReport:
    """Holds one low-precision model, or each of a suite, to its goals. The report's `passed` tells the outcome.

    Args:
        model: The FP32 model, in any form that `trace` takes, or the path of a TOML suite, which names all else.
        data: The model's inputs.
        target: The low-precision model.
        recipe: A recipe to build or, where no runtime has it, to emulate.
        goal: One goal or a list, such as "agreement>=0.99". docs/tasks.md gives the defaults.
        strict: Fail if a known limit of a suite now passes.
        allow_incomplete: Pass a check that fails nothing but is incomplete.
        explain: Trace each failure, and give its top finding.
        progress: Called with a stage's name, the jobs that are done, and all of its jobs.
        options: The other flags of `tracer check`, such as `labels`, `samples` or `junit`. docs/api.md lists them.

    Raises:
        InputError: Something given cannot be used. In a suite, that is an ERROR of one check, and the others run.
    """
    keywords = dict(options, model=model, data=data, target=target, recipe=recipe)
    report = partial(CheckReport, allow_incomplete=allow_incomplete)
    if is_suite(model):
        known, own = options_of("check"), dict(keywords, model=None, goal=goal or None)
        given = {name: one for name, one in own.items() if known.get(name, Option("", "")).is_given(one)}
        for name in [name for name in given if name not in (*FORMS, *_BESIDE_A_SUITE)]:
            raise InputError(f"A suite names all that it needs. Put --{name.replace('_', '-')} in {model} instead.")
        suite, results = read_suite(model, {name: given[name] for name in given.keys() - FORMS}), list[CheckResult]()
        saving = Saving(keywords, *(one.keywords for entry in suite.models for one in entry.checks))
        for entry in suite.models:
            with Checker(entry.name, progress, explain) as checker:
                results += checker.run_all(entry.checks)
        runtimes = "; ".join(dict.fromkeys(result.runtime for result in results if result.runtime))
        made = environment.provenance(model=os.fspath(model), data="", recipe="", runtime=runtimes)
        flags = {name: given[name] for name in _BESIDE_A_SUITE if name in given} | {"strict": strict or None}
        again = offered("Once that is mended, to run the suite again", line_of("check", model, flags))
        strict = strict or suite.strict
        by_hand = ("ERROR", "XPASS") if strict else ("ERROR",)
        results = [replace(one, next_commands=again) if one.status in by_hand else one for one in results]
        return saving.finish(report(results=tuple(results), suite=made.model, strict=strict, provenance=made))
    request, saving = resolve("check", keywords), Saving(keywords)
    if target is None and recipe is None:
        raise InputError("There is nothing to check. Give a low-precision model with --target, or a --recipe.")
    recipe_name = request.recipe.name if request.recipe else ""
    name = recipe_name if target is None else label_of(target, "target")
    with Checker(label_of(model, "model"), progress, explain) as checker:
        result = checker.run(Check(name=name, keywords=keywords, goals=parse_goals(goal or ())))
    made = environment.provenance(
        model=result.model,
        data="random inputs" if request.random else data.label if isinstance(data, Dataset) else label_of(data, "data"),
        target=None if target is None else name,
        target_kind=request.target and request.target.kind.name,
        recipe=recipe_name,
        runtime=result.runtime or "",
    )
    return saving.finish(report(results=(result,), provenance=made))

"""`tracer.check`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from reports.records.check import CheckReport, CheckResult
from tracer.backends.onnx.quantize import read_recipe
from tracer.backends.onnx.runtimes.sessions import use_custom_ops
from tracer.commands.checking.checker import Check, Checker
from tracer.commands.checking.suites import SuiteModel, is_suite, read_suite
from tracer.commands.sweeping.bench import Given, label_of, provenance_of
from tracer.core.errors import InputError
from tracer.core.files import StrPath, scratch_folder
from tracer.core.progress import Progress, silent
from tracer.metrics.goals import parse_goals


def check(
    model: Any,
    data: Any = None,
    *,
    target: Any = None,
    recipe: Any = None,
    goal: str | Sequence[str] = (),
    labels: Any = None,
    metric: Any = None,
    calibration_data: Any = None,
    samples: int | None = None,
    batch_size: int | None = None,
    dump_mode: str | None = None,
    provider: str | None = None,
    session_options: Mapping[str, Any] | None = None,
    device: str | None = None,
    strict: bool = False,
    explain: bool = True,
    custom_ops: Sequence[StrPath] = (),
    progress: Progress | None = None,
) -> CheckReport:
    """Holds one low-precision model, or each of a suite, to its goals. The report's `passed` tells the outcome.

    Args:
        model: The FP32 model, in any form that `trace` takes, or the path of a TOML suite, which names all else.
        data: The model's inputs.
        target: The low-precision model.
        recipe: A recipe to build or, where no runtime has it, to emulate.
        goal: One goal or a list, such as "agreement>=0.99". docs/ci.md gives the defaults.
        labels: A class for each sample, for goals on accuracy.
        metric: Your own figure: `metric(outputs, labels)`, called for each sample.
        calibration_data: The inputs that static int8 takes its ranges from. By default, `data`.
        samples: Use only the first so many samples.
        batch_size: Samples in one run. 8 by default.
        dump_mode, provider, session_options, device: As in `trace`. A dump must be free-running.
        strict: Fail if a known limit of a suite now passes.
        explain: Trace each failure, and give its top finding.
        custom_ops: Shared libraries with ONNX Runtime operators.
        progress: Called with a stage's name, the jobs that are done, and all of its jobs.

    Raises:
        InputError: Something given cannot be used. In a suite, that is an ERROR of one check, and the others run.
    """
    progress = progress or silent
    given = Given(
        model=model,
        data=data,
        labels=labels,
        metric=metric,
        calibration_data=calibration_data,
        samples=samples,
        batch_size=batch_size,
    )
    use_custom_ops(custom_ops)
    one = Check(
        name="",
        target=target,
        recipe=recipe,
        goals=parse_goals(goal or ()),
        dump_mode=dump_mode,
        provider=provider,
        session_options=session_options,
        device=device,
    )
    if is_suite(model):
        others = vars(given) | {"model": None, "target": target, "recipe": recipe, "goal": goal or None} | one.placement
        if extra := [name for name, value in others.items() if value is not None and name != "custom_ops"]:
            raise InputError(f"A suite names all that it needs. Put --{extra[0].replace('_', '-')} in {model} instead.")
        suite = read_suite(model)
        results = tuple(result for entry in suite.models for result in _run_model(entry, custom_ops, progress, explain))
        provenance = provenance_of(os.fspath(model), "", "")
        return CheckReport(
            results=results, suite=os.fspath(model), strict=strict or suite.strict, provenance=provenance
        )
    if data is None:
        raise InputError("There is no data. Give the model's inputs with --data inputs.npz, or a suite's .toml file.")
    if target is None and recipe is None:
        raise InputError("There is nothing to check. Give a low-precision model with --target, or a --recipe.")
    recipe_name = "" if recipe is None else read_recipe(recipe).name
    name = recipe_name if target is None else label_of(target, "target")
    with scratch_folder() as scratch:
        checker = Checker(label_of(model, "model"), replace(given, custom_ops=custom_ops), scratch, progress, explain)
        result = checker.run(replace(one, name=name))
    provenance = provenance_of(result.model, getattr(data, "label", None) or label_of(data, "data"), recipe_name)
    provenance = replace(provenance, target=None if target is None else name, runtime=result.runtime or "")
    return CheckReport(results=(result,), provenance=provenance)


def _run_model(
    model: SuiteModel, custom_ops: Sequence[StrPath], progress: Progress, explain: bool
) -> Iterator[CheckResult]:
    with scratch_folder() as scratch:
        checker = Checker(model.name, replace(model.given, custom_ops=custom_ops), scratch, progress, explain)
        for one in model.checks:
            try:
                yield checker.run(one)
            except InputError as error:
                yield CheckResult(model=model.name, name=one.name, status="ERROR", reasons=(str(error),))

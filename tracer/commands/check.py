"""`tracer.check`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from reports.records.check import CheckReport, CheckResult
from tracer.commands.checking.checker import Check, Checker
from tracer.commands.checking.suites import is_suite, read_suite
from tracer.core import environment
from tracer.core.errors import InputError
from tracer.core.files import StrPath
from tracer.core.progress import Progress
from tracer.core.request import Request, label_of
from tracer.data import Dataset
from tracer.inputs import read_recipe, target_kind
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
    task: str | Sequence[str] | Mapping[str, str] | None = None,
    mask: str | None = None,
    state: Mapping[str, str] | None = None,
    calibration_data: Any = None,
    samples: int | None = None,
    processor: StrPath | None = None,
    context: int | None = None,
    trust_remote_code: bool = False,
    batch_size: int | None = None,
    dump_mode: str | None = None,
    provider: str | None = None,
    provider_options: Mapping[str, Any] | None = None,
    session_options: Mapping[str, Any] | None = None,
    device: str | None = None,
    runtime: str | None = None,
    precision_hint: str | None = None,
    strict_fp16: bool = True,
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
        goal: One goal or a list, such as "agreement>=0.99". docs/tasks.md gives the defaults.
        labels: A class for each sample, for goals on accuracy.
        metric: Your own metric: `metric(outputs, labels)`, called for each sample.
        task, mask, state: As in `trace`.
        calibration_data: The inputs that static int8 takes its ranges from. By default, `data`.
        samples: Use only the first so many samples.
        processor, context, trust_remote_code: As in `trace`.
        batch_size: Samples in one run. 8 by default.
        dump_mode: As in `trace`. A dump must be free-running.
        provider, provider_options, session_options, device, runtime, precision_hint: As in `trace`.
        strict_fp16: Round every fp16 node, as a GPU does, where the runtime computes them in FP32.
        strict: Fail if a known limit of a suite now passes.
        explain: Trace each failure, and give its top finding.
        custom_ops: Shared libraries with ONNX Runtime operators.
        progress: Called with a stage's name, the jobs that are done, and all of its jobs.

    Raises:
        InputError: Something given cannot be used. In a suite, that is an ERROR of one check, and the others run.
    """
    request = Request.of(locals())
    if is_suite(model):
        given = vars(request) | {"model": None, "goal": goal or None, "custom_ops": None}
        if extra := [name for name, value in given.items() if _is_given(value)]:
            raise InputError(f"A suite names all that it needs. Put --{extra[0].replace('_', '-')} in {model} instead.")
        suite, results = read_suite(model, custom_ops, strict_fp16), list[CheckResult]()
        for entry in suite.models:
            with Checker(entry.name, progress, explain) as checker:
                results += checker.run_all(entry.checks)
        runtimes = "; ".join(dict.fromkeys(result.runtime for result in results if result.runtime))
        provenance = environment.provenance(model=os.fspath(model), data="", recipe="", runtime=runtimes)
        return CheckReport(
            results=tuple(results), suite=os.fspath(model), strict=strict or suite.strict, provenance=provenance
        )
    if data is None:
        raise InputError("There is no data. Give the model's inputs with --data inputs.npz, or a suite's .toml file.")
    if target is None and recipe is None:
        raise InputError("There is nothing to check. Give a low-precision model with --target, or a --recipe.")
    recipe_name = "" if recipe is None else read_recipe(recipe).name
    name = recipe_name if target is None else label_of(target, "target")
    with Checker(label_of(model, "model"), progress, explain) as checker:
        result = checker.run(Check(name=name, request=request, goals=parse_goals(goal or ()), strict_fp16=strict_fp16))
    provenance = environment.provenance(
        model=result.model,
        data=data.label if isinstance(data, Dataset) else label_of(data, "data"),
        target=None if target is None else name,
        target_kind=target_kind(target),
        recipe=recipe_name,
        runtime=result.runtime or "",
    )
    return CheckReport(results=(result,), provenance=provenance)


def _is_given(value: Any) -> bool:
    return bool(value) if isinstance(value, bool | dict) else value is not None

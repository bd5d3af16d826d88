"""`tracer.trace`."""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, overload

from emulators.recipes import Recipe
from reports.records.side_by_side import Configuration, SideBySideReport
from reports.records.trace import TraceReport
from tracer.analysis.examples import MOST_EXAMPLES
from tracer.analysis.tokens import as_numbers
from tracer.analysis.tracing import TraceOptions, run_traces
from tracer.commands.resolving import configurations, paired, resolve
from tracer.commands.saving import Saving
from tracer.commands.serving import as_served, require_generating
from tracer.commands.suggestions import with_commands
from tracer.core.case import Case
from tracer.core.errors import InputError
from tracer.core.files import StrPath
from tracer.core.progress import Progress
from tracer.core.request import Request, listed
from tracer.data.sources import is_text
from tracer.execution.cluster import on_cluster
from tracer.execution.forecast import announce
from tracer.execution.judge import Judge
from tracer.execution.workers import Threads

MAX_CONFIGURATIONS = 26


@overload
def trace(
    model: Any,
    data: Any = None,
    *,
    target: StrPath | None = None,
    recipe: StrPath | Recipe | None = None,
    **options: Any,
) -> TraceReport: ...


@overload
def trace(model: Any, data: Any = None, **options: Any) -> TraceReport | SideBySideReport: ...


def trace(
    model: Any,
    data: Any = None,
    *,
    target: Any = None,
    recipe: Any = None,
    exact: bool = False,
    blocks: Sequence[str] = (),
    depth: int | None = None,
    examples: int = 0,
    scheduler: Any = None,
    progress: Progress | None = None,
    **options: Any,
) -> TraceReport | SideBySideReport:
    """Finds where a model loses accuracy in low precision, whether the format or the runtime is to blame, and why.

    Args:
        model: The FP32 model: a file or folder, "hf:NAME", a model in memory, `file.py:function` that returns one,
            or the folder of a capture, which needs no data.
        data: Its inputs: arrays, text or images in a file or folder; arrays by name; or an iterable of feeds.
        target: A low-precision model in any of these forms, a dump folder, or a callback
            `function(unit, *args, **kwargs)`.
        recipe: The formats, such as "bf16": of a target to build or emulate, or that a callback or dump is held to.
            Lists of targets or recipes give a `SideBySideReport`.
        exact: Measure every unit's errors and impact on all samples, instead of on the worst and some random ones.
        blocks: Patterns of the name prefixes to force as a whole. By default they are chosen by size.
        depth: In place of `blocks`, force every name prefix or module at this depth. The outermost is 1.
        examples: Show so many of the worst samples, FP32 beside the target. Saved reports then hold their data.
        scheduler: A Dask scheduler's address, or a `Client`, to spread the work over.
        progress: Called with a stage's name, the jobs that are done, and all of its jobs.
        options: The other flags of `tracer trace`, such as `samples`, `task` or `html`. docs/api.md lists them.

    Raises:
        InputError: Something given cannot be used. The message names the fix.
    """
    keywords, targets, recipes = dict(options, model=model, data=data), listed(target), listed(recipe)
    request, saving = resolve("trace", keywords), Saving(dict(keywords, target=target, recipe=recipe))
    if depth is not None and (depth < 1 or blocks):
        raise InputError("--depth is 1 or more, and takes the place of --block. Give one of them.")
    if not 0 <= examples <= MOST_EXAMPLES:
        raise InputError(f"--examples is {examples}. Give a number from 1 to {MOST_EXAMPLES}.")
    is_pair = len(targets) == len(recipes) == 1
    requests = [paired(request, *targets, *recipes)] if is_pair else configurations(request, targets, recipes)
    if len(requests) > MAX_CONFIGURATIONS:
        raise InputError(
            f"That makes {len(requests)} configurations, and the limit is {MAX_CONFIGURATIONS}. Give fewer."
        )
    is_list = isinstance(target, list | tuple) or isinstance(recipe, list | tuple)
    if (scheduler is not None and len(requests) > 1) or (options.get("netron") is not None and is_list):
        raise InputError("--scheduler and --netron take one configuration at a time. Give one target and one recipe.")
    with Judge(requests[0], [one.target for one in requests if one.target], progress) as judge:
        judge.check(requests)
        announce(judge.reference.forecast("trace"), len(requests))
        candidates = [judge.maker(one).open_units(one) for one in requests]
        for candidate in candidates:
            require_generating(judge, candidate)
        cases = [(judge.scored_case(candidate), judge.provenance(candidate)) for candidate in candidates]
        how = TraceOptions(exact, listed(blocks), depth, examples)
        how = replace(how, spell=judge.processor.spell) if is_text(data) or judge.reference.spell_answer else how
        if scheduler is None:
            reports = run_traces(cases, how, partial(Threads, progress=progress))
        else:
            # The workers get the data as it was read, since a stream cannot be read twice.
            sent = replace(
                requests[0], data=candidates[0].data, samples=None, state=None, random=False, shape=(), seed=None
            )
            sent = replace(sent, calibration_data=judge.calibration or sent.calibration_data)
            with on_cluster(scheduler, partial(open_case, sent), progress) as cluster:
                reports = run_traces(cases, how, lambda _: cluster)
        reports = [as_served(judge, *pair, how.spell or as_numbers) for pair in zip(candidates, reports, strict=True)]
        reports = [with_commands(judge, *parts) for parts in zip(reports, requests, candidates, strict=True)]
    if not is_list:
        return saving.finish(reports[0])
    named = (Configuration(name=_name(*pair), trace=pair[1]) for pair in zip(requests, reports, strict=True))
    return saving.finish(SideBySideReport(configurations=tuple(named)))


def open_case(request: Request) -> Case:
    """Opens a request for a worker, which cannot close a judge. The temporary files last as long as the model."""
    judge = Judge(request)
    case = judge.scored_case(judge.maker(request).open_units(request))
    weakref.finalize(case.model, judge.close)
    return case


def _name(request: Request, report: TraceReport) -> str:
    made = report.provenance
    if request.target is not None and request.target.kind.is_device:
        return f"{made.target}, held to {made.recipe}"
    return made.target if request.recipe is None and made.target else made.recipe

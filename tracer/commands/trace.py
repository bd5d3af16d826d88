"""`tracer.trace`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, overload

from emulators.recipes import Recipe
from reports.records.provenance import Provenance
from reports.records.side_by_side import Configuration, SideBySideReport
from reports.records.trace import TraceReport
from tracer.analysis.tracing import Options, run_traces
from tracer.commands.suggestions import with_commands
from tracer.core.case import Case
from tracer.core.errors import InputError
from tracer.core.files import StrPath
from tracer.core.progress import Progress
from tracer.core.request import Request, listed
from tracer.data.datasets import check_sample_count
from tracer.data.sources import is_text
from tracer.execution.candidates import Candidate
from tracer.execution.cluster import on_cluster
from tracer.execution.workers import Threads
from tracer.inputs import OnnxSource, Opener, configurations, is_capture, open_capture, open_case

MAX_CONFIGURATIONS = 26


@overload
def trace(
    model: Any,
    data: Any = None,
    *,
    target: OnnxSource | Callable[..., Any] | None = None,
    recipe: StrPath | Recipe | None = None,
    **options: Any,
) -> TraceReport: ...


@overload
def trace(model: Any, data: Any = None, **options: Any) -> TraceReport | SideBySideReport: ...


def trace(  # type: ignore[misc]
    model: Any,
    data: Any = None,
    *,
    target: Any = None,
    recipe: Any = None,
    samples: int | None = None,
    processor: StrPath | None = None,
    context: int | None = None,
    trust_remote_code: bool = False,
    batch_size: int | None = None,
    exact: bool = False,
    blocks: Sequence[str] = (),
    depth: int | None = None,
    tolerance: float | None = None,
    task: str | Sequence[str] | Mapping[str, str] | None = None,
    mask: str | None = None,
    calibration_data: Any = None,
    emulate: bool = False,
    dump_mode: str | None = None,
    provider: str | None = None,
    provider_options: Mapping[str, Any] | None = None,
    session_options: Mapping[str, Any] | None = None,
    device: str | None = None,
    runtime: str | None = None,
    precision_hint: str | None = None,
    custom_ops: Sequence[StrPath] = (),
    state: Mapping[str, str] | None = None,
    scheduler: Any = None,
    progress: Progress | None = None,
) -> TraceReport | SideBySideReport:
    """Finds where a model loses accuracy in low precision, whether the format or the runtime is to blame, and why.

    Args:
        model: The FP32 model: an ONNX file or `onnx.ModelProto`; a `torch.nn.Module`, or `file.py:function` that
            returns one; a Hugging Face folder or "hf:NAME"; or the folder of a capture, which needs no data.
        data: Its inputs: arrays, text or images in a file or folder; arrays by name; or an iterable of feeds.
        target: An ONNX model; a quantized, cast or compiled module, in any of the model's forms; a dump folder;
            or a callback `function(unit, *args, **kwargs)`.
        recipe: The formats, such as "bf16": of a target to build or emulate, or that a callback or dump is held to.
            Lists of targets or recipes give a `SideBySideReport`.
        samples: Use only the first so many samples.
        processor: The Hugging Face folder or "hf:NAME" that prepares text or images. By default, the model's own.
        context: Cut running text into windows of so many tokens. For a model that is not causal, the most of a line.
        trust_remote_code: Let a Hugging Face repository run its own Python code.
        batch_size: Samples in one run. By default it follows the size of the model.
        exact: Measure every unit's errors and impact on all samples, instead of on the worst and some random ones.
        blocks: Patterns of the name prefixes to force as a whole. By default they are chosen by size.
        depth: In place of `blocks`, force every name prefix or module at this depth. The outermost is 1.
        tolerance: The output rel-L2 under which rounding is ordinary noise. By default it follows the format.
        task: What the outputs are: "classes", "tokens", "embedding", "detections" or "tensor"; for one output,
            "OUTPUT:TASK". By default it is inferred.
        mask: The input that marks padding, or "none". By default it is inferred.
        calibration_data: The inputs that a static int8 target is built from, in place of `data`.
        emulate: Only emulate a recipe, also where its target could be built.
        dump_mode: How a dump was made: "teacher-forced" or "free-running".
        provider: ONNX Runtime's execution provider for the target.
        provider_options: Its options, such as {"device_id": 1}.
        session_options: ONNX Runtime's session entries for the target.
        device: Where a PyTorch model runs: "cpu" or "cuda".
        runtime: What runs an ONNX target: "onnxruntime" or "openvino".
        precision_hint: OpenVINO's inference precision: "f32", "bf16" or "f16".
        custom_ops: Shared libraries with ONNX Runtime operators.
        state: Outputs of an ONNX model, each with the input that it feeds at the next step; `*` is a wildcard.
            Each sample is then a step.
        scheduler: A Dask scheduler's address, or a `Client`, to spread the work over.
        progress: Called with a stage's name, the jobs that are done, and all of its jobs.

    Raises:
        InputError: Something given cannot be used. The message names the fix.
    """
    request = Request.of(locals())
    if tolerance is not None and not 0 < tolerance < math.inf:
        raise InputError(f"The tolerance is {tolerance}. Give a rel-L2 above 0, such as 0.05.")
    if depth is not None and (depth < 1 or blocks):
        raise InputError("--depth is 1 or more, and takes the place of --block. Give one of them.")
    options = Options(batch_size, exact, (blocks,) if isinstance(blocks, str) else tuple(blocks), tolerance, depth)
    threads = partial(Threads, progress=progress)
    if is_capture(model):
        check_sample_count(samples)
        if data is not None or recipe is not None:
            raise InputError("A capture holds its own data and emulation. Leave --data and --recipe out.")
        return run_traces([open_capture(model, target, dump_mode, samples)], options, threads)[0]
    targets, recipes = listed(target), listed(recipe)
    requests = configurations(request)
    if len(targets) == len(recipes) == 1:
        requests = [replace(request, target=targets[0], recipe=recipes[0])]
    if len(requests) > MAX_CONFIGURATIONS:
        raise InputError(
            f"That makes {len(requests)} configurations, and the limit is {MAX_CONFIGURATIONS}. Give fewer."
        )
    if scheduler is not None and len(requests) > 1:
        raise InputError("A scheduler takes one configuration at a time. Give one target and one recipe.")
    with Opener(requests[0], targets, progress) as opener:
        opener.check(requests)
        candidates = [opener.open_units(one) for one in requests]
        cases = [(candidate.case, opener.provenance(candidate)) for candidate in candidates]
        options = replace(options, spell=opener.processor.spell) if is_text(data) else options
        if scheduler is None:
            reports = run_traces(cases, options, threads)
        else:
            # The workers get the data as it was read: a stream cannot be read twice.
            sent = replace(requests[0], data=candidates[0].data, samples=None, state=None)
            with on_cluster(scheduler, partial(_open_on_worker, sent), progress) as cluster:
                reports = run_traces(cases, options, lambda _: cluster)
        for position, (one, candidate) in enumerate(zip(requests, candidates, strict=True)):
            reports[position] = with_commands(reports[position], one, candidate)
    if not isinstance(target, list | tuple) and not isinstance(recipe, list | tuple):
        return reports[0]
    return SideBySideReport(
        configurations=tuple(
            Configuration(name=_name(candidate, report.provenance), trace=report)
            for candidate, report in zip(candidates, reports, strict=True)
        )
    )


def _open_on_worker(request: Request) -> Case:
    return open_case(request)[0]


def _name(candidate: Candidate, made: Provenance) -> str:
    if candidate.kind in ("callback", "dump"):
        return f"{made.target}, held to {made.recipe}"
    return made.target if candidate.recipe is None and made.target else made.recipe

"""`tracer.sweep`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from reports.records.sweep import SweepReport
from tracer.commands.closeness import require_whole_run
from tracer.commands.sweeping.audio import Recorder
from tracer.commands.sweeping.sweeper import Sweeper
from tracer.core.errors import InputError
from tracer.core.files import StrPath, check_output
from tracer.core.progress import Progress, silent
from tracer.core.request import Request, listed
from tracer.execution.timing import MAX_BATCH
from tracer.inputs import Opener, configurations, is_gguf, read_recipe
from tracer.metrics.goals import parse_goals, require_means, split_latency

_HIGHEST_SAMPLE_RATE = 1_000_000


def sweep(
    model: Any,
    data: Any,
    *,
    target: Any = (),
    recipe: Any = (),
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
    latency: bool = True,
    latency_batches: Sequence[int] = (),
    keep: StrPath | None = None,
    wav: StrPath | None = None,
    sample_rate: int | None = None,
    dump_mode: str | None = None,
    provider: str | None = None,
    provider_options: Mapping[str, Any] | None = None,
    session_options: Mapping[str, Any] | None = None,
    device: str | None = None,
    runtime: str | None = None,
    precision_hint: str | None = None,
    strict_fp16: bool = True,
    custom_ops: Sequence[StrPath] = (),
    progress: Progress | None = None,
) -> SweepReport:
    """Compares recipes and targets with FP32 for size, speed and accuracy.

    Args:
        model: The FP32 model: an ONNX file or proto, a PyTorch module, or `file.py:function`.
        data: Its inputs, in any form that `trace` takes.
        target: One low-precision model, callback or free-running dump, or a list of them.
        recipe: One recipe, or a list of them. "default" is the usual ones, which are tried if nothing is given.
        goal: One goal or a list, such as "accuracy_drop<=0.01". The fastest row that meets all is recommended.
        labels: A class for each sample, for accuracy.
        metric: Your own metric: `metric(outputs, labels)`, called for each sample.
        task, mask, state: As in `trace`.
        calibration_data: The inputs that static int8 takes its ranges from. By default, `data`.
        samples: Use only the first so many samples of `data`.
        processor, context, trust_remote_code: As in `trace`.
        batch_size: Samples in one run while calibrating and comparing. 8 by default.
        latency: Whether to time the models.
        latency_batches: The batch sizes to time. By default 1 and 64, or what the model allows.
        keep: A folder to save the built models in.
        wav: A folder for each row's audio, which needs `sample_rate`.
        dump_mode, provider, provider_options, session_options, device, runtime, precision_hint: As in `trace`.
        strict_fp16: Round every fp16 node, as a GPU does, where the runtime computes them in FP32.
        custom_ops: Shared libraries with ONNX Runtime operators.
        progress: Called with a stage's name, the jobs that are done, and all of its jobs.

    Raises:
        InputError: Something given cannot be used. A recipe or target that fails is a row with the reason instead.
    """
    request = Request.of(locals())
    (goals, latency_goal), targets = split_latency(parse_goals(goal or ())), listed(target)
    if latency_goal is not None and not latency:
        raise InputError(f"The goal {latency_goal} needs the timing. Leave --no-latency out.")
    require_means(goals, has_labels=labels is not None, has_metric=metric is not None)
    for source in listed(recipe):
        if not _is_defaults(source):
            read_recipe(source)
    batches = _batch_sizes(listed(latency_batches), latency)
    if batches == [] and any(map(is_gguf, targets)):  # llama.cpp is given one text at a time
        batches = [1]
    _check_audio(wav, sample_rate)
    with Opener(request, targets, progress) as opener:
        requests = _rows(opener, request, keep is not None)
        opener.check(requests, with_calibration=False)
        for one in requests:
            require_whole_run(one)
        sweeper = Sweeper(
            opener=opener,
            goals=goals,
            latency_goal=latency_goal,
            latency_batches=batches,
            keep=None if keep is None else _folder(keep, request.paths),
            recorder=Recorder(_folder(wav, request.paths), sample_rate) if wav is not None and sample_rate else None,
            strict_fp16=strict_fp16,
            progress=progress or silent,
        )
        return sweeper.run(requests)


def _is_defaults(source: Any) -> bool:
    return isinstance(source, str) and source.strip().casefold() in ("default", "defaults")


def _rows(opener: Opener, request: Request, keeps_files: bool) -> list[Request]:
    """The default recipes are files to deploy, so for a module they are all built from its export."""
    named = [source for source in listed(request.recipe) if not _is_defaults(source)]
    is_default = len(named) < len(listed(request.recipe)) or not (named or listed(request.target))
    requests = configurations(replace(request, recipe=[*named, *(opener.default_recipes() if is_default else ())]))

    def on_export(one: Request) -> Request:
        if one.target is not None or opener.is_built(one):
            return one
        built = replace(one, runtime="onnxruntime")
        is_wanted = is_default or keeps_files or not opener.is_cast(read_recipe(one.recipe))
        return built if is_wanted and opener.is_built(built) else one

    return list(map(on_export, requests))


def _batch_sizes(asked: Sequence[int], latency: bool) -> list[int] | None:
    for size in asked:
        if not 1 <= size <= MAX_BATCH:
            raise InputError(f"Cannot time a batch of {size}. Give a size from 1 to {MAX_BATCH:,}.")
    if asked and not latency:
        raise InputError("--latency-batch and --no-latency contradict each other. Give one of them.")
    return sorted(set(asked)) if latency else None


def _check_audio(wav: StrPath | None, sample_rate: int | None) -> None:
    if (wav is None) != (sample_rate is None):
        raise InputError("--wav and --sample-rate go together, as in --wav audio --sample-rate 22050. Give both.")
    if sample_rate is not None and not 1000 <= sample_rate <= _HIGHEST_SAMPLE_RATE:
        raise InputError(f"The sample rate is {sample_rate}. Give it in Hz, such as 22050.")


def _folder(path: StrPath, inputs: Sequence[StrPath]) -> Path:
    folder = Path(os.path.expanduser(path))
    real = folder.resolve()
    for given in inputs:
        if os.path.isdir(given) and Path(given).resolve() in (real, *real.parents):
            raise InputError(f"The folder {folder} lies in the input folder {given}. Choose one outside it.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}. Choose another place.") from None
    check_output(folder / "file", ())
    return folder

"""`tracer.sweep`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reports.records.sweep import SweepReport
from tracer.backends.onnx.quantize import read_recipe
from tracer.backends.onnx.runtimes.sessions import use_custom_ops
from tracer.commands.sweeping.audio import Recorder
from tracer.commands.sweeping.bench import Bench, Given, is_onnx, label_of, require_present
from tracer.commands.sweeping.default_recipes import default_recipes
from tracer.commands.sweeping.sweeper import Sweeper
from tracer.core.errors import InputError
from tracer.core.files import StrPath, check_output, scratch_folder
from tracer.core.progress import Progress, silent
from tracer.execution.timing import MAX_BATCH
from tracer.metrics.goals import parse_goals, require_means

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
    calibration_data: Any = None,
    samples: int | None = None,
    batch_size: int | None = None,
    latency: bool = True,
    latency_batches: Sequence[int] = (),
    keep: StrPath | None = None,
    wav: StrPath | None = None,
    sample_rate: int | None = None,
    custom_ops: Sequence[StrPath] = (),
    progress: Progress | None = None,
) -> SweepReport:
    """Compares recipes and targets with FP32 for size, speed and accuracy.

    Args:
        model: The FP32 model: an ONNX file or proto, or a PyTorch module or `file.py:function`, which is exported.
        data: Its inputs, in any form that `trace` takes.
        target: One low-precision ONNX model, or a list of them.
        recipe: One recipe, or a list of them. With none, a ladder of the usual ones is tried.
        goal: One goal or a list, such as "accuracy_drop<=0.01". The fastest row that meets all is recommended.
        labels: A class for each sample, for accuracy.
        metric: Your own figure: `metric(outputs, labels)`, called for each sample.
        calibration_data: The inputs that static int8 takes its ranges from. By default, `data`.
        samples: Use only the first so many samples of `data`.
        batch_size: Samples in one run while calibrating and comparing. 8 by default.
        latency: Whether to time the models.
        latency_batches: The batch sizes to time. By default 1 and 64, or what the model allows.
        keep: A folder to save the built models in.
        wav: A folder for each row's audio, which needs `sample_rate`.
        custom_ops: Shared libraries with ONNX Runtime operators.
        progress: Called with a stage's name, the jobs that are done, and all of its jobs.

    Raises:
        InputError: Something given cannot be used. A recipe or target that fails is a row with the reason instead.
    """
    goals, targets = parse_goals(goal or ()), _listed(target)
    require_means(goals, has_labels=labels is not None, has_metric=metric is not None)
    recipes = [(source, read_recipe(source)) for source in _listed(recipe)]
    for one in targets:
        if not is_onnx(one):
            raise InputError(
                f"A sweep takes ONNX targets, and {label_of(one, 'this one')} is none. Use `tracer check`."
            )
        require_present(one, "target")
    batches = _batch_sizes(_listed(latency_batches), latency)
    _check_audio(wav, sample_rate)
    given = Given(
        model=model,
        data=data,
        labels=labels,
        metric=metric,
        calibration_data=calibration_data,
        samples=samples,
        batch_size=batch_size,
        custom_ops=custom_ops,
    )
    use_custom_ops(custom_ops)
    sources = (model, data, labels, metric, calibration_data, *targets, *_listed(recipe))
    inputs = [source for source in sources if isinstance(source, str | os.PathLike)]
    with scratch_folder() as scratch:
        bench = Bench(given, scratch, progress or silent)
        sweeper = Sweeper(
            bench=bench,
            goals=goals,
            latency_batches=batches,
            keep=None if keep is None else _folder(keep, inputs),
            recorder=Recorder(_folder(wav, inputs), sample_rate) if wav is not None and sample_rate else None,
            inputs=inputs,
        )
        return sweeper.run(targets, recipes or [(name, read_recipe(name)) for name in default_recipes(bench.model.ops)])


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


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

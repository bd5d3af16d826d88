"""`tracer.plan`."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from reports.records.plan import PlanReport
from tracer.backends.onnx.quantize.storing import check_model_output
from tracer.commands.plan_opening import open_plan_backend, write_recipe
from tracer.core.errors import InputError
from tracer.core.files import StrPath, check_output, scratch_folder
from tracer.core.progress import Progress
from tracer.data import Dataset, labels_for
from tracer.inputs import Request
from tracer.metrics.goals import parse_goals, require_means
from tracer.metrics.scores import Scorer
from tracer.metrics.user_metric import load_metric
from tracer.planning.arguments import read_cost, read_remedies, read_seconds
from tracer.planning.planner import Planner, Wishes


def plan(
    model: Any,
    data: Any,
    *,
    goal: str | Sequence[str],
    target: Any = None,
    recipe: Any = None,
    output: StrPath | None = None,
    save_recipe: StrPath | None = None,
    labels: Any = None,
    metric: Any = None,
    remedies: str | Sequence[str] = "float",
    cost: str = "macs",
    keep: str | Sequence[str] = (),
    keep_low: str | Sequence[str] = (),
    time_budget: float | str | None = None,
    samples: int | None = None,
    batch_size: int | None = None,
    calibration_data: Any = None,
    provider: str | None = None,
    session_options: Mapping[str, Any] | None = None,
    device: str | None = None,
    custom_ops: Sequence[StrPath] = (),
    progress: Progress | None = None,
) -> PlanReport:
    """Finds the cheapest changes that make a low-precision model meet its goals, writes it, and proves it.

    A goal out of reach is no error: the best that was reached is written, and the record's `met` is False.
    The same goes for a search that Ctrl-C or the time budget cuts short.

    Args:
        model: The FP32 model, as for `trace`.
        data: Its inputs. Half of them are held out of the search, for the proof.
        goal: One or more, such as "agreement>=0.97" or "logits:rel_l2<=0.05".
        target: The low-precision model to mend.
        recipe: In place of a target, the formats to build or emulate. With an ONNX target, a plan to start from.
        output: Where the result goes: an ONNX model where there is one to edit, and otherwise a recipe.
        save_recipe: Where the plan goes as a recipe, besides.
        labels: For goals on accuracy, and for the metric: an array or a file.
        metric: A function, or "file.py:function", called for each sample as `metric(outputs, labels)`.
        remedies: "all", or some of float, per_channel, range, 16bit and unsigned.
        cost: "macs" or "bytes".
        keep: Patterns of units to put in float, whatever the search finds.
        keep_low: Patterns of units to leave in low precision.
        time_budget: Seconds, or a time such as "10m", after which the search stops. The proof comes on top.
        samples: Use only the first so many samples.
        batch_size: The most samples in one run.
        calibration_data: For a recipe that is built and needs it. By default, `data`.
        provider: ONNX Runtime's execution provider.
        session_options: ONNX Runtime's session entries.
        device: Where a PyTorch module runs.
        custom_ops: Shared libraries with ONNX Runtime operators.
        progress: Called with a stage's name, the jobs that are done, and all of its jobs.

    Raises:
        InputError: Something given cannot be used. The message names the fix.
    """
    deadline = None if time_budget is None else time.monotonic() + read_seconds(time_budget)
    goals = parse_goals(goal)
    if not goals:
        raise InputError('There is no goal. Give one, such as --goal "agreement>=0.97".')
    require_means(goals, has_labels=labels is not None, has_metric=metric is not None)
    if metric is not None and not any(one.measure.startswith("metric") for one in goals):
        raise InputError('No goal uses the metric. Add one, such as --goal "metric_drop<=0.01".')
    if batch_size is not None and batch_size < 1:
        raise InputError(f"The batch size is {batch_size}. Give 1 or more.")
    wishes = Wishes(
        goals,
        Scorer(metric=load_metric(metric)),
        read_remedies(remedies),
        read_cost(cost),
        [keep] if isinstance(keep, str) else keep,
        [keep_low] if isinstance(keep_low, str) else keep_low,
        deadline=deadline,
        batch_size=batch_size,
    )
    given = (model, target, recipe, data, labels, metric, calibration_data)
    inputs = [path for path in given if isinstance(path, str | Path)]
    written = None if output is None else check_output(output, inputs)
    if written is not None:
        check_model_output(written, inputs)
    if save_recipe is not None and check_output(save_recipe, inputs).resolve() == (written and written.resolve()):
        raise InputError(f"--output and --save-recipe both name {output}. Give each a file of its own.")

    with scratch_folder() as scratch:
        request = Request(
            *(model, data, target, recipe, samples, calibration_data, batch_size),
            provider=provider,
            session_options=session_options,
            device=device,
            custom_ops=custom_ops,
        )
        opened = open_plan_backend(request, scratch, written)
        if not opened.backend.divisible and "float" not in wishes.remedies:
            raise InputError("Only an integer ONNX model takes other remedies than float. Leave --remedies out.")
        if labels is not None:
            assert isinstance(opened.case.data, Dataset)
            wishes = replace(wishes, scorer=replace(wishes.scorer, labels=labels_for(opened.case.data, labels)))
        planner = Planner(opened.case, opened.backend, replace(wishes, start=opened.start), progress)
        report = planner.run(opened.provenance, None if output is None else str(output))
    if save_recipe is not None:
        write_recipe(report.recipe, save_recipe)
    return report

"""`tracer.plan`."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from emulators.recipes import Recipe
from reports.records.plan import CostKind, PlanReport, Remedy
from tracer.core.errors import InputError
from tracer.core.files import StrPath, check_new_folder, check_output, write_text
from tracer.core.progress import Progress
from tracer.core.request import Request, listed
from tracer.execution.candidates import Candidate
from tracer.inputs import (
    Opener,
    check_model_output,
    is_checkpoint,
    is_gguf,
    model_kind,
    read_recipe,
    settings_of,
    target_kind,
)
from tracer.metrics.goals import parse_goals, require_means, split_latency
from tracer.planning.arguments import Wishes, read_bits, read_budget, read_cost, read_remedies, read_seconds
from tracer.planning.backend import Opened
from tracer.planning.planner import Planner


def plan(
    model: Any,
    data: Any,
    *,
    goal: str | Sequence[str] = (),
    target: Any = None,
    recipe: Any = None,
    output: StrPath | None = None,
    save_recipe: StrPath | None = None,
    labels: Any = None,
    metric: Any = None,
    remedies: str | Sequence[str] | None = None,
    cost: str | None = None,
    budget: str | float | None = None,
    bits: str | Sequence[int] | None = None,
    imatrix: StrPath | None = None,
    portable: bool = True,
    keep: str | Sequence[str] = (),
    keep_low: str | Sequence[str] = (),
    time_budget: float | str | None = None,
    samples: int | None = None,
    processor: StrPath | None = None,
    context: int | None = None,
    trust_remote_code: bool = False,
    batch_size: int | None = None,
    task: str | Sequence[str] | Mapping[str, str] | None = None,
    mask: str | None = None,
    state: Mapping[str, str] | None = None,
    calibration_data: Any = None,
    provider: str | None = None,
    provider_options: Mapping[str, Any] | None = None,
    session_options: Mapping[str, Any] | None = None,
    device: str | None = None,
    runtime: str | None = None,
    precision_hint: str | None = None,
    custom_ops: Sequence[StrPath] = (),
    progress: Progress | None = None,
) -> PlanReport:
    """Writes the fastest or smallest low-precision model that meets its goals, and proves it on held-out samples.

    A goal out of reach is no error: the best that was reached is written, and the record's `met` is False.
    The same goes for a search that Ctrl-C or the time budget cuts short.

    Args:
        model: The FP32 model, as for `trace`.
        data: Its inputs. Half of them are held out of the search, for the proof.
        goal: One or more, such as "agreement>=0.97" or "logits:rel_l2<=0.05". By default, those of the tasks.
        target: A low-precision model to fix. With neither this nor a recipe, the plan chooses how to quantize.
        recipe: In place of a target, the formats to build or emulate. With an ONNX target, a plan to start from.
        output: Where the result goes: an ONNX model, a recipe (.toml), a folder for a Hugging Face checkpoint, or
            a .gguf file, which gets its tensor types and importance matrix beside it.
        save_recipe: Where the plan goes as a recipe, besides.
        labels: For goals on accuracy, and for the metric: an array or a file.
        metric: A function, or "file.py:function", called for each sample as `metric(outputs, labels)`.
        remedies: "all", or some of float, per_channel, range, 16bit, unsigned, int8 and dynamic. By default float,
            or all that suit the cost where the plan chooses how to quantize or has a budget.
        cost: "latency", "bytes" or "macs". By default macs for a target or recipe, and otherwise latency.
        budget: A size such as "130MB" or "4.5bit". The result is the model with the least loss within it.
        bits: The widths that a module's layers may get. By default the recipe's, 8 and 16.
        imatrix: For a GGUF model, an importance matrix of llama-imatrix. By default one is made from `data`.
        portable: Write no model whose accuracy depends on a CPU with VNNI.
        keep: Patterns of units to put in float, whatever the search finds.
        keep_low: Patterns of units to leave in low precision.
        time_budget: Seconds, or a time such as "10m", after which the search stops. The proof comes on top.
        samples: Use only the first so many samples.
        processor, context, trust_remote_code: As in `trace`.
        batch_size: Samples in one run, 8 by default. Latency is timed at it, and dynamic scales depend on it.
        task, mask, state: As in `trace`.
        calibration_data: For a recipe that is built and needs it. By default, `data`.
        provider: ONNX Runtime's execution provider.
        provider_options: Its options.
        session_options: ONNX Runtime's session entries.
        device: Where a PyTorch module runs.
        runtime, precision_hint: What runs an ONNX target, as in `trace`.
        custom_ops: Shared libraries with ONNX Runtime operators.
        progress: Called with a stage's name, the jobs that are done, and all of its jobs.

    Raises:
        InputError: Something given cannot be used. The message names the fix.
    """
    request = Request.of(locals())
    deadline = None if time_budget is None else time.monotonic() + read_seconds(time_budget)
    goals, latency_goal = split_latency(parse_goals(goal or ()))
    require_means(goals, has_labels=labels is not None, has_metric=metric is not None)
    if metric is not None and not any(one.measure.startswith("metric") for one in goals):
        raise InputError('No goal uses the metric. Add one, such as --goal "metric_drop<=0.01".')
    unusable = {"bits": bits, "remedies": remedies, "save_recipe": save_recipe, "goal on latency": latency_goal}
    has_types = _is_for_gguf(request, output, imatrix, unusable | {"cost": None if cost == "bytes" else cost})
    is_folder = model_kind(model) == "module" and output is not None and _is_folder(output)
    weights = None if has_types else _to_allocate(request, is_folder, bits is not None, budget is not None, output)
    if weights is not None and (latency_goal or remedies is not None or read_cost(cost or "bytes") != "bytes"):
        raise InputError("Bit allocation saves bytes, and --bits names its choices. Leave out latency and --remedies.")
    widths, cost = None if bits is None else read_bits(bits), "bytes" if has_types or weights is not None else cost
    is_alone = target is None and recipe is None and weights is None and not has_types
    size = None if budget is None else read_budget(budget)
    kind = _cost(cost, is_alone, has_budget=size is not None, has_latency_goal=latency_goal is not None)
    chooses = is_alone or (kind == "latency" and recipe is None and target_kind(target) == "onnx")
    allowed = _remedies(remedies, kind, chooses or size is not None)
    wishes = Wishes(
        goals, allowed, kind, listed(keep), listed(keep_low), deadline, batch_size, None, size, latency_goal
    )
    written = None if output is None or is_folder else check_output(output, request.paths)
    if output is not None and is_folder:
        check_output(
            check_new_folder(output, data) if not Path(output).is_dir() else Path(output, "config.json"), request.paths
        )
        written = check_new_folder(output, data)
    elif written is not None and not has_types:
        check_model_output(written, request.paths)
    if save_recipe is not None and check_output(save_recipe, request.paths).resolve() == (
        written and written.resolve()
    ):
        raise InputError(f"--output and --save-recipe both name {output}. Give each a file of its own.")
    with Opener(request, progress=progress) as opener:
        given, others = None, partial(opener.starts, kind, written, portable) if chooses else None
        if has_types:
            given = opener.choosing_types(size, imatrix, written)
        elif weights is not None:
            opener.check([replace(request, recipe=weights, emulate=True)])
            given = opener.allocating(weights, widths, size, written, is_folder)
        elif is_alone:
            _open_alone(opener, written)
        else:
            candidate, saved = _open(opener, request, written)
            given, wishes = opener.to_edit(written, portable, candidate), replace(wishes, saved=saved)
            _check_means(given, wishes)
        subject = opener.subject(given.candidate if given else None)
        report = Planner(subject, wishes, given, others, progress).run(None if output is None else str(output))
    if save_recipe is not None:
        if report.recipe is None:
            raise InputError(
                f"No recipe describes this target, so {save_recipe} was not written. The model itself was."
            )
        write_text(save_recipe, report.recipe)
    return report


def _is_folder(output: StrPath) -> bool:
    """A folder's name may have a dot, as a model's version does."""
    return Path(output).suffix.lower() not in (".onnx", ".toml", ".gguf")


def _is_for_gguf(request: Request, output: StrPath | None, imatrix: StrPath | None, unusable: dict[str, Any]) -> bool:
    """Whether the plan chooses the types of a GGUF file. It then refuses any of `unusable` that was given."""
    wants_gguf = output is not None and Path(output).suffix.lower() == ".gguf"
    if not is_gguf(request.model):
        if wants_gguf or imatrix is not None or target_kind(request.target) == "gguf":
            raise InputError(
                "A plan for llama.cpp starts from the model as an F32, F16 or BF16 GGUF file. Give that as the model; "
                "llama.cpp's convert_hf_to_gguf.py makes it."
            )
        return False
    if output is not None and not wants_gguf:
        raise InputError("The plan for a GGUF model is a GGUF file. Give an --output that ends in .gguf.")
    others = ("target", "recipe", "calibration_data", "runtime", "provider")
    for name, value in ({name: getattr(request, name) for name in others} | unusable).items():
        if value is not None:
            raise InputError(
                "The plan for a GGUF model chooses each tensor's type itself, for a --budget or a --goal on accuracy. "
                f"Leave the --{name.replace('_', '-')} out."
            )
    return True


def _to_allocate(
    request: Request, is_folder: bool, has_bits: bool, has_budget: bool, output: StrPath | None
) -> Recipe | None:
    """The weight-only recipe whose bits are to be allocated, if that is what is asked for."""
    if target_kind(request.target) == "module":
        raise InputError("A quantized module cannot be edited. Plan from the float model, with --recipe int4-weights.")
    recipe = None if request.recipe is None else read_recipe(request.recipe)
    is_module = model_kind(request.model) == "module" and request.target is None
    is_weights = recipe is not None and settings_of(recipe).family.endswith("-weights")
    is_onnx = output is not None and Path(output).suffix.lower() == ".onnx"
    if is_module and not is_onnx and recipe is None and (is_folder or has_bits):
        return read_recipe("int4-weights")
    if (
        is_module
        and not is_onnx
        and is_weights
        and (is_folder or has_bits or has_budget or is_checkpoint(request.model))
    ):
        return recipe
    if has_bits:
        raise InputError("--bits is for a PyTorch model with --recipe int4-weights or int8-weights. Leave it out.")
    if is_folder:
        raise InputError(
            "A checkpoint folder holds quantized weights. Give --recipe int4-weights, or an --output that ends in "
            ".toml or .onnx."
        )
    return None


def _cost(given: str | None, is_alone: bool, has_budget: bool, has_latency_goal: bool) -> CostKind:
    if given is None:
        return "bytes" if has_budget else "latency" if is_alone or has_latency_goal else "macs"
    cost = read_cost(given)
    if has_budget and cost != "bytes":
        raise InputError(f"--budget gives the least loss within a size. Leave --cost {cost} out.")
    if is_alone and cost == "macs":
        raise InputError("--cost macs does not tell recipes apart. Give --cost latency or bytes, or a --recipe.")
    return cost


def _remedies(given: str | Sequence[str] | None, cost: CostKind, is_free: bool) -> Sequence[Remedy]:
    if given is not None or not is_free:
        return read_remedies("float" if given is None else given)
    # 16 bits have no integer kernel, and the recipes have a scale for each channel already.
    return ("float", "range", "int8", "dynamic") if cost == "latency" else read_remedies("all")


def _check_means(given: Opened, wishes: Wishes) -> None:
    if not given.backend.divisible and "float" not in wishes.remedies:
        raise InputError("Only an integer ONNX model takes other remedies than float. Leave --remedies out.")
    if wishes.budget and given.backend.footprint(0).size_bytes is None:
        raise InputError("The result here is a recipe, which has no size. Give a --goal in place of --budget.")


def _open_alone(opener: Opener, output: Path | None) -> None:
    if output is not None and output.suffix.lower() == ".toml":
        raise InputError("The plan chooses among ONNX models here. Give --output best.onnx, or name a --recipe.")
    opener.use_export()


def _open(opener: Opener, request: Request, output: Path | None) -> tuple[Candidate, Recipe | None]:
    """What to fix, and a saved plan to apply to it before the search."""
    kind, recipe = target_kind(request.target), None if request.recipe is None else read_recipe(request.recipe)
    is_module, wants_recipe = (
        model_kind(request.model) == "module",
        output is not None and output.suffix.lower() == ".toml",
    )
    if kind == "dump":
        raise InputError("A dump cannot be run again with other units in float. Plan with a callback, or a --recipe.")
    if kind == "onnx":
        opener.use_export()
        if recipe is not None and not recipe.own_rules:
            raise InputError(
                "An ONNX target carries its own formats. With --target, --recipe takes only a saved plan to start from."
            )
        if wants_recipe:
            raise InputError(
                "The fixed target is an ONNX model. Give --output fixed.onnx, and --save-recipe for a recipe."
            )
        request = replace(request, recipe=None)
    elif is_module and output is not None and output.suffix.lower() == ".onnx" and opener.is_built(request):
        opener.use_export()
    elif kind is None and recipe is not None:
        # Only a module's cast can be applied to it, and a plan for an ONNX model is a recipe if that is asked for.
        request = replace(request, emulate=opener.is_built(request) if is_module else wants_recipe)
    opener.check([request])
    candidate = opener.open_units(request, to_edit=True)
    if candidate.kind != "onnx" and output is not None and not wants_recipe:
        advice = f"There is no ONNX model to edit here, so the plan is a recipe. Give --output {output.stem}.toml."
        raise InputError(" ".join(filter(None, [candidate.why_emulated, advice])))
    return candidate, recipe if kind == "onnx" else None

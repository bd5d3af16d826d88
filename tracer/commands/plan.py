"""`tracer.plan`."""

import os
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from reports.records.plan import PlanReport
from tracer.backends import KINDS
from tracer.commands.missed_plan import with_next_command
from tracer.commands.resolving import require_means_of, resolve
from tracer.commands.saving import Saving
from tracer.core.errors import InputError
from tracer.core.files import StrPath
from tracer.core.progress import Progress
from tracer.core.request import listed
from tracer.execution.judge import Judge
from tracer.metrics.goals import parse_goals, split_latency
from tracer.planning.arguments import PlanOptions, read_budget, read_cost, read_remedies, read_seconds
from tracer.planning.backend import PlanBackend
from tracer.planning.explain import recipe_text
from tracer.planning.offers import PlanningBackend, offer_recipe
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
    remedies: str | Sequence[str] = (),
    cost: str = "",
    budget: str | float | None = None,
    keep: str | Sequence[str] = (),
    keep_low: str | Sequence[str] = (),
    time_budget: float | str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> PlanReport:
    """Writes the fastest or smallest low-precision model that meets its goals, and proves it on held-out samples.

    A goal out of reach is no error: the best that was reached is written, and the record's `met` is False.
    The same goes for a search that Ctrl-C or the time budget cuts short.

    Args:
        model: The FP32 model, as for `trace`.
        data: Its inputs. Half of them are held out of the search, for the proof.
        goal: One or more, such as "agreement>=0.97" or "logits:rel_l2<=0.05". By default, those of the tasks.
        target: A low-precision model to fix. With neither this nor a recipe, the plan chooses how to quantize.
        recipe: In place of a target, the formats to build or emulate. With a target, a saved plan to start from.
        output: Where the result goes: a model's file or folder, or a recipe (.toml). docs/plan.md has the forms.
        save_recipe: Where the plan goes as a recipe, besides.
        remedies: "all", or some of float, per_channel, range, 16bit, unsigned, int8 and dynamic. By default, all
            that keep the model the kind that it is.
        cost: "latency", "bytes" or "macs". By default latency for an integer model that can be timed.
        budget: A size such as "130MB" or "4.5bit". The result is the model with the least loss within it.
        keep: Patterns of units to put in float, whatever the search finds.
        keep_low: Patterns of units to leave in low precision.
        time_budget: Seconds, or a time such as "10m", for the whole command. The best model by then is written.
        progress: Called with a stage's name, the jobs that are done, and all of its jobs.
        options: The other flags of `tracer plan`, such as `labels`, `samples` or `json`. docs/api.md lists them.

    Raises:
        InputError: Something given cannot be used. The message names the fix.
    """
    deadline = None if time_budget is None else time.monotonic() + read_seconds(time_budget)
    keywords = dict(options, model=model, data=data, target=target, recipe=recipe)
    request, saving = resolve("plan", keywords), Saving(keywords)
    goals, latency_goal = split_latency(parse_goals(goal or ()))
    require_means_of(request, goals)
    if request.metric is not None and not any(one.measure.startswith("metric") for one in goals):
        raise InputError('No goal uses the metric. Add one, such as --goal "metric_drop<=0.01".')
    if cost and budget is not None and read_cost(cost) != "bytes":
        raise InputError(f"--budget gives the least loss within a size. Leave --cost {read_cost(cost)} out.")
    asked = PlanOptions(
        goals=goals,
        remedies=read_remedies(remedies or "float"),
        cost=read_cost(cost or ("bytes" if budget is not None else "latency" if latency_goal else "macs")),
        keep=listed(keep),
        keep_low=listed(keep_low),
        deadline=deadline,
        budget=None if budget is None else read_budget(budget),
        latency_goal=latency_goal,
        output=None if output is None else Path(os.path.expanduser(output)),
        saves_recipe=save_recipe is not None,
        asked=[*(["cost"] if cost or budget is not None or latency_goal else []), *(["remedies"] if remedies else [])],
    )
    kinds = [given.kind for given in (request.model, request.target) if given]
    for kind in KINDS:
        if kind.own_plans and asked.suffix == kind.own_plans[0] and kind not in kinds:
            raise InputError(kind.own_plans[1])
    recipe_file = None if save_recipe is None else saving.writer.reserve(save_recipe, "--save-recipe")
    with Judge(request, progress=progress) as judge:
        backend = judge.backend((request.target or request.model).kind)
        if isinstance(backend, PlanningBackend):
            offer = backend.offer_plan(judge, asked, saving.writer)
        else:
            offer = offer_recipe(judge, request, asked, saving.writer)
        if offer.given is not None:
            _check_means(offer.given.backend, offer.options)
        report, (draft, *sides) = Planner(judge, offer).run(None if output is None else str(output))
        given: dict[str, Any] = {"goal": goal, "output": output, "save_recipe": save_recipe, "cost": cost}
        given |= {"budget": f"{budget:.0f}B" if isinstance(budget, int | float) else budget, "time_budget": time_budget}
        given |= {"remedies": remedies, "keep": keep, "keep_low": keep_low}
        report = with_next_command(judge, report, request, given)
        steps = [partial(saving.writer.write, asked.output, draft, sides)] if asked.output else []
        steps += [partial(saving.writer.write, recipe_file, (report.recipe or "").encode())] if recipe_file else []
        return saving.finish(report, *steps)


def _check_means(backend: PlanBackend, options: PlanOptions) -> None:
    if not backend.divisible and "float" not in options.remedies:
        raise InputError("Only an integer model takes other remedies than float. Leave --remedies out.")
    if options.budget and backend.footprint(0).size_bytes is None:
        raise InputError("The result here is a recipe, which has no size. Give a --goal in place of --budget.")
    if options.saves_recipe and recipe_text(backend.recipe) is None:
        raise InputError(
            "No recipe describes this target, so its plan cannot be saved as one. Leave --save-recipe out."
        )

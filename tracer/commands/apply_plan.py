"""`tracer.apply_plan`."""

from typing import TypeVar

from reports.records.plan import PlanReport
from tracer.commands.resolving import resolve
from tracer.core.errors import InputError
from tracer.core.files import StrPath
from tracer.core.recipes import read_recipe
from tracer.execution.opener import Opener

Network = TypeVar("Network")


def apply_plan(module: Network, plan: PlanReport | StrPath) -> Network:
    """A copy of a module with a plan applied.

    A cast gives it in fp16 or bf16, with the kept units left in FP32. A plan for the weights alone gives it in its
    own types, with each weight quantized and dequantized.

    Args:
        module: The module that the plan was made for. It is not changed.
        plan: The recipe file that `tracer plan` wrote, or the record that `tracer.plan` returned.

    Raises:
        InputError: The plan cannot be read, is for another model, or is for a format that the module cannot run.
    """
    with Opener(resolve("plan", {"model": module})) as opener:
        if not isinstance(plan, PlanReport):
            return opener.model_backend.apply_recipe(module, read_recipe(plan))
        if plan.recipe is None:
            raise InputError("This plan has no recipe. Plan for the module itself, with recipe='fp16' or 'bf16'.")
        (file := opener.new_folder() / "plan.toml").write_text(plan.recipe, "utf-8")
        return opener.model_backend.apply_recipe(module, read_recipe(file))

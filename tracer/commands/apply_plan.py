"""`tracer.apply_plan`."""

import tempfile
from pathlib import Path
from typing import TypeVar

from reports.records.plan import PlanReport
from tracer.core.errors import InputError
from tracer.core.files import StrPath, is_function_reference
from tracer.inputs import apply_recipe, model_kind, read_recipe

Module = TypeVar("Module")  # a torch.nn.Module


def apply_plan(module: Module, plan: PlanReport | StrPath) -> Module:
    """A copy of a module with a plan applied.

    A cast gives it in fp16 or bf16, with the kept units left in FP32. A plan for the weights alone gives it in its
    own types, with each weight quantized and dequantized.

    Args:
        module: The module that the plan was made for. It is not changed.
        plan: The recipe file that `tracer plan` wrote, or the record that `tracer.plan` returned.

    Raises:
        InputError: The plan cannot be read, is for another model, or is for a format that PyTorch cannot run.
    """
    if is_function_reference(module) or model_kind(module) != "module":
        raise InputError(f"A plan is applied to a torch.nn.Module, not to a {type(module).__name__}.")
    if not isinstance(plan, PlanReport):
        return apply_recipe(module, read_recipe(plan))
    if plan.recipe is None:
        raise InputError("This plan has no recipe. Plan for the module itself, with recipe='fp16' or 'bf16'.")
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "plan.toml")).write_text(plan.recipe, "utf-8")
        return apply_recipe(module, read_recipe(file))

"""`tracer recipes`."""

import sys
from typing import Annotated

import typer


def recipes(
    recipe: Annotated[
        str | None, typer.Argument(metavar="[RECIPE]", help="Show the rules of this one.", show_default=False)
    ] = None,
) -> None:
    """List the named recipes, or show one recipe's rules.

    \b
    Examples:
      tracer recipes
      tracer recipes tt-bfloat8_b:fidelity=LoFi
    """
    from emulators.recipes import NAMED_RECIPES, NOT_CHECKED
    from emulators.rounder import label_for
    from reports.document import Document, Paragraph, Table
    from reports.layouts.parts import columns
    from reports.render.console import write
    from tracer.core.recipes import BUILDERS, read_recipe

    if recipe is None:
        named = [read_recipe(name) for name in {**NAMED_RECIPES, **BUILDERS}]
        rows = [[f"{one.name} *" if one.notice else one.name, one.description] for one in named]
        remark = f"* Follows public descriptions, and was {NOT_CHECKED}. A name takes options: bf16:rounding=truncate."
        write(Document([Table(columns(["recipe", "what it rounds"], rows, words=2), remark)]), sys.stdout)
        return
    chosen = read_recipe(recipe)
    rows = []
    for rule in chosen.rules:
        formats = [
            (str(role), "FP32" if rounder is None else label_for(rounder, role))
            for role, rounder in rule.rounders.items()
        ]
        formats += [("arithmetic", rule.arithmetic.label)] if rule.arithmetic else []
        rows += [["" if at else rule.label, role, label] for at, (role, label) in enumerate(formats)]
    remark = "The first rule that matches a unit and names a role wins."
    if chosen.notice:
        remark += f" This recipe was {chosen.notice}."
    title = Paragraph(f"{chosen.name}: {chosen.description}".removesuffix(": "), "strong")
    write(Document([title, Table(columns(["units", "role", "format"], rows, words=3), remark)]), sys.stdout)

"""A command's --help, with the options that most runs need first and the rest under headings."""

from dataclasses import fields
from typing import Any

from typer.core import TyperCommand

from tracer.cli import groups

_COMMON = ("target", "recipe", "data", "samples", "goal", "output", "cost", "budget", "unit", "junit", "json", "html")
_FEW = 12  # options, which need no headings


def _names(*members: Any) -> set[str]:
    return {field.name for group in members for field in fields(group)}


_SECTIONS = {
    "Data": {*_names(groups.Inputs), "calibration_data", "batch_size"},
    "Judging the outputs": {*_names(groups.Judging, groups.Meaning), "tolerance", "strict_fp16"},
    "Where the target runs": {*_names(groups.Sessions), "device", "dump_mode", "emulate", "scheduler"},
    "The report": {*_names(groups.Saving, groups.Showing), "netron", "key"},
}


class SectionedCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameters = self.get_params(ctx)
        if len(parameters) <= _FEW:
            return super().format_options(ctx, formatter)
        own = f"More options of {self.name}"
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Arguments", "Common options", own)}
        sections |= {title: [] for title in _SECTIONS}
        for parameter in parameters:
            if parameter.param_type_name == "argument":
                title = "Arguments"
            elif parameter.name in _COMMON:
                title = "Common options"
            else:
                title = next((title for title, names in _SECTIONS.items() if parameter.name in names), own)
            sections[title] += filter(None, [parameter.get_help_record(ctx)])
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

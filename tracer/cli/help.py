"""A command's --help, with the options that most runs need first and the rest under headings."""

from typing import Any

from typer.core import TyperCommand

from tracer.core.options import COMMON, DATA, OUTPUTS, REPORT, RUNTIME

_FEW = 12  # options, which need no headings


class SectionedCommand(TyperCommand):
    allow_extra_args = True  # `parse_args` refuses them, since Typer's own error names no fix.

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        extra = super().parse_args(ctx, args)
        if extra and not ctx.resilient_parsing:
            flags = [flag for flag in ("--target", "--data") if any(flag in one.opts for one in self.params)]
            fix = f"Put {' or '.join(flags)} before it, or quote" if flags else "Leave it out, or quote"
            ctx.fail(f"{extra[0]!r} is one argument too many. {fix} a name that holds spaces.")
        return extra

    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameters = self.get_params(ctx)
        if len(parameters) <= _FEW:
            return super().format_options(ctx, formatter)
        own = f"More options of {self.name}"
        titles = ("Arguments", COMMON, own, DATA, OUTPUTS, RUNTIME, REPORT)
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in titles}
        for parameter in parameters:
            is_argument = parameter.param_type_name == "argument"
            title = "Arguments" if is_argument else getattr(parameter, "rich_help_panel", None) or own
            sections.setdefault(title, []).extend(filter(None, [parameter.get_help_record(ctx)]))
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

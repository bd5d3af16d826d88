"""Lists the public names of whichever `tracer` is imported. `python names.py` wrote files/names.json."""

import dataclasses
import inspect
import json
import typing

import typer

import reports
import tracer
import tracer.testing
from tracer.cli import app


def parameters(function):
    return {
        name: {"kind": one.kind.name} | ({} if one.default is one.empty else {"default": repr(one.default)})
        for name, one in inspect.signature(function).parameters.items()
    }


def functions():
    found = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (tracer, tracer.testing)
        for name in module.__all__
    }
    return {name: parameters(value) for name, value in found.items() if inspect.isfunction(value)}


def records():
    """By the way to reach each, such as "TraceReport.units", since its module and its own name are not public."""
    found = {}

    def visit(path, hint, above):
        for part in typing.get_args(hint):
            visit(path, part, above)
        if not inspect.isclass(hint) or not hint.__module__.startswith("reports") or hint in above:
            return
        found[path] = members(hint)
        if dataclasses.is_dataclass(hint):
            hints = typing.get_type_hints(hint)
            for field in dataclasses.fields(hint):
                visit(f"{path}.{field.name}", hints[field.name], {*above, hint})

    for name in reports.__all__:
        visit(name, getattr(reports, name), set())
    return found


def members(record):
    public = {name: value for name, value in inspect.getmembers(record) if not name.startswith("_")}
    return {
        "fields": parameters(record) if dataclasses.is_dataclass(record) else {},
        "properties": [name for name, value in public.items() if isinstance(value, property)],
        "methods": {name: parameters(value) for name, value in public.items() if inspect.isfunction(value)},
    }


def commands():
    root = typer.main.get_command(app)
    return {
        name: {
            flag if one.param_type_name == "option" else f"argument {place}": {
                "switch": getattr(one, "is_flag", False),
                "repeats": one.multiple,
                "required": one.required,
                "default": repr(one.default),
            }
            for place, one in enumerate(command.params)
            for flag in (*one.opts, *one.secondary_opts)
        }
        for name, command in {"": root, **root.commands}.items()
    }


if __name__ == "__main__":
    parts = {"functions": functions(), "records": records(), "commands": commands()}
    lines = (
        f'"{part}": {{\n' + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items()) + "\n}"
        for part, entries in parts.items()
    )
    print("{\n" + ",\n".join(lines) + "\n}")

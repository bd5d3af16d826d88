"""Options that come together in several commands. A command takes a group as one parameter."""

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tracer.cli import options
from tracer.core.errors import InputError

if TYPE_CHECKING:
    from tracer.commands.show import ReportFiles
    from tracer.data import Dataset

_REPORTS = (".json", ".html", ".md", ".csv")


@dataclass(frozen=True)
class Inputs:
    """What the model runs on."""

    data: Annotated[
        str | None,
        typer.Option("--data", metavar="PATH", help="Inputs: arrays by input name, or a folder with one feed a file."),
    ] = None
    random: Annotated[
        bool, typer.Option("--random", help="Use random inputs in place of --data. They prove little.")
    ] = False
    shape: Annotated[
        list[str] | None,
        typer.Option(
            "--shape", metavar="NAME=1x3x224x224", help="With --random: the shape of an input with free axes."
        ),
    ] = None
    seed: Annotated[int | None, typer.Option("--seed", metavar="N", help="With --random: the seed (0).")] = None
    samples: Annotated[
        int | None, typer.Option("--samples", metavar="N", help="Use only the first N samples, in place of all.")
    ] = None

    def source(self, model: str) -> "str | Dataset":
        if not self.random:
            if self.data is None:
                raise InputError("There is no data. Give real inputs with --data inputs.npz, or use --random.")
            if self.shape or self.seed is not None:
                raise InputError("--shape and --seed apply to --random only. Leave them out with --data.")
            return self.data
        if self.data is not None:
            raise InputError("--random takes the place of --data. Give one of them.")
        from tracer.data import parse_shapes, random_data
        from tracer.inputs import input_specs

        return random_data(input_specs(model), parse_shapes(self.shape or ()), self.samples, self.seed or 0)


@dataclass(frozen=True)
class Judging:
    """What a low-precision model is held to."""

    goal: Annotated[
        list[str] | None,
        typer.Option("--goal", metavar="GOAL", help='What must hold, such as "agreement>=0.97". Can be repeated.'),
    ] = None
    labels: Annotated[
        str | None, typer.Option("--labels", metavar="FILE", help="A class for each sample: .npy, or a column of text.")
    ] = None
    metric: Annotated[
        str | None,
        typer.Option(
            "--metric", metavar="FILE.py:FUNCTION", help="Your own metric: function(outputs, labels) for a sample."
        ),
    ] = None

    @property
    def keywords(self) -> dict[str, Any]:
        return {"goal": self.goal or (), "labels": self.labels, "metric": self.metric}

    @property
    def paths(self) -> tuple[str | None, ...]:
        return self.labels, self.metric


@dataclass(frozen=True)
class Sessions:
    """What runs an ONNX target."""

    runtime: Annotated[
        str | None, typer.Option("--runtime", metavar="NAME", help="What runs an ONNX target: onnxruntime or openvino.")
    ] = None
    precision_hint: Annotated[
        str | None, typer.Option("--precision-hint", metavar="TYPE", help="For OpenVINO: f32 (default), bf16 or f16.")
    ] = None
    provider: Annotated[
        str | None,
        typer.Option("--provider", metavar="NAME", help="ONNX Runtime's execution provider for the target (CPU)."),
    ] = None
    session_option: Annotated[
        list[str] | None,
        typer.Option("--session-option", metavar="KEY=VALUE", help="A session entry for the target. Can be repeated."),
    ] = None
    custom_ops: options.CustomOps = None

    @property
    def keywords(self) -> dict[str, Any]:
        entries = options.entries_of(self.session_option)
        return {
            "runtime": self.runtime,
            "precision_hint": self.precision_hint,
            "provider": self.provider,
            "session_options": entries,
            "custom_ops": self.custom_ops or (),
        }


@dataclass(frozen=True)
class Saving:
    """Where the report goes, besides the terminal."""

    json: options.Json = None
    html: options.Html = None
    markdown: options.Markdown = None
    csv: options.Csv = None

    def checked(self, inputs: Iterable[str | None], **more: str | None) -> "ReportFiles":
        """Fails before the work starts if a file could not be written after it."""
        from tracer.commands.show import ReportFiles

        files, sources = ReportFiles(**vars(self), **more), [path for path in inputs if path]
        files.check(sources)
        # An earlier report may be replaced. Any other file that is there may hold a model's weights.
        if any(
            path and Path(path).expanduser().exists() and not path.endswith(_REPORTS) for path in vars(self).values()
        ):
            from tracer.inputs import weights_of

            files.check(weights_of(sources))
        return files


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer must see it, with each group's options in the group's place."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: one.annotation for name, one in own.items() if is_dataclass(one.annotation)}
    parameters = [
        member.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, one in own.items()
        for member in (inspect.signature(groups[name]).parameters.values() if name in groups else [one])
    ]

    @functools.wraps(command)
    def flat(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        command(**given)

    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flat.__annotations__ = {one.name: one.annotation for one in parameters}
    return flat

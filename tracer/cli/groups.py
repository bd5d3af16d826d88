"""Options that come together in several commands. A command takes a group as one parameter."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from tracer.cli import options
from tracer.core.errors import InputError
from tracer.core.files import StrPath
from tracer.core.request import Request

if TYPE_CHECKING:
    from reports.view import View
    from tracer.commands.show import ReportFiles
    from tracer.data import Dataset

_REPORTS = (".json", ".html", ".md", ".csv")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Inputs:
    """What the model runs on."""

    data: Annotated[
        str | None,
        typer.Option(
            "--data", metavar="PATH", help="Inputs: an .npz, text (.txt, .jsonl), or a folder of arrays or images."
        ),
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
    processor: Annotated[
        str | None,
        typer.Option(
            "--processor", metavar="FOLDER|hf:NAME", help="The tokenizer or image processor, if the model has none."
        ),
    ] = None
    context: Annotated[
        int | None, typer.Option("--context", metavar="N", help="Cut running text into windows of N tokens.")
    ] = None
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let a Hugging Face repository run its own Python code.")
    ] = False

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
        list[str] | None,
        typer.Option("--labels", metavar="[OUTPUT:]FILE", help="A class for each sample: .npy, or a column of text."),
    ] = None
    metric: Annotated[
        str | None,
        typer.Option(
            "--metric", metavar="FILE.py:FUNCTION", help="Your own metric: function(outputs, labels) for a sample."
        ),
    ] = None


@dataclass(frozen=True)
class Meaning:
    """What the outputs and the inputs are."""

    task: Annotated[
        list[str] | None,
        typer.Option(
            "--task", metavar="[OUTPUT:]TASK", help="classes, tokens, embedding, detections or tensor (inferred)."
        ),
    ] = None
    mask: Annotated[
        str | None, typer.Option("--mask", metavar="INPUT|none", help="The input that marks padding (inferred).")
    ] = None
    state: Annotated[
        list[str] | None,
        typer.Option("--state", metavar="OUTPUT=INPUT", help="Feed an output back, as a KV cache. * is a wildcard."),
    ] = None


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
    provider_options: Annotated[
        list[str] | None,
        typer.Option("--provider-option", metavar="KEY=VALUE", help="An option of that provider. Can be repeated."),
    ] = None
    session_options: Annotated[
        list[str] | None,
        typer.Option(
            "--session-option", metavar="KEY=VALUE", help="An ONNX Runtime session config entry. Can be repeated."
        ),
    ] = None
    custom_ops: Annotated[
        list[str] | None,
        typer.Option("--custom-ops", metavar="LIBRARY", help="A library of ONNX Runtime operators. Can be repeated."),
    ] = None


@dataclass(frozen=True)
class Saving:
    """Where the report goes, besides the terminal."""

    json: options.Json = None
    html: options.Html = None
    markdown: options.Markdown = None
    csv: options.Csv = None

    def checked(self, inputs: Iterable[StrPath | None], **more: str | None) -> "ReportFiles":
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


class Order(StrEnum):
    IMPACT = "impact"
    EXECUTION = "execution"


@dataclass(frozen=True)
class Showing:
    """Which part of the report the terminal shows."""

    everything: options.All = False
    top: options.Top = None
    order: Annotated[
        Order, typer.Option("--order", case_sensitive=False, show_default=False, help="The order of the rows (impact).")
    ] = Order.IMPACT
    blocks: Annotated[bool, typer.Option("--blocks", help="Show blocks in place of units.")] = False
    pattern: Annotated[
        str | None,
        typer.Option(
            "--filter", metavar="PATTERN", help="Show units whose name, op, node or tensor matches; * is a wildcard."
        ),
    ] = None

    def view(self, unit: str | None = None, blocks: bool = False) -> "View":
        from reports.view import DEFAULT_TOP, View

        if self.top is not None and self.everything:
            raise InputError("--all and --top contradict each other. Give one of them.")
        if self.top is not None and self.top < 1:
            raise InputError(f"--top is {self.top}. Give 1 or more.")
        top = None if self.everything else self.top or DEFAULT_TOP
        return View(top=top, order=self.order.value, blocks=self.blocks or blocks, pattern=self.pattern, unit=unit)


def _keywords(given: Mapping[str, Any]) -> dict[str, Any]:
    """A command's options, with those of its groups. What was not given is left to the function's default."""
    flat = dict(given)
    for group in given.values():
        if isinstance(group, Inputs | Judging | Meaning | Sessions):
            flat |= vars(group)
    flat |= {name: options.entries_of(flat.get(name)) for name in ("provider_options", "session_options", "state")}
    labels = flat.get("labels") or []
    flat["labels"] = labels[0] if len(labels) == 1 else labels or None
    return {name: value for name, value in flat.items() if value is not None}


def sources(given: Mapping[str, Any]) -> list[StrPath]:
    """The paths among a command's options that it reads."""
    return Request.of({"data": None, **_keywords(given)}).paths


def forward(function: Callable[..., Result], given: Mapping[str, Any], **others: Any) -> Result:
    """Calls a public function with `others`, and with each of a command's options that has a keyword's name."""
    known = inspect.signature(function).parameters
    return function(**{name: value for name, value in _keywords(given).items() if name in known} | others)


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

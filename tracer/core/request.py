"""What a user gives a command, as paths or live objects."""

import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tracer.core.errors import InputError
from tracer.core.files import StrPath


@dataclass(frozen=True)
class Request:
    """The fields are named as the keywords of the public functions."""

    model: Any
    data: Any
    target: Any = None
    recipe: Any = None
    _: KW_ONLY
    samples: int | None = None
    batch_size: int | None = None
    calibration_data: Any = None  # for a target that is built; by default the data
    labels: Any = None
    metric: Any = None
    state: Mapping[str, str] | None = None
    emulate: bool = False  # build no target from a recipe
    dump_mode: str | None = None
    device: str | None = None
    runtime: str | None = None
    provider: str | None = None
    session_options: Mapping[str, Any] | None = None
    precision_hint: str | None = None
    custom_ops: Sequence[StrPath] = ()

    def __post_init__(self) -> None:
        if self.batch_size is not None and self.batch_size < 1:
            raise InputError(f"The batch size is {self.batch_size}. Give 1 or more.")

    @staticmethod
    def of(keywords: Mapping[str, Any]) -> "Request":
        """From the arguments of a public function, which may have others too."""
        return Request(**{name: keywords[name] for name in Request.__dataclass_fields__ if name in keywords})

    @property
    def paths(self) -> list[StrPath]:
        """Those that it names, which no output may replace."""
        files = (self.model, self.data, self.calibration_data, self.labels, self.metric)
        given = (*files, *listed(self.target), *listed(self.recipe), *listed(self.custom_ops))
        return [one for one in given if isinstance(one, str | os.PathLike)]


def listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


def label_of(source: Any, what: str) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return source.__name__ if inspect.isroutine(source) else f"{what} in memory"

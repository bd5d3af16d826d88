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
    processor: StrPath | None = None  # of text or images; by default the model's own
    context: int | None = None
    trust_remote_code: bool = False
    calibration_data: Any = None  # for a target that is built; by default the data
    labels: Any = None
    metric: Any = None
    task: str | Sequence[str] | Mapping[str, str] | None = None
    mask: str | None = None
    state: Mapping[str, str] | None = None
    emulate: bool = False  # build no target from a recipe
    dump_mode: str | None = None
    device: str | None = None
    runtime: str | None = None
    provider: str | None = None
    provider_options: Mapping[str, Any] | None = None
    session_options: Mapping[str, Any] | None = None
    precision_hint: str | None = None
    custom_ops: Sequence[StrPath] = ()

    def __post_init__(self) -> None:
        if self.batch_size is not None and self.batch_size < 1:
            raise InputError(f"The batch size is {self.batch_size}. Give 1 or more.")
        if self.context is not None and self.context < 2:
            raise InputError(f"The context is {self.context}. Give 2 tokens or more.")

    @staticmethod
    def of(keywords: Mapping[str, Any]) -> "Request":
        """From the arguments of a public function, which may have others too."""
        return Request(**{name: keywords[name] for name in Request.__dataclass_fields__ if name in keywords})

    @property
    def paths(self) -> list[StrPath]:
        """Those that it names, which no output may replace."""
        files = (self.model, self.data, self.calibration_data, self.metric, *labels_by_output(self.labels).values())
        given = (*files, *listed(self.target), *listed(self.recipe), *listed(self.custom_ops))
        return [one for one in given if isinstance(one, str | os.PathLike)]


def listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


def labels_by_output(given: Any) -> dict[str | None, Any]:
    """Splits `OUTPUT:FILE`, alone or in a list. Labels that name no output are under None."""
    texts = listed(given)
    if not texts or not all(isinstance(text, str) for text in texts):
        return {} if given is None else {None: given}
    found: dict[str | None, Any] = {}
    for text in texts:
        colons = [] if os.path.exists(os.path.expanduser(text)) else [at for at, char in enumerate(text) if char == ":"]
        at = next((at for at in colons if os.path.exists(os.path.expanduser(text[at + 1 :]))), None)
        if at is None and not isinstance(given, str) and not os.path.exists(os.path.expanduser(text)):
            return {None: given}  # labels that are words, for the user's metric
        found[text[:at] if at else None] = text[at + 1 :] if at else text
    if len(found) < len(texts):
        raise InputError("Two files of labels are for the same output. Give each as OUTPUT:FILE.")
    return found


def label_of(source: Any, what: str) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return source.__name__ if inspect.isroutine(source) else f"{what} in memory"

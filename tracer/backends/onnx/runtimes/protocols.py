"""What is asked of a runtime for ONNX models. A new one is a subclass of Runtime, given to `register_runtime`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self, TypedDict, Unpack

import onnx

from tracer.core.errors import InputError
from tracer.core.protocols import Arrays
from tracer.execution.profiles import Profile

Runnable = onnx.ModelProto | Path | bytes


@dataclass(frozen=True)
class Placement:
    """Which nodes a provider other than the CPU's took, by name with their operators. Complete after the first run."""

    provider: str = ""
    on_provider: dict[str, str] = field(default_factory=dict)
    on_cpu: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Session:
    # Outputs by name. Raises CannotRun. Safe to call from several threads.
    run: Callable[[Mapping[str, Any]], dict[str, Any]]
    # What really runs for each node name, where that was asked for. Complete after the first run.
    kernels: Mapping[str, str] = field(default_factory=dict)
    placement: Placement = field(default_factory=Placement)


@dataclass(frozen=True)
class RuntimeOptions:
    provider: str | None = None
    session_options: Mapping[str, Any] | None = None
    precision_hint: str | None = None
    provider_options: Mapping[str, Any] | None = None


class Loading(TypedDict, total=False):
    folder: Path | None  # holds the external weights of a model in memory
    optimize: bool  # True if left out
    inspect: bool  # asks for the kernels
    deployed: bool  # it has the runtime's usual threads; any other model has one


class Runtime:
    name: ClassVar[str]  # for --runtime
    provider = ""  # where it computes; what is known of one provider's kernels is not assumed of another's

    @classmethod
    def choose(cls, options: RuntimeOptions) -> Self:
        if options.provider is not None or options.session_options or options.provider_options:
            raise InputError(
                "--provider, --provider-option and --session-option are ONNX Runtime's. "
                f"Leave them out with --runtime {cls.name}."
            )
        if options.precision_hint is not None:
            raise InputError("--precision-hint is OpenVINO's. Add --runtime openvino, or leave it out.")
        return cls()

    @property
    def label(self) -> str:
        return self.name

    @property
    def widens_fp16(self) -> bool:
        """Whether it computes fp16 nodes in FP32, and so hides faults that a GPU shows."""
        return False

    @property
    def compiles(self) -> bool:
        """Whether each new shape of the inputs costs a compilation."""
        return False

    @property
    def is_simulated(self) -> bool:
        """Whether it only imitates a device, so that its time says nothing."""
        return False

    def load(self, model: Runnable, **how: Unpack[Loading]) -> Session:
        """Raises CannotRun."""
        raise NotImplementedError

    def profile(self, model: Runnable, folder: Path, feed: Arrays, names: Mapping[str, str]) -> Profile:
        """`names` gives the node to report for each name of a node or tensor."""
        return {}

    def release_memory(self) -> None:
        """Gives back what deployed models have left in a shared pool."""

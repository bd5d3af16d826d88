"""What the ONNX target asks of a runtime. A new runtime is these two protocols, and no change to the analysis."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import onnx


class Compiled(Protocol):
    @property
    def kernels(self) -> Mapping[str, str]:
        """What really runs for each node name, where that was asked for. Complete after the first run."""

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Outputs by name. Raises CannotRun. Safe to call from several threads."""


class Runtime(Protocol):
    @property
    def label(self) -> str: ...

    @property
    def provider(self) -> str:
        """Where it computes. What is known of one provider's kernels is not assumed of another's."""

    def load(
        self,
        model: onnx.ModelProto | Path | bytes,
        optimize: bool = True,
        inspect: bool = False,
        folder: Path | None = None,
    ) -> Compiled:
        """`inspect` asks for the kernels. `folder` holds the external weights of a model in memory.

        Raises CannotRun.
        """

"""A target whose graph was rewritten, as by PT2E. It has no modules left, so its tensors are paired by value.

That is done on its ONNX export. Such a graph dequantizes, computes in FP32 and quantizes, and so does the export as
long as nothing fuses it.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

from torch import fx, nn

from tracer.backends.onnx.opening.file import OnnxFile, open_onnx
from tracer.backends.onnx.runtimes.protocols import Loading, Runnable, Session
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime
from tracer.backends.torch.export import export_onnx
from tracer.core.case import Case
from tracer.core.protocols import Arrays, Batch, FreeRun, Model, Runner, Step, Target, Unit, UnitFacts

_NOTE = (
    "The target is a rewritten graph. Its outputs are its own; its units were paired by value, and run node by node "
    "from its ONNX export."
)


@dataclass(frozen=True)
class Unfused(OnnxRuntime):
    def load(self, model: Runnable, **how: Unpack[Loading]) -> Session:
        how["optimize"] = False
        return super().load(model, **how)


def is_rewritten(module: nn.Module) -> bool:
    graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
    return any(node.op == "call_function" for graph in graphs for node in graph.nodes)


def exported(module: nn.Module, feed: Arrays, folder: Path, label: str) -> OnnxFile:
    export_onnx(dict(module.named_children()).get("_orig_mod", module), feed, folder / "target.onnx")
    return replace(open_onnx(folder / "target.onnx", "target"), label=label)


def with_own_outputs(case: Case, whole: Runner, runtime: str) -> Case:
    assert case.setup.target is not None
    target, notes = _GraphTarget(case.setup.target, whole), (_NOTE, *case.setup.notes)
    return replace(case, setup=replace(case.setup, target=target, runtime=runtime, notes=notes))


class _GraphTarget(Target):
    runs_whole = has_graph = True

    def __init__(self, export: Target, whole: Runner) -> None:
        self._export, self._whole, self.is_under_test = export, whole, export.is_under_test

    def run_unit(self, step: Step) -> Arrays:
        return self._export.run_unit(step)

    def run_as_written(self, step: Step) -> Arrays:
        return self._export.run_as_written(step)

    def run_free(self, model: Model, batch: Batch) -> FreeRun:
        return self._export.run_free(model, batch)

    def run_end_to_end(self, batch: Batch) -> Arrays:
        return self._whole(batch)

    def describe(self, unit: Unit) -> UnitFacts:
        """What is known of ONNX Runtime's kernels does not hold for the target's."""
        facts = self._export.describe(unit)
        return replace(facts, kernels=(), other_kernels=None, runtime_hint=None, risk=None)

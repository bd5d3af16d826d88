"""Loads a whole ONNX model on a runtime, and says where it fails if it does."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tracer.backends.onnx.opening.file import OnnxFile
from tracer.backends.onnx.runtimes.crashes import refuse_fp16_crash
from tracer.backends.onnx.runtimes.protocols import Runtime, Session
from tracer.backends.onnx.runtimes.sessions import make_model
from tracer.core.errors import BrokenModel, CannotRun, InputError


def load_whole(target: OnnxFile, runtime: Runtime, *, inspect: bool = False, deployed: bool = False) -> Session:
    """Raises BrokenModel."""
    runnable = target.runnable
    try:
        if target.has_half:
            refuse_fp16_crash(runnable, target.ops, runtime, target.folder)
        session = runtime.load(runnable, folder=target.folder, inspect=inspect, deployed=deployed)
        return replace(session, run=partial(_run_on_provider, session)) if session.placement.provider else session
    except CannotRun as error:
        is_named = error.node is not None
        reason = error if is_named else CannotRun(str(error), _failing_node(target, runtime))
        where = "" if is_named or reason.node is None else f" at node {reason.node!r}"
        raise BrokenModel(
            f"The target ({target.label}) does not load{where}: {error}. "
            "Fix or convert it again; a format that this runtime lacks, such as bf16, can be emulated with --recipe.",
            reason=reason,
        ) from None


def _run_on_provider(session: Session, feed: Mapping[str, Any]) -> dict[str, Any]:
    outputs = session.run(feed)
    if not session.placement.on_provider:
        raise CannotRun(
            f"{session.placement.provider} takes none of its nodes, so the CPU would run it all",
            advice="Give a model in a format that this provider runs, or leave --provider out.",
        )
    return outputs


def _failing_node(target: OnnxFile, runtime: Runtime) -> str | None:
    """The first node that does not load by itself."""
    try:
        graph = target.graph
    except InputError:
        return None
    tried = set()
    for node in graph.nodes:
        if node.is_merge or not all(name in graph.dtypes for name in node.reads):
            continue
        kind = node.op, node.settings, tuple(graph.dtypes[name] for name in node.reads)
        if kind not in tried:
            tried.add(kind)
            examples = {name: np.empty(0, graph.dtypes[name]) for name in node.reads}
            try:
                runtime.load(make_model([node], {}, examples, node.writes, graph.opsets, ranks=False))
            except CannotRun:
                return node.name
    return None

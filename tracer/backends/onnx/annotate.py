"""A copy of a model with each node's metrics attached, where Netron shows them."""

import os

import onnx

from reports.records.trace import FLAT_FIELDS, TraceReport, UnitReport, finding_numbers
from reports.text import MISSING_WORDS, number, printable
from tracer.backends.onnx.graph.graph import nested_nodes
from tracer.backends.onnx.graph.reading import read_proto
from tracer.core.errors import InputError
from tracer.core.files import StrPath, require_file

_PREFIX = "tracer."
_LEAD = "precision-tracer: "


def annotated(model: StrPath, report: TraceReport) -> bytes:
    """Weights in external files are not copied: the copy refers to them as the model does.

    It is the proto that is changed, since onnx-ir would sort the entries, and Netron shows only the first ones.
    """
    source = require_file(model, "model")
    proto = read_proto(source, "model")

    by_tensor = {tensor: unit for unit in report.units for tensor in unit.tensors}
    by_both = {(node, tensor): unit for unit in report.units for node in unit.nodes for tensor in unit.tensors}
    found = finding_numbers(report)
    reached = set()
    for node in nested_nodes(proto.graph.node):
        # Old models have no node names, and two branches of an If may use one tensor name.
        owners = [by_both.get((node.name, name)) for name in node.output] + [
            by_tensor.get(name) for name in node.output
        ]
        if unit := next(filter(None, owners), None):
            reached.add(unit.name)
            _attach(node, unit, report, found.get(unit.name))
    if 2 * len(reached) < len(report.units):
        raise InputError(
            f"{os.fspath(model)} has only {len(reached)} of the report's {len(report.units)} units. "
            "Give the FP32 model that was traced."
        )
    return proto.SerializeToString()


def _attach(node: onnx.NodeProto, unit: UnitReport, report: TraceReport, place: int | None) -> None:
    metrics = {"unit": printable(unit.name), "rank": str(unit.rank), "impact_samples": str(unit.impact_samples)}
    missing = unit.missing
    for name in ("impact", *FLAT_FIELDS):
        metrics[name] = MISSING_WORDS[missing[name]] if name in missing else number(getattr(unit, name), 6)
    summary = f"{_LEAD}rank {unit.rank} of {len(report.units)}, impact {metrics['impact']}."
    if place is not None:
        # Netron shows one short line of the description, and a dozen entries, before it scrolls.
        finding = report.findings[place - 1]
        told = {"cause": finding.cause, "evidence": printable(finding.evidence), "remedy": printable(finding.advice)}
        metrics = told | metrics
        summary = f"{_LEAD}finding {place}, {finding.cause}; {summary.removeprefix(_LEAD)}"

    # A copy that is annotated again keeps the newer metrics only.
    kept = [(entry.key, entry.value) for entry in node.metadata_props if not entry.key.startswith(_PREFIX)]
    del node.metadata_props[:]
    for key, value in [*((_PREFIX + name, text) for name, text in metrics.items()), *kept]:
        node.metadata_props.add(key=key, value=value)
    node.doc_string = "\n".join(
        [summary, *(line for line in node.doc_string.splitlines() if not line.startswith(_LEAD))]
    )

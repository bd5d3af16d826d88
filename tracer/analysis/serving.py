"""The findings that no unit in prefill shows: a difference in the files, and a fault of the decode steps."""

import math
from collections.abc import Sequence
from dataclasses import replace

from reports.records.trace import Finding, TraceReport
from reports.text import number
from tracer.analysis import thresholds
from tracer.analysis.causes import CAUSES
from tracer.analysis.causes.graph_mismatch import GraphMismatch
from tracer.execution.decoding import DecodeResult
from tracer.metrics import limits

_OWN_GAP = 0.02  # rel-L2 of a unit between decoding and prefill; bf16 gives 0.004
_WRONG_CACHE = 0.6  # rel-L2 beyond that of two bits
_OTHER_FILES = (
    "More bits will not help. Give the target the model's own config, tokenizer, chat template and generation config: "
    "copy those files, or convert the model again."
)
_OTHER_KERNEL = (
    "Runtimes have other kernels for one token than for many. Check that kernel, and the position that a step is "
    "given, or keep these layers off it."
)
_WIDER_CACHE = "Keep these layers' cache in 16 bits, give it more bits, or quantize the keys per channel."
_WRONG_VALUES = "Check where the cache writes and reads each position, and its scales."


def with_serving(report: TraceReport, faults: Sequence[str], decoding: DecodeResult) -> TraceReport:
    """`faults` are the candidate's. One that lies in a unit has its finding already."""
    stated = [
        replace(
            GraphMismatch().finding((), f"The target is not the model: {fault}.", _OTHER_FILES, None, {}),
            title="The target's settings differ from the model's",
        )
        for fault in faults
        if not any(fault in finding.evidence for finding in report.findings)
    ]
    found = [_in_decoding(decoding)] if decoding.evidence else []
    return replace(
        report,
        findings=(*stated, *(found if decoding.fault else ()), *report.findings, *(() if decoding.fault else found)),
        faults=(*report.faults, *faults, *filter(None, [decoding.fault])),
        decoding=decoding.record,
        notes=(*report.notes, *filter(None, [decoding.note])),
    )


def _in_decoding(decoding: DecodeResult) -> Finding:
    gaps = sorted((gap for gap in decoding.gaps() if gap.error > _OWN_GAP), key=lambda gap: -gap.error)
    gaps = [gap for gap in gaps if gap.error >= thresholds.MEMBER * gaps[0].error]
    cause, title, remedy = "runtime", "A fault shows only in decoding", _OTHER_KERNEL
    text, kl = (
        f"{decoding.evidence[:1].upper()}{decoding.evidence[1:]}.",
        decoding.record.kl if decoding.record else None,
    )
    if not gaps:
        text += " No unit shows where the two part."
    elif (first := gaps[0]).cache_error <= min(_OWN_GAP, thresholds.MEMBER * first.error / 10):
        text += f" On the same inputs, {first.unit} differs from its own prefill by rel-L2 {first.error:.2g}."
    else:
        text += f" At {first.unit}, the cached {first.cached} are off by rel-L2 {first.cache_error:.2g}."
        cause, title, remedy = "resolution", "The KV cache has too few bits", _WIDER_CACHE
        if first.cache_error > _WRONG_CACHE:
            cause, title, remedy = "runtime", "The KV cache gives back other values than it was given", _WRONG_VALUES
        elif first.cached == "keys" and first.key_offset > thresholds.COARSE_GROUP:
            cause, title = "outliers", "A large bias drowns the keys"
            text += f" A bias gives a channel of the keys an offset of {number(first.key_offset)} times a typical key."
    return Finding(
        units=tuple(gap.unit for gap in gaps),
        cause=cause,
        title=title,
        blame=CAUSES[cause].blame,
        evidence=text,
        remedy=remedy,
        impact=kl,
        impact_measure="kl",
        impact_missing="not_finite" if kl is None else None,
        task_error=None if kl is None else limits.TOLERANCE * math.sqrt(kl / limits.KL),
        figures={} if kl is None else {"decode_kl": kl},
    )

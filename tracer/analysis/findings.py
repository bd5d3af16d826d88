"""The findings of a trace: faults of the graph or of a kernel, and then those of the format."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from reports.records.trace import Cause, Finding
from tracer.analysis.evidence import Evidence, effect, make_finding
from tracer.analysis.format_faults import FormatFaults
from tracer.analysis.measure import Tally
from tracer.analysis.remedies import kind_of_target, remedy
from tracer.analysis.trials import Perturbation, TrialRunner
from tracer.metrics.outputs import Scores

_DEPARTURE = 0.05  # of the tolerance


def find(lab: TrialRunner, evidence: Evidence, samples: Sequence[int]) -> list[Finding]:
    """Worst first."""
    findings = _departures(lab, evidence, samples)
    if evidence.total_error >= evidence.tolerance:
        is_explained = any(_weight(finding) > evidence.total_error / 3 for finding in findings)
        mismatched = {name for finding in findings if finding.cause == "graph_mismatch" for name in finding.units}
        findings += FormatFaults(lab, evidence, samples, mismatched).findings(is_explained)
    return sorted(findings, key=lambda finding: (-_weight(finding), evidence.ranked.index(finding.units[0])))


def unmeasured_findings(tallies: Mapping[str, Tally]) -> tuple[Finding, ...]:
    """Without trials, only a kernel can be judged, and the impact of its fault is not known."""
    findings = []
    for name, tally in tallies.items():
        if tally.kernel_mismatches:
            text, figures = describe_departure("runtime", tally)
            finding = make_finding([name], "runtime", text, remedy("runtime"), Scores(), figures)
            findings.append(replace(finding, impact=None, impact_missing="not_measured"))
    return tuple(findings)


def _weight(finding: Finding) -> float:
    return math.inf if finding.impact is None else finding.impact


def _departures(lab: TrialRunner, evidence: Evidence, samples: Sequence[int]) -> list[Finding]:
    """Faults of the graph or of a kernel. They count however small the total error is: they should not be there."""
    units = {unit.name: unit for unit in lab.case.model.units}
    target = lab.case.setup.target
    groups: dict[tuple[Cause, object], list[str]] = defaultdict(list)
    for name in evidence.ranked:
        tally = evidence.tallies.get(name)
        if tally is not None and tally.graph_mismatches:
            groups["graph_mismatch", units[name].op].append(name)
        elif tally is not None and tally.kernel_mismatches:
            groups["runtime", tally.facts.runtime_hint or tally.facts.kernels or units[name].op].append(name)
    trials = {key: tuple(Perturbation(name, (), True) for name in names) for key, names in groups.items()}
    findings = []
    for key, harm in lab.run("What the target adds", trials, samples).items():
        cause, names = key[0], groups[key]
        if harm.size < _DEPARTURE * evidence.tolerance and not (target and target.is_under_test):
            continue
        if cause == "runtime":
            names.sort(key=lambda name: -_departure_size(evidence.tallies[name]))
        tally = evidence.tallies[names[0]]
        text, figures = describe_departure(cause, tally)
        subject = "That difference alone" if len(names) == 1 else f"In these {len(names)} units together, that"
        text = f"{text} {subject} {effect(harm)} ({len(samples)} samples)."
        fix = (cause == "runtime" and tally.facts.runtime_hint) or remedy(cause, kind_of_target(target))
        if cause == "graph_mismatch":  # its ranges were chosen for the wrong function too, so all of its harm counts
            harm = max(
                [harm, *(evidence.impacts[name].harm for name in names if name in evidence.impacts)],
                key=lambda harm: harm.size,
            )
        findings.append(make_finding(names, cause, text, fix, harm, figures))
    return findings


def _departure_size(tally: Tally) -> float:
    return tally.target_vs_emulated.size if tally.target_vs_emulated else 0.0


def describe_departure(cause: Cause, tally: Tally) -> tuple[str, dict[str, float]]:
    assert tally.target_vs_emulated is not None and tally.emulated is not None
    difference, expected = tally.target_vs_emulated, tally.emulated.size
    if difference.shapes:
        gap = f"has shape {difference.shapes[0]}, not {difference.shapes[1]}"
    elif difference.is_broken:
        gap = f"has {difference.nan_count:,} NaNs and {difference.inf_count:,} infinities that the emulation has not"
    else:
        steps = f", up to {tally.steps_off:.0f} steps" if tally.steps_off >= 1 else ""
        cost = f"where the format costs {expected:.2g}" if expected else "though nothing here is rounded"
        gap = f"is off the {'emulation' if expected else 'model'} by rel-L2 {difference.size:.2g}{steps}, {cost}"
    figures = {"rel_l2_target_vs_emu": difference.size, "rel_l2_emu": expected, "steps_off": tally.steps_off}
    if cause == "graph_mismatch":
        how = f": {'; '.join(tally.facts.differences[:3])}" if tally.facts.differences else ""
        return f"The target's graph computes another function{how}. Even in exact arithmetic its result {gap}.", figures
    kernels = tally.facts.kernels
    kernel = f"the {', '.join(kernels)} kernel's" if 0 < len(kernels) <= 3 else "the target's"
    return f"On the same inputs, {kernel} result {gap}.", figures

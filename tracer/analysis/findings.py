"""The findings of a trace: faults of the graph or of a kernel, and then those of the format.

The format is blamed only where the emulation, run by itself, loses the accuracy too.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from emulators.inner_values import InnerRounder
from reports.records.trace import Finding
from tracer.analysis import thresholds
from tracer.analysis.causes import CAUSES, Mismatch, mismatch_in
from tracer.analysis.causes.graph_mismatch import GraphMismatch
from tracer.analysis.causes.unknown import Unknown
from tracer.analysis.evidence import Evidence, effect
from tracer.analysis.format_faults import FormatFaults
from tracer.analysis.measure import Tally
from tracer.analysis.trials import Key, Perturbation, Trial, TrialRunner
from tracer.analysis.unexplained import emulated_error, emulation_short_of, jump_findings, unexplained_loss
from tracer.core.protocols import Setup, Target, Unit
from tracer.metrics.scores import Scores


def find(runner: TrialRunner, evidence: Evidence, samples: Sequence[int]) -> list[Finding]:
    """Worst first."""
    findings = _mismatches(runner, evidence, samples) + jump_findings(runner.case)
    if evidence.total_error >= evidence.tolerance:
        is_explained = any(weight(finding) >= evidence.total_error / thresholds.UNEXPLAINED for finding in findings)
        spoiled = {name for finding in findings if CAUSES[finding.cause].spoils_unit for name in finding.units}
        emulation = emulation_short_of(runner, evidence, samples)
        if emulation is not None and not is_explained:
            findings.append(unexplained := unexplained_loss(runner.case, evidence, emulation))
            spoiled.update(name for name in unexplained.units if name not in runner.case.setup.points)
        # Beside a fault of the target's, the format may still lose too much by itself.
        if emulation is None or emulated_error(emulation) >= evidence.tolerance:
            findings += FormatFaults(runner, evidence, samples, spoiled).findings(is_explained or emulation is not None)
    ranks = {name: rank for rank, name in enumerate(evidence.ranked)}
    findings.sort(key=lambda finding: (-weight(finding), _tie_break(finding, ranks)))
    return _stated(runner.case.setup.target, findings) + findings


def _stated(target: Target | None, measured: Sequence[Finding]) -> list[Finding]:
    """The stated faults that no run has shown."""
    seen = {name for finding in measured if finding.cause == GraphMismatch.name for name in finding.units}
    return [
        cause.finding(fault.units, f"{start}{fault.words}.", cause.remedy(fault.kind, target), None, {}, fault.kind)
        for fault in (target.stated_faults() if target else ())
        if seen.isdisjoint(fault.units)
        for cause, start in [
            (CAUSES[fault.cause], "The target fails: " if fault.kind else "The target is not the model: ")
        ]
    ]


def _tie_break(finding: Finding, ranks: Mapping[str, int]) -> int:
    """Jumps stay in execution order."""
    return ranks[finding.units[0]] if finding.units and finding.cause != Unknown.name else -1


def unmeasured_findings(units: Sequence[Unit], tallies: Mapping[str, Tally], target: Target | None) -> list[Finding]:
    """Without trials, only the target can be judged, and the impact of its faults is not known."""
    findings = []
    for unit in units:
        if found := mismatch_in(unit, tallies[unit.name]):
            cause, mismatch = found
            remedy = mismatch.remedy or cause.remedy("", target)
            findings.append(cause.finding([unit.name], mismatch.evidence, remedy, None, mismatch.figures))
    return findings


def weight(finding: Finding) -> float:
    return math.inf if finding.task_error is None else finding.task_error


def _mismatches(runner: TrialRunner, evidence: Evidence, samples: Sequence[int]) -> list[Finding]:
    """Faults of the graph or of a kernel. They count however small the total error is: they should not be there."""
    units, target = {unit.name: unit for unit in runner.case.model.units}, runner.case.setup.target
    groups: dict[tuple[str, Hashable], dict[str, Mismatch]] = defaultdict(dict)
    for name in evidence.ranked:
        if name in evidence.tallies and (found := mismatch_in(units[name], evidence.tallies[name])):
            cause, mismatch = found
            groups[cause.name, mismatch.group][name] = mismatch
    trials = {key: tuple(Perturbation(name, (), True) for name in names) for key, names in groups.items()}
    findings = []
    added = runner.run("What the target adds", trials, samples)
    of_graph = {key: trial for key, trial in trials.items() if key[0] == GraphMismatch.name}
    for key in _cancelling(runner, evidence, of_graph, added, samples):
        del added[key]
    for key, scores in added.items():
        is_approximation = bool(target and target.approximates) and all(
            _mismatch_size(evidence.tallies[name]) < thresholds.APPROXIMATION for name in groups[key]
        )
        are_short_sums = _are_short_sums(runner.case.setup, groups[key])
        least = thresholds.FORMAT_FINDING if is_approximation and not are_short_sums else thresholds.MISMATCH_FINDING
        is_stated = target and any(name in groups[key] for fault in target.stated_faults() for name in fault.units)
        if scores.size < least * evidence.tolerance and not (target and target.is_under_test) and not is_stated:
            continue
        if evidence.total_error < evidence.tolerance and are_short_sums:
            continue
        cause, names, wholes = CAUSES[key[0]], list(groups[key]), []
        if cause.spoils_unit:
            wholes = [evidence.impacts[name].scores for name in names if name in evidence.impacts]
        else:
            names.sort(key=lambda name: -_mismatch_size(evidence.tallies[name]))
        mismatch = groups[key][names[0]]
        subject = "That difference alone" if len(names) == 1 else f"In these {len(names)} units together, that"
        text = f"{mismatch.evidence} {subject} {effect(scores)} ({len(samples)} samples)."
        worst = max([scores, *wholes], key=lambda scores: scores.size)
        findings.append(
            cause.finding(names, text, mismatch.remedy or cause.remedy("", target), worst, mismatch.figures)
        )
    return findings


def _are_short_sums(setup: Setup, units: Iterable[str]) -> bool:
    """Whether the runtime sums in fp16 in all these kernels, which is a fault only where accuracy is lost."""
    if setup.target is None or not setup.target.approximates:
        return False
    return all(any(isinstance(p.rounder, InnerRounder) for p in setup.points.get(name, ())) for name in units)


def _cancelling(
    runner: TrialRunner,
    evidence: Evidence,
    trials: Mapping[Key, Trial],
    added: Mapping[Key, Scores],
    samples: Sequence[int],
) -> list[Key]:
    """Differences of the graph that undo each other, as a factor that moved to another node does, are no fault."""
    large = [key for key in trials if added[key].size >= evidence.tolerance]
    if len(large) < 2:
        return []
    together = tuple(one for key in large for one in trials[key])
    size = runner.run("What the target adds", {together: together}, samples)[together].size
    is_undone = size < evidence.tolerance and thresholds.UNEXPLAINED * size < min(added[key].size for key in large)
    return large if is_undone else []


def _mismatch_size(tally: Tally) -> float:
    return tally.target_vs_emulated.size if tally.target_vs_emulated else 0.0

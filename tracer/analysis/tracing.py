"""A whole trace: measure, screen, diagnose, and gather the record."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from reports.records.measures import Comparison, OwnScore
from reports.records.provenance import Provenance
from reports.records.renumbering import renumbered
from reports.records.trace import BlockReport, Finding, TraceReport, Unaligned, UnitReport
from tracer.analysis import thresholds
from tracer.analysis.accumulators import short_sums
from tracer.analysis.blocks import Blocks, BlockTally, choose_blocks, exits, leading_blocks, measure_blocks
from tracer.analysis.coverage import Coverage, cover
from tracer.analysis.estimates import Estimates, estimate_impacts, usual_batch_size
from tracer.analysis.evidence import Evidence
from tracer.analysis.examples import worst_examples
from tracer.analysis.feedback import follow_state
from tracer.analysis.findings import find, unmeasured_findings
from tracer.analysis.impact import Impact, measure_impacts, ranking, sift, whole_perturbation
from tracer.analysis.measure import Measurement, Tally
from tracer.analysis.notes import off_by, tracing_changed_result, trust_notes
from tracer.analysis.optimizer_fault import with_optimizer_faults
from tracer.analysis.point_errors import add_point_errors
from tracer.analysis.risks import risks
from tracer.analysis.sampling import sample_order
from tracer.analysis.shape_probe import ShapeProbe, probe_shapes
from tracer.analysis.tokens import as_numbers, half_window_notes, kl_by_position, massive_activations, worst_tokens
from tracer.analysis.trials import SharedScores, TrialRunner
from tracer.analysis.variants import name_arithmetic
from tracer.core.case import Case
from tracer.core.protocols import Setup, Unit
from tracer.core.tasks import Spell
from tracer.execution.short_sums import ShortSums
from tracer.execution.transcripts import judged_by_text
from tracer.execution.workers import Workers
from tracer.metrics.own_scores import own_scores
from tracer.metrics.scores import Scores
from tracer.metrics.stats import Sums, finite_or_none
from tracer.metrics.verdict import is_lost, output_reports

_NEVER_RAN = "its branch was never taken on this data"


@dataclass(frozen=True)
class TraceOptions:
    exact: bool = False
    blocks: Sequence[str] = ()
    depth: int | None = None  # in place of `blocks`
    examples: int = 0
    spell: Spell | None = None


def _batch_size(cases: Sequence[Case], shape_probe: ShapeProbe) -> int:
    """Where the judge has set none, no result depends on it, so it follows the size of the model.

    A target that compiles gets single samples of a large model, so that each unit has one shape.
    """
    compiles = any(case.setup.target and case.setup.target.compiles for case in cases)
    usual = (
        1
        if compiles and shape_probe.batch_size <= thresholds.LARGE_MODEL_BATCH
        else usual_batch_size(cases[0], shape_probe)
    )
    return next(filter(None, (case.batch_size for case in cases)), usual)


def run_traces(
    cases: Sequence[tuple[Case, Provenance]], options: TraceOptions, workers_for: Callable[[Case], Workers]
) -> list[TraceReport]:
    """Cases with one model and data share the golden pass, and those with one recipe its emulation too.

    An ONNX target cuts the model into units of its own, and so has a golden pass of its own.
    """
    families: dict[tuple[int, int], list[int]] = defaultdict(list)
    for position, (case, _) in enumerate(cases):
        families[id(case.model), id(case.data)].append(position)
    reports: dict[int, TraceReport] = {}
    for members in families.values():
        members.sort(key=lambda position: id(cases[position][0].setup.points))  # a step keeps its last emulation
        family = [cases[position] for position in members]
        reports.update(zip(members, _trace_family(family, options, workers_for), strict=True))
    return [
        reports[at] if made.positions is None else renumbered(reports[at], case.data.position)
        for at, (case, made) in enumerate(cases)
    ]


def _trace_family(
    cases: Sequence[tuple[Case, Provenance]], options: TraceOptions, workers_for: Callable[[Case], Workers]
) -> Iterator[TraceReport]:
    first, *others = (case for case, _ in cases)
    workers = workers_for(first)
    blocks = choose_blocks(first.model.units, options.blocks, options.depth) if first.model.can_rerun else {}
    (shape_probe,) = workers.map("First look", probe_shapes, first.data.split([0], 1))
    batch_size = _batch_size([case for case, _ in cases], shape_probe)
    coverages = cover(
        TrialRunner(first, workers, batch_size), [case.setup for case in others], shape_probe, options.exact
    )
    shared: dict[int, SharedScores] = defaultdict(dict)
    for (case, provenance), coverage in zip(cases, coverages, strict=True):
        if case.model.can_rerun:
            runner = TrialRunner(case, workers_for(case), batch_size, shared[id(case.setup.points)])
            yield name_arithmetic(_explain(runner, shape_probe, coverage, blocks, options, provenance), runner)
        else:
            yield _without_trials(case, coverage.measurement, provenance)


def _without_trials(case: Case, measurement: Measurement, provenance: Provenance) -> TraceReport:
    """Kernel mismatches rank first, and then units by their own error, or else their cumulative one."""
    tallies = {unit.name: measurement.units.get(unit.name, Tally()) for unit in case.model.units}

    def standing(unit: Unit) -> tuple[bool, float]:
        tally = tallies[unit.name]
        sums = tally.target or tally.cumulative
        return tally.kernel_mismatches > 0, -1.0 if sums is None else sums.size

    ranked, tolerance = sorted(case.model.units, key=standing, reverse=True), case.tolerance
    ranks = {unit.name: rank for rank, unit in enumerate(ranked, 1)}
    units = (
        _unit_report(unit, measurement.units.get(unit.name), None, ranks[unit.name], None) for unit in case.model.units
    )
    findings = unmeasured_findings(ranked, tallies, case.setup.target)
    return TraceReport(
        samples=len(case.data),
        unit_samples=len(case.data),
        batch_size=1,
        tolerance=tolerance,
        outputs_from="traced",
        outputs=output_reports(measurement.traced, tolerance) if measurement.traced else (),
        own_scores=_own_scores(case, measurement.traced) if measurement.traced else (),
        findings=tuple(findings),
        faults=_device_faults(case.setup, findings),
        units=tuple(replace(unit, impact=None, impact_missing="not_measured") for unit in units),
        notes=_setup_notes(case.setup),
        not_checked=case.setup.not_checked,
        provenance=provenance,
    )


def _own_scores(case: Case, scores: Scores) -> tuple[OwnScore, ...]:
    if case.labels and case.metric is None and not scores.failure:
        scores.require_accuracy()
    return own_scores(scores)


def _setup_notes(setup: Setup) -> tuple[str, ...]:
    return (*setup.notes, *(setup.target.closing_notes() if setup.target else ()))


def _explain(
    runner: TrialRunner,
    shape_probe: ShapeProbe,
    coverage: Coverage,
    blocks: Blocks,
    options: TraceOptions,
    provenance: Provenance,
) -> TraceReport:
    setup, units, count = runner.case.setup, runner.case.model.units, len(runner.case.data)
    measurement, tallies = coverage.measurement, coverage.measurement.units
    perturbations = {
        name: perturbation
        for name, tally in tallies.items()
        if (perturbation := whole_perturbation(name, setup.points.get(name), tally))
    }
    work_per_sample = shape_probe.values_per_sample * len(perturbations)
    order = sample_order(tallies, [coverage.traced, coverage.end_to_end], count, work_per_sample)
    is_cheap = (
        work_per_sample * count <= thresholds.CHEAP_SCAN
        and len(perturbations) <= thresholds.MOST_SCREENED
        and len(runner.batches(range(count))) <= thresholds.CHEAP_BATCHES
    )
    is_scanned = options.exact or is_cheap
    estimates = Estimates() if is_scanned else estimate_impacts(runner, perturbations, order, coverage.runs[0])
    perturbations = {name: perturbation for name, perturbation in perturbations.items() if name not in estimates.kl}
    quiet = {} if options.exact else sift(runner, perturbations, order.first(1))
    perturbations = {name: perturbation for name, perturbation in perturbations.items() if name not in quiet}
    impacts = measure_impacts(
        runner, perturbations, order, is_scanned, estimates.leader_samples, estimates.close_samples
    )
    ranked = ranking([unit.name for unit in units], impacts, tallies, quiet, estimates.sizes)

    few = order.samples if is_cheap else estimates.close_samples or order.first(thresholds.CLOSE_LOOK_SAMPLES)
    tolerance = runner.case.tolerance
    fed_back, steps = follow_state(runner.case) if runner.case.state else (None, ())
    total_error = _error([fed_back, *coverage.runs], tolerance)
    measured_error = _error([fed_back, measurement.end_to_end, measurement.traced], tolerance)
    outputs = fed_back or coverage.runs[0]
    judged = judged_by_text(outputs, runner.case.text)
    if runner.case.text is not None and is_lost(runner.case.text, tolerance):
        total_error = max(total_error, tolerance)
    evidence = Evidence(
        tallies,
        perturbations,
        impacts,
        ranked,
        total_error,
        _error([measurement.traced], tolerance),
        tolerance,
        is_cheap,
        coverage.batches,
        measured_error,
    )
    findings = with_optimizer_faults(runner, measurement, find(runner, evidence, few), tolerance, few)
    in_detail = {name: tally for name, tally in tallies.items() if name not in estimates.kl}
    add_point_errors(runner, in_detail, order.samples if is_cheap else order.first(1))
    block_samples = order.first(count if is_cheap or options.exact or options.blocks else thresholds.BLOCK_SAMPLES)
    # Each block costs runs of its own, and the estimates give a map of the layers without them.
    is_mapped = estimates.kl and not options.blocks and options.depth is None
    ranks = {name: rank for rank, name in enumerate(ranked, 1)}
    is_asked = options.exact or options.blocks or options.depth
    chosen = blocks if is_asked else leading_blocks(blocks, ranks)
    block_tallies = {} if is_mapped else measure_blocks(runner, chosen, block_samples)

    block_of = {name: block for block, members in blocks.items() for name in members}
    never_ran = tuple(node for unit in units if unit.name not in tallies for node in unit.nodes)
    accumulators = ShortSums() if total_error >= tolerance else short_sums(runner, order.samples, tolerance)
    is_emulated = setup.target is None or setup.target.is_free_run_estimated
    return TraceReport(
        samples=count,
        unit_samples=min(coverage.sample_count, count),
        batch_size=len(runner.batches(range(count))[0]),
        tolerance=tolerance,
        outputs_from="emulated" if is_emulated else "traced" if measurement.end_to_end is None else "target",
        outputs=output_reports(judged, tolerance),
        impact_measure=outputs.impact_measure,
        steps=steps,
        worst_tokens=worst_tokens(runner.case, outputs, options.spell or as_numbers),
        is_text_private=not options.examples,
        own_scores=_own_scores(runner.case, judged),
        examples=worst_examples(runner, outputs, options.examples, options.spell),
        kl_by_position=kl_by_position(outputs),
        massive_activations=massive_activations(runner, order.samples[0]),
        not_checked=(
            *setup.not_checked,
            *(setup.target.closing_gaps() if setup.target else ()),
            *_lacking_outputs(outputs, runner.case),
            *accumulators.gaps,
        ),
        traced_outputs=output_reports(coverage.traced, tolerance)
        if coverage.traced and tracing_changed_result(measurement) and not fed_back
        else (),
        is_strict=bool(setup.target and setup.target.skips_roundings),
        is_estimated=bool(setup.target and setup.target.is_free_run_estimated),
        findings=tuple(findings),
        faults=_device_faults(setup, findings),
        units=tuple(
            _unit_report(
                unit,
                tallies.get(unit.name),
                impacts.get(unit.name),
                ranks[unit.name],
                block_of.get(unit.name),
                quiet.get(unit.name),
                estimates,
            )
            for unit in units
        ),
        blocks=_block_reports(units, blocks, block_tallies, tallies, len(block_samples)),
        unaligned=(*setup.unaligned, Unaligned("model", never_ran, _NEVER_RAN)) if never_ran else setup.unaligned,
        notes=(
            *_setup_notes(setup),
            *half_window_notes(runner.case, outputs),
            *trust_notes(measurement, runner.case.data, tolerance, _of_measured(coverage, count)),
        ),
        warnings=(*risks(runner, measurement), *accumulators.warnings),
        provenance=provenance,
    )


def _device_faults(setup: Setup, findings: Sequence[Finding]) -> tuple[str, ...]:
    """Where the device itself is the question, a fault in it counts however little these outputs show of it."""
    faulty = [finding for finding in findings if finding.blame != "format"]
    if not faulty or setup.target is None or not setup.target.is_under_test:
        return ()
    return (f"the device has a fault in {next(iter(faulty[0].units), 'the model')}",)


def _error(runs: Sequence[Scores | None], tolerance: float) -> float:
    """The largest. A task may hold at a large error, or fail by a criterion that its error does not show."""
    return max(
        max(scores.size, tolerance) if is_lost(scores, tolerance) else min(scores.size, math.nextafter(tolerance, 0))
        for scores in filter(None, runs)
    )


def _of_measured(coverage: Coverage, count: int) -> str:
    return "" if coverage.sample_count >= count else f" ({coverage.sample_count:,} samples)"


def _lacking_outputs(scores: Scores, case: Case) -> list[str]:
    lacking = [name for name, task in case.tasks.outputs.items() if task.is_judged and name not in scores.outputs]
    return [f"The target does not give the output {', '.join(lacking[:8])}."] if lacking and not scores.failure else []


def _comparison(sums: Sums | None) -> Comparison | None:
    return None if sums is None else sums.figures()


def _impact_fields(scores: Scores, samples: int) -> dict[str, Any]:
    error, where = scores.worst
    return {
        "impact": finite_or_none(error.value),
        "impact_measure": error.measure,
        "task_error": None if error.measure == "rel_l2" else finite_or_none(error.size),
        "impact_missing": scores.missing,
        "impact_samples": samples,
        "impact_at": where,
    }


def _unit_report(
    unit: Unit,
    tally: Tally | None,
    impact: Impact | None,
    rank: int,
    block: str | None,
    group: tuple[int, Scores] | None = None,
    estimates: Estimates | None = None,
) -> UnitReport:
    identity: dict[str, Any] = {
        "name": unit.name,
        "op": unit.op,
        "nodes": unit.nodes,
        "tensors": unit.tensors,
        "block": block,
        "channel_axis": unit.channel_axis,
    }
    if tally is None:
        return UnitReport(**identity, rank=rank, impact_missing="not_measured", notes=(f"Not run: {_NEVER_RAN}.",))
    notes = (*tally.facts.notes, *filter(None, [tally.facts.other_kernels]), *tally.reasons)
    if impact is not None and impact.scores.failure:
        notes += (f"With only this unit's error, {impact.scores.failure}.",)
    unmeasured: dict[str, Any] = {"impact": 0.0}
    if group is not None:
        unmeasured = {"impact_missing": "not_measured"}
        notes += (f"Its impact was measured only in a group of {group[0]}, which together has {off_by(group[1])}.",)
    if estimates is not None and unit.name in estimates.kl:
        unmeasured = {
            "impact": estimates.kl[unit.name],
            "impact_measure": "kl",
            "task_error": estimates.sizes[unit.name],
            "impact_samples": estimates.samples,
            "impact_at": estimates.output,
            "impact_estimated": True,
        }
    return UnitReport(
        **identity,
        **(_impact_fields(impact.scores, impact.samples) if impact else unmeasured),
        rank=rank,
        emulated=_comparison(tally.emulated),
        target=_comparison(tally.target),
        target_vs_emulated=_comparison(tally.target_vs_emulated),
        cumulative=_comparison(tally.cumulative),
        notes=notes,
        kernels=tally.facts.kernels,
        points=tally.points,
        values=tally.golden.figures() if tally.golden else None,
    )


def _block_reports(
    units: Sequence[Unit],
    blocks: Blocks,
    measured: Mapping[str, BlockTally],
    tallies: Mapping[str, Tally],
    samples: int,
) -> tuple[BlockReport, ...]:
    ranked = sorted(measured, key=lambda name: -measured[name].scores.size)
    reports = []
    for name, tally in measured.items():
        drifts = (tallies[unit].cumulative for unit in exits(units, blocks[name]).values() if unit in tallies)
        floats = [sums for sums in drifts if sums is not None and sums.flips is None]
        reports.append(
            BlockReport(
                name=name,
                units=tuple(blocks[name]),
                samples=samples,
                emulated=_comparison(tally.emulated),
                target=_comparison(tally.target),
                target_vs_emulated=_comparison(tally.target_vs_emulated),
                cumulative=floats[-1].figures() if floats else None,
                rank=ranked.index(name) + 1,
                **_impact_fields(tally.scores, samples),
            )
        )
    return tuple(reports)

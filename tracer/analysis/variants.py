"""Which arithmetic does the device use? Tries the emulator's variants on the units of each runtime finding."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import get_args

from emulators.arithmetic import EXACT, Arithmetic, Fidelity
from emulators.floats import BF16, FP16, TF32, FloatRounder, Rounding
from emulators.matching import op_family
from emulators.notation import spell_rounder
from emulators.recipes import LINEAR_OPS
from emulators.rounder import Rounder
from emulators.summing import Summing
from emulators.two_term import TwoTerm
from reports.records.trace import Finding, TraceReport
from tracer.analysis import thresholds
from tracer.analysis.causes.runtime import RuntimeFault
from tracer.analysis.trials import Perturbation, TrialRunner
from tracer.core.case import Case
from tracer.core.errors import CannotRun
from tracer.core.protocols import Point, Step, Unit, visit_units
from tracer.metrics.comparing import compare_taps

_CHUNKS = (16, 32, 8, 64, 1)
_WAYS: Mapping[Rounding, str] = {"truncate": "truncates", "away": "rounds ties away from zero in", "even": "rounds"}
_SEVEN_BITS = (
    "Quantize to 7-bit weights (the recipe option reduce_range=true), with which no pair of products saturates."
)


@dataclass(frozen=True)
class Variant:
    words: str  # what the target does
    points: Sequence[Point]
    rule: str = ""  # how a recipe says so
    advice: str = ""  # a way round it, on any runtime


@dataclass(frozen=True)
class VariantMatch:
    tried: int
    difference: float
    words: str = ""  # none, if no variant explains the difference
    rule: str = ""
    left: float = math.inf
    advice: str = ""

    @property
    def is_settled(self) -> bool:
        return bool(self.words) and self.left <= thresholds.VARIANT_SETTLES * self.difference


def name_arithmetic(report: TraceReport, runner: TrialRunner) -> TraceReport:
    """The report, with each runtime finding saying which variant reproduces the target, if one does."""
    case, workers = runner.case, runner.workers
    if case.setup.target is None:
        return report
    # Trying costs many runs of a unit, and a runtime's kernels of one kind share their fault.
    most = thresholds.MOST_VARIANT_UNITS if case.setup.target.is_under_test else 1
    named = [name for finding in report.findings if finding.blame == "runtime" for name in finding.units[:most]]
    doubtful = _doubtful(report) if case.setup.target.is_under_test else []
    suspects: dict[int, dict[str, bool]] = {}
    for unit in (unit for unit in report.units if unit.name in named + doubtful):
        worst = unit.target_vs_emulated.worst_samples if unit.target_vs_emulated else ()
        suspects.setdefault(worst[0].index if worst else 0, {})[unit.name] = unit.name in named
    jobs = [(case.data.split([sample], 1)[0], names) for sample, names in suspects.items()]
    verdicts = {name: v for found in workers.map("Which arithmetic", _try_batch, jobs) for name, v in found.items()}
    proven = [name for name in doubtful if name in verdicts and verdicts[name].is_settled]
    findings = (*report.findings, *_quiet_faults(report, runner, proven))
    return replace(report, findings=tuple(_with_verdicts(finding, verdicts) for finding in findings))


def _doubtful(report: TraceReport) -> list[str]:
    """Units that are not the emulation and a little worse. Size alone does not tell those from a correct kernel."""
    found = {name for finding in report.findings if finding.blame == "runtime" for name in finding.units}
    excess = {
        unit.name: unit.rel_l2_target / unit.rel_l2_emu
        for unit in report.units
        if unit.name not in found and unit.rel_l2_emu and unit.rel_l2_target
        if (unit.rel_l2_target_vs_emu or 0) > thresholds.DOUBTFUL * unit.rel_l2_emu
        and unit.rel_l2_target > unit.rel_l2_emu
    }
    return sorted(excess, key=excess.__getitem__, reverse=True)[: thresholds.MOST_VARIANT_UNITS]


def _quiet_faults(report: TraceReport, runner: TrialRunner, names: Sequence[str]) -> list[Finding]:
    if not names:
        return []
    samples = range(min(report.samples, thresholds.PICKED_SAMPLES))
    trial = tuple(Perturbation(name, (), True) for name in names)
    scores = runner.run("What the target adds", {trial: trial}, samples)[trial]
    unit = next(unit for unit in report.units if unit.name == names[0])
    figures = {"rel_l2_target_vs_emu": unit.rel_l2_target_vs_emu or 0.0, "rel_l2_emu": unit.rel_l2_emu or 0.0}
    evidence = (
        "On the same inputs, the target's result differs from the emulation (FP32 with the same rounding) by "
        "rel-L2 {:.2g}, while rounding alone costs {:.2g}."
    )
    cause, target = RuntimeFault(), runner.case.setup.target
    return [cause.finding(names, evidence.format(*figures.values()), cause.remedy("", target), scores, figures)]


def _with_verdicts(finding: Finding, verdicts: Mapping[str, VariantMatch]) -> Finding:
    tried = {name: verdicts[name] for name in finding.units if name in verdicts and finding.blame == "runtime"}
    if not tried:
        return finding
    groups: dict[str, list[str]] = {}
    for name, verdict in tried.items():
        groups.setdefault(verdict.words, []).append(name)
    sentences = []
    for words, names in groups.items():
        first, where = tried[names[0]], f" in {', '.join(names)}" if len(finding.units) > 1 else ""
        if words:
            sentences.append(
                f"The target {words}{where}: emulated so, the difference falls from {first.difference:.2g} "
                f"to {first.left:.2g} (one sample)."
            )
        else:
            sentences.append(f"No variant of the arithmetic ({first.tried} tried) reproduces it{where}.")
    named = next((verdict for verdict in tried.values() if verdict.words), None)
    advice = f" If that is by design, say so in the recipe: {named.rule}." if named and named.rule else ""
    own = named.advice if named and "7-bit" not in finding.remedy else ""
    return replace(
        finding,
        evidence=" ".join([finding.evidence, *sentences]),
        remedy=f"{own} {finding.remedy}{advice}".lstrip(),
        figures=finding.figures | ({"rel_l2_target_vs_variant": named.left} if named else {}),
    )


def _try_batch(case: Case, job: tuple[tuple[int, ...], Mapping[str, bool]]) -> dict[str, VariantMatch]:
    """The job says of each unit whether the costly variants are tried too."""
    samples, names = job
    verdicts = {}

    def visit(step: Step) -> None:
        if (verdict := _try_unit(case, step, names[step.unit.name])) is not None:
            verdicts[step.unit.name] = verdict

    visit_units(case.model, case.data.load(samples), names, visit)
    return verdicts


def _try_unit(case: Case, step: Step, in_full: bool) -> VariantMatch | None:
    assert case.setup.target is not None
    points = case.setup.points[step.unit.name]
    try:
        real = case.setup.target.run_unit(step)
        gap = compare_taps(step.emulate(points), real)
        if gap.shapes or not gap.size:
            return None
        best, tried = VariantMatch(0, gap.size), 0
        for variant in (variants if in_full else _casts)(step.unit, points):
            tried += 1
            left = compare_taps(step.emulate(variant.points), real).size
            # Beside a NaN or an infinity, only the same result counts. A later variant must do clearly better.
            most = thresholds.VARIANT_EXPLAINS * gap.size if math.isfinite(gap.size) else thresholds.VARIANT_SAME
            if left < min(most, thresholds.VARIANT_BETTER * best.left):
                best = VariantMatch(tried, gap.size, variant.words, variant.rule, left, variant.advice)
                if best.is_settled:
                    break
    except CannotRun:
        return None
    return replace(best, tried=tried) if tried else None


def variants(unit: Unit, points: Sequence[Point]) -> Iterator[Variant]:
    """The cheap and the simple come first."""
    operands = [point.rounder for point in points if point.role in ("input", "weight")]
    if any(rounder.encoding.is_integer for rounder in operands):
        if any(point.role == "weight" and point.rounder.significant_bits == 8 for point in points):
            saturating = Summing(Arithmetic(saturate_pairs=True))
            yield Variant(
                "adds pairs of products in a saturating int16", _summed(unit, points, saturating), advice=_SEVEN_BITS
            )
        return
    yield from _casts(unit, points)
    has_weight = any(point.role == "weight" for point in points)
    if has_weight or not points or op_family(unit.op) in map(op_family, LINEAR_OPS):
        yield from _multiplications(unit, points)


def _recast(points: Sequence[Point], roles: Sequence[str], change: Callable[[FloatRounder], Rounder]) -> list[Point]:
    def changed(point: Point) -> Point:
        rounder = point.rounder.high if isinstance(point.rounder, TwoTerm) else point.rounder
        if point.role not in roles or not isinstance(rounder, FloatRounder) or change(rounder) == point.rounder:
            return point
        return replace(point, rounder=change(rounder), stored=None)

    return [changed(point) for point in points]


def _casts(unit: Unit, points: Sequence[Point]) -> Iterator[Variant]:
    def tried(words: str, roles: Sequence[str], rule: str, **settings: object) -> Iterator[Variant]:
        changed = _recast(points, roles, lambda rounder: replace(rounder, **settings))  # type: ignore[arg-type]
        if differing := [new.rounder for new, old in zip(changed, points, strict=True) if new is not old]:
            assert isinstance(differing[0], FloatRounder)
            format = differing[0].format.name
            yield Variant(words, changed, ", ".join(f'{role} = "{format}{rule}"' for role in roles[:2]))

    yield from tried("holds its weights as one term, not two", ("weight",), "")
    everything = ("all", "input", "weight", "bias", "preactivation", "output")
    groups = {
        "its weights": ("weight",),
        "its weights and bias": ("weight", "bias"),
        "its inputs": ("input",),
        "its result": ("output", "preactivation"),
        "its inputs and weights": ("input", "weight"),
    }
    for rounding in ("truncate", "away"):
        hint = " (truncation, not rounding to nearest)" if rounding == "truncate" else ""
        for what, roles in groups.items():
            yield from tried(f"{_WAYS[rounding]} {what}{hint}", roles, f":rounding={rounding}", rounding=rounding)
        for variant in tried(f"{_WAYS[rounding]} every tensor{hint}", everything, "", rounding=rounding):
            yield replace(variant, rule=f"rounding={rounding}")
    for option, words in (("flush_to_zero", "flushes subnormals to zero"), ("saturate", "saturates on overflow")):
        for variant in tried(words, everything, "", **{option: True}):
            yield replace(variant, rule=f"{option}=true")
    for format in (BF16, FP16):
        rounder = FloatRounder(format)
        if not any(point.tensor in unit.outputs and point.rounder == rounder for point in points):
            added = [Point(tap, "output", rounder) for tap in unit.outputs]
            yield Variant(f"rounds its result to {format.name}", [*points, *added], f'output = "{format.name}"')
        if points and (changed := _recast(points, everything, lambda _, new=rounder: new)) != list(points):  # type: ignore[misc]
            yield Variant(f"computes in {format.name}", changed, f'all = "{format.name}"')


def _summed(unit: Unit, points: Sequence[Point], summing: Summing) -> list[Point]:
    return [*(point for point in points if point.role != "accumulator"), Point(unit.name, "accumulator", summing)]


def _multiplications(unit: Unit, points: Sequence[Point]) -> Iterator[Variant]:
    start = next((point.rounder.arithmetic for point in points if isinstance(point.rounder, Summing)), EXACT)
    for fidelity in get_args(Fidelity):
        if fidelity != start.fidelity:
            summed = _summed(unit, points, Summing(replace(start, fidelity=fidelity)))
            yield Variant(f"multiplies at fidelity {fidelity}", summed, f'fidelity = "{fidelity}"')
    if not any(point.role == "weight" and isinstance(point.rounder, FloatRounder) for point in points):
        for format in (TF32, BF16, FP16):
            for rounding in _WAYS:
                summed = _summed(unit, points, Summing(start, FloatRounder(format, rounding)))
                yield Variant(f"{_WAYS[rounding]} the operands of MatMuls and Convs, to {format.name}", summed)
    for chunk in _CHUNKS:
        ways: Sequence[Rounding] = ("even", "away", "truncate") if chunk == _CHUNKS[0] else ("even",)
        for register in (FloatRounder(format, way) for format in (BF16, FP16) for way in ways):
            if (arithmetic := replace(start, accumulator=register, chunk=chunk)) != start:
                yield Variant(
                    f"sums in a 16-bit accumulator ({register.label}, rounded every {chunk} products)",
                    _summed(unit, points, Summing(arithmetic)),
                    f'accumulator = "{spell_rounder(register, {})}", chunk = {chunk}',
                    "Keep the units with the longest sums in FP32.",
                )

"""A sweep in the words and cells that every renderer uses."""

import re
from dataclasses import dataclass

from reports.records.sweep import TIMING_NOISE, Clip, SlowKernel, SweepReport, SweepRow
from reports.text import count, error, number, percent
from reports.wording.closeness import HEADINGS, faults, figure_cell, goal_line
from reports.wording.names import join_numbered
from reports.wording.trace import legend
from reports.wording.verdict import Level

_NOTABLE_ERROR = 0.1
_NODES_NAMED = 2
_LONG_LIST = re.compile(r"\{[0-9.,]{20}")  # as in "Conv_{497,500,503,...}", a name that stands for many
_KINDS = {
    "float": "fell back to float",
    "conversion": "converts formats",
    "slow": "is a costly kernel that FP32 does not use",
}
AUDIO_HEADINGS = ("sample", "seconds", "length", "peak", "RMS", "rel-L2", "SNR, dB", "spectrum, dB")
AUDIO_KEY = (
    "Length is against FP32's, in frames. Only audio of equal length has a rel-L2 and an SNR. "
    "Spectrum is the distance between the two average spectra."
)


@dataclass(frozen=True)
class Grid:
    """Cells for the rows' figures. Each renderer writes the rows' names in its own way."""

    headings: list[str]
    rows: list[tuple[SweepRow, list[str]]]
    key: str


def sweep_verdict(report: SweepReport) -> tuple[Level, str, str]:
    goals, others = " and ".join(report.goals), report.rows[1:]
    best = next((row for row in others if row.name == report.recommended), None)
    if best is not None:
        summary = f"{best.name} meets {goals}{_gains(best)}."
        if not _is_fast(best):
            return (
                "warn",
                "Recommended",
                f"{summary} Nothing that meets the goal is clearly faster than FP32 on this CPU.",
            )
        return "good", "Recommended", summary
    if report.goals:
        emulated = [row.name for row in others if row.meets_goal]
        but = f" {', '.join(emulated)} would, in emulation only." if emulated else ""
        return "bad", "Goal not met", f"No low-precision model meets {goals}.{but} `tracer plan` can mend one."
    tallies = {
        "failed": sum(bool(row.error) for row in others),
        "with NaN or infinity": sum(bool(row.nan_count or row.inf_count) for row in others),
        "with outputs of another shape": sum(bool(row.reshaped) for row in others),
    }
    parts = [f"{count(len(others), 'row')} against FP32", *(f"{n} {what}" for what, n in tallies.items() if n)]
    summary = f"{', '.join(parts)}."
    is_sound = all(not row.is_broken and (row.rel_l2 or 0) <= _NOTABLE_ERROR for row in others)
    return "good" if is_sound else "warn", "Sweep", f"{summary} Give --goal to have one recommended."


def _gains(row: SweepRow) -> str:
    gains = [f"{percent(1 / row.compression)} of FP32's size"] if row.compression else []
    gains += [f"{row.relative_latency:.2f} times its latency"] if row.relative_latency else []
    return f", at {' and '.join(gains)}" if gains else ""


def mark(report: SweepReport, row: SweepRow) -> str:
    return ">" if row.name == report.recommended else "*" if row.unbeaten else ""


def quality_figures(report: SweepReport) -> dict[str, str]:
    """The figures that stand for a row's accuracy, most telling first, with their headings."""
    headings = {"accuracy": "accuracy", "metric": "metric", "spectrum_db": AUDIO_HEADINGS[-1]}
    found = {name: heading for name, heading in headings.items() if getattr(report.rows[0], name) is not None}
    return found or {"rel_l2": HEADINGS["rel_l2"]}


def quality_of(row: SweepRow, figure: str) -> float | None:
    """None where it would cover only some of the samples."""
    return None if row.reshaped and figure in ("accuracy", "rel_l2") else getattr(row, figure)


def quality_cell(row: SweepRow, figure: str) -> str:
    value = quality_of(row, figure)
    if value is None and (row.error or row.reshaped):
        return "failed" if row.error else "shape"
    if figure == "spectrum_db":
        return "-" if value is None else f"{value:.1f}"
    return figure_cell(row, figure)


def cost_grid(report: SweepReport) -> Grid:
    fp32 = report.rows[0]
    unit, scale = ("MB", 1e6) if (fp32.size_bytes or 0) >= 1e6 else ("kB", 1e3)
    figures = quality_figures(report)
    headings = [unit, "smaller", *(f"ms, batch {size}" for size in fp32.latency_ms)]
    headings += ["time"] * bool(fp32.latency_ms) + [*figures.values()] + ["goal"] * bool(report.goals)
    rows = []
    for row in report.rows:
        cells = [number(row.size_bytes / scale) if row.size_bytes else "-"]
        cells += [f"{row.compression:.1f}x" if row.compression else "-", *(_latency(row, s) for s in fp32.latency_ms)]
        cells += [f"{row.relative_latency:.2f}x" if row.relative_latency else "-"] * bool(fp32.latency_ms)
        cells += [quality_cell(row, name) for name in figures]
        rows.append((row, cells + ["met" if row.meets_goal else "no"] * bool(report.goals)))
    key = "> recommended. " * bool(report.recommended) + "* no other row is as small, as fast and as accurate."
    if fp32.latency_ms:
        key += " Latency is the median ± half the interquartile range; time is against FP32, over all batch sizes."
    return Grid(headings, rows, key)


def _latency(row: SweepRow, size: int) -> str:
    if size not in row.latency_ms:
        return "-"
    low, high = row.latency_quartiles_ms.get(size, (0, 0))
    return f"{number(row.latency_ms[size])} ±{50 * (high - low) / (row.latency_ms[size] or 1):.0f}%"


def error_grid(report: SweepReport) -> Grid:
    figures = ["rel_l2", "pcc", "cosine", "mean_abs", "max_abs"]
    figures += (
        ["agreement", "top5_agreement"] if report.rows[0].agreement is not None and not report.sample_rate else []
    )
    rows = [
        (row, [*(figure_cell(row, name) for name in figures), f"{row.nan_count:,}/{row.inf_count:,}"])
        for row in report.rows[1:]
        if not row.error
    ]
    key = f"Against FP32 on {count(report.samples, 'sample')}, {report.batch_size} at a time"
    key += ", at the worst output." if len(report.rows[0].outputs) > 1 else "."
    if "agreement" in figures:
        key += " Top-1 and top-5: FP32's class is the row's first, or among its first five."
        key += " They mean little for embeddings."
    headings = [*(HEADINGS[name] for name in figures), "NaN/∞"]
    if any(row.reshaped for row, _ in rows):
        headings.append("samples")
        rows = [(row, [*cells, f"{report.samples - row.reshaped:,}"]) for row, cells in rows]
        key += " Samples with an output of another shape are left out."
    marks = legend(cell for _, cells in rows for cell in cells)
    return Grid(headings, rows, f"{key} {marks}".strip())


def remarks(row: SweepRow) -> list[str]:
    """What a reader must know about one row."""
    lines = [f"{fault}." for fault in faults(row)]
    if row.emulated:
        lines.append("Only emulated, as ONNX Runtime cannot run it, so it has no size or latency.")
    if not row.is_broken:
        lines += [f"{goal_line(goal)}." for goal in row.goals if not goal.met]
    if row.slower_at:
        batches = " and ".join(f"{row.latency_ratio[size]:.2f}x at batch {size}" for size in row.slower_at)
        lines += [f"Slower than FP32: {batches}.", *map(_kernel_line, row.slow_kernels)]
    return [*lines, *row.notes]


def _kernel_line(entry: SlowKernel) -> str:
    named = join_numbered(entry.nodes)[:_NODES_NAMED]
    if any(_LONG_LIST.search(text) for text, _ in named):
        named = [(name, 1) for name in entry.nodes[:_NODES_NAMED]]
    left = len(entry.nodes) - sum(size for _, size in named)
    nodes = ", ".join(text for text, _ in named) + (f" and {left:,} more" if left else "")
    return f"{entry.kernel} {_KINDS[entry.kind]}, with {percent(round(entry.share, 2))} of the time: {nodes}"


def next_steps(report: SweepReport) -> list[tuple[str, str]]:
    return [*_tracing(report), *_mending(report)]


def _mending(report: SweepReport) -> list[tuple[str, str]]:
    """Unless a fast row meets the goals, the command that mends the closest one that has speed to spare."""
    if any(row.name == report.recommended and _is_fast(row) for row in report.rows):
        return []
    missed = [row for row in report.rows if row.plan_command and (_is_fast(row) or not report.recommended)]
    best = min(missed, key=lambda row: (not _is_fast(row), row.is_broken, row.rel_l2 or 0), default=None)
    return [(f"To make {best.name} meet the goal", best.plan_command)] if best and best.plan_command else []


def _is_fast(row: SweepRow) -> bool:
    return (row.relative_latency or 0) <= 1 - TIMING_NOISE


def _tracing(report: SweepReport) -> list[tuple[str, str]]:
    """The command that explains the row that lost most, if any lost much."""
    ran = [row for row in report.rows if row.trace_command and not row.error]
    bad = [row for row in ran if (not row.meets_goal if report.goals else (row.rel_l2 or 0) > _NOTABLE_ERROR)]
    bad += [row for row in ran if row.is_broken]
    worst = max(bad, key=lambda row: (row.source == "target", row.is_broken, row.rel_l2 or 0), default=None)
    return [("To see where accuracy is lost", worst.trace_command)] if worst and worst.trace_command else []


def clip_cells(clip: Clip, sample_rate: int) -> list[str]:
    difference = clip.length - clip.golden_length
    lacking = "NaN/∞" if clip.not_finite_count else "-"
    return [
        str(clip.sample),
        f"{clip.length / sample_rate:.2f}",
        f"{difference:+,}" if difference else "same",
        *(lacking if value is None else error(value) for value in (clip.peak, clip.rms, clip.rel_l2)),
        "exact" if clip.rel_l2 == 0 else lacking if clip.snr_db is None else f"{clip.snr_db:.1f}",
        lacking if clip.spectrum_db is None else f"{clip.spectrum_db:.1f}",
    ]

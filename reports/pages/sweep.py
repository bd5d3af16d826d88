"""A sweep as a page."""

import base64
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from reports.pages.charts import Axis, Mark, Series, Shape, chart, linear_axis, log_axis
from reports.pages.markup import Child, Markup, tag
from reports.pages.shell import banner, bullet_section, commands, definitions, page, remark, section, table
from reports.records.sweep import SweepReport, SweepRow
from reports.text import count
from reports.wording import sweep as words
from reports.wording.closeness import made_from

_MOST_AUDIO_BYTES = 24 << 20
_MOST_SAMPLES = 20
_LABEL_WIDTH, _LABEL_HEIGHT = 0.016, 0.07  # of one number, as shares of the plot


def sweep_page(report: SweepReport) -> str:
    level, title, summary = words.sweep_verdict(report)
    about = [(row.name, [tag("div", line) for line in lines]) for row in report.rows if (lines := words.remarks(row))]
    size_unit = words.cost_grid(report).headings[0]
    return page(
        f"{title}: {report.provenance.model}",
        banner(level, title, report.provenance.model, tag("p", summary), _table(report, words.cost_grid(report))),
        _plot(report, "latency", "latency, as a share of FP32's", lambda row: row.relative_latency),
        _plot(
            report,
            "size",
            size_unit,
            lambda row: row.size_bytes and row.size_bytes / (1e6 if size_unit == "MB" else 1e3),
        ),
        section("Error", _table(report, words.error_grid(report))),
        section("Audio", _audio(report), remark(words.AUDIO_KEY)) if report.rows[0].clips else None,
        section("About the rows", definitions(about)) if about else None,
        commands(words.next_steps(report)),
        bullet_section("Notes", report.notes),
        section("Made from", definitions(made_from(report.provenance))),
    )


def _name(report: SweepReport, row: SweepRow) -> Child:
    name = tag("code", f"{report.rows.index(row) + 1}  {row.name} {words.mark(report, row)}")
    return tag("b", name, class_="fix") if row.name == report.recommended else name


def _table(report: SweepReport, grid: words.Grid) -> Child:
    return table(["", *grid.headings], ([_name(report, row), *cells] for row, cells in grid.rows)), remark(grid.key)


def _plot(report: SweepReport, subject: str, title: str, cost: Callable[[SweepRow], float | None]) -> Markup | None:
    """Marks carry the rows' numbers, since whole names would cover each other."""
    figure, heading = next(iter(words.quality_figures(report).items()))
    scale = 100 if figure == "accuracy" else 1
    marks = [
        (row, Mark(across, scale * up, f"{row.name}: {heading} {words.quality_cell(row, figure)}", str(place)))
        for place, row in enumerate(report.rows, 1)
        if (across := cost(row)) and (up := words.quality_of(row, figure)) is not None
    ]
    if len(marks) < 2:
        return None
    heights, widths = [one.y for _, one in marks], [one.x for _, one in marks]
    y = (
        log_axis(heading, heights)
        if figure == "rel_l2"
        else linear_axis(heading + ", %" * (scale > 1), _padded(heights))
    )
    x = linear_axis(title, _padded(widths))
    marks = list(zip((row for row, _ in marks), _joined_labels([one for _, one in marks], x, y), strict=True))
    kinds: list[tuple[str, Shape, Callable[[SweepRow], bool]]] = [
        ("unbeaten", "dot", lambda row: row.unbeaten),
        ("beaten", "cross", lambda row: not row.unbeaten),
        ("recommended", "ring", lambda row: row.name == report.recommended),
    ]
    series = [
        Series(name, shape, [one if shape != "ring" else Mark(one.x, one.y) for row, one in marks if holds(row)])
        for name, shape, holds in kinds
    ]
    heading = f"{figure.capitalize() if figure in ('accuracy', 'metric') else 'Error'} against {subject}"
    return section(heading, chart([one for one in series if one.marks], x, y, height=230))


def _padded(values: list[float]) -> list[float]:
    """Leaves room for the labels."""
    margin = (max(values) - min(values)) / 15
    return [min(values) - margin, max(values) + margin]


def _joined_labels(marks: list[Mark], x: Axis, y: Axis) -> list[Mark]:
    """Marks whose labels would touch share one, at the rightmost."""
    clusters: list[list[Mark]] = []
    for one in sorted(marks, key=lambda one: one.x):
        near = [
            cluster
            for cluster in clusters
            if x.share(one.x) - x.share(cluster[-1].x) < _LABEL_WIDTH * len(cluster)
            and abs(y.share(cluster[-1].y) - y.share(one.y)) < _LABEL_HEIGHT
        ]
        clusters = [*(c for c in clusters if c not in near), [*(mark for c in near for mark in c), one]]
    labels = {cluster[-1]: ",".join(one.label for one in cluster) for cluster in clusters}
    return [replace(one, label=labels.get(one, "")) for one in marks]


def _audio(report: SweepReport) -> Iterator[Child]:
    room, samples = _MOST_AUDIO_BYTES, [clip.sample for clip in report.rows[0].clips]
    lacking: list[str] = []
    for sample in samples[:_MOST_SAMPLES]:
        rows: list[list[Child]] = []
        for row, clip in ((one, own) for one in report.rows for own in one.clips if own.sample == sample):
            sound = _read_wav(clip.path, room)
            room -= len(sound)
            source = f"data:audio/wav;base64,{base64.b64encode(sound).decode()}"
            player = tag("audio", controls=True, src=source, style="height:30px;vertical-align:middle")
            cells = words.clip_cells(clip, report.sample_rate or 1)[1:]
            rows.append(
                [tag("code", row.name), player if sound else tag("small", "no player", title=clip.path), *cells]
            )
            lacking += [] if sound else [clip.path]
        heading = tag("summary", f"Sample {sample}")
        yield tag("details", heading, table(["", "", *words.AUDIO_HEADINGS[1:]], rows), open=sample == samples[0])
    if lacking:
        yield remark(
            f"This page lacks {count(len(lacking), 'WAV file')}, such as {lacking[0]}. It holds up to "
            f"{_MOST_AUDIO_BYTES >> 20} MiB of those that are found from the folder where it is made."
        )
    if len(samples) > _MOST_SAMPLES:
        yield remark(f"The folder holds {count(len(samples) - _MOST_SAMPLES, 'more sample')}.")


def _read_wav(path: str, room: int) -> bytes:
    """Empty if the file is gone, too large or no WAV: a saved report may name any path."""
    try:
        if not Path(path).is_file() or Path(path).stat().st_size > room:
            return b""
        content = Path(path).read_bytes()
    except (OSError, ValueError):
        return b""
    return content if content[:4] + content[8:12] == b"RIFFWAVE" else b""

"""A sweep as Markdown."""

from reports.markdown.parts import bullets, code, commands, document, prose, table
from reports.sweep import SweepReport
from reports.wording.closeness import made_from
from reports.wording.sweep import (
    AUDIO_HEADINGS,
    AUDIO_KEY,
    Grid,
    clip_cells,
    cost_grid,
    error_grid,
    mark,
    next_steps,
    remarks,
    sweep_verdict,
)

_CLIPS_A_ROW = 6


def sweep_markdown(report: SweepReport) -> str:
    _, title, summary = sweep_verdict(report)
    clips = [
        [code(row.name), *clip_cells(clip, report.sample_rate or 1)]
        for row in report.rows[1:]
        for clip in row.clips[:_CLIPS_A_ROW]
    ]
    about = [
        "\n".join([f"- {code(row.name)}", *(f"  - {prose(line)}" for line in lines)])
        for row in report.rows
        if (lines := remarks(row))
    ]
    return document(
        f"## {title}",
        prose(summary),
        _table(report, cost_grid(report)),
        _table(report, error_grid(report)),
        f"{table(['', *AUDIO_HEADINGS], clips)}\n\n{AUDIO_KEY} At most {_CLIPS_A_ROW} samples a row." if clips else "",
        "\n".join(about),
        commands(next_steps(report)),
        bullets("Notes", report.notes),
        " · ".join(f"{label}: {code(text)}" for label, text in made_from(report.provenance)),
    )


def _table(report: SweepReport, grid: Grid) -> str:
    rows = [[prose(mark(report, row)), code(row.name), *cells] for row, cells in grid.rows]
    return f"{table(['', '', *grid.headings], rows, words=[0, 1])}\n\n{prose(grid.key)}" if rows else ""

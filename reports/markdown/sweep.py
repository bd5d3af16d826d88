"""A sweep as Markdown."""

from reports.markdown.parts import bullets, code, commands, document, prose, table
from reports.records.sweep import SweepReport
from reports.wording import sweep as words
from reports.wording.closeness import made_from

_CLIPS_A_ROW = 6


def sweep_markdown(report: SweepReport) -> str:
    _, title, summary = words.sweep_verdict(report)
    clips = [
        [code(row.name), *words.clip_cells(clip, report.sample_rate or 1)]
        for row in report.rows[1:]
        for clip in row.clips[:_CLIPS_A_ROW]
    ]
    about = [
        "\n".join([f"- {code(row.name)}", *(f"  - {prose(line)}" for line in lines)])
        for row in report.rows
        if (lines := words.remarks(row))
    ]
    return document(
        f"## {title}",
        prose(summary),
        _table(report, words.cost_grid(report)),
        _table(report, words.error_grid(report)),
        f"{table(['', *words.AUDIO_HEADINGS], clips)}\n\n{words.AUDIO_KEY} At most {_CLIPS_A_ROW} samples a row."
        if clips
        else "",
        "\n".join(about),
        commands(words.next_steps(report)),
        bullets("Notes", report.notes),
        " · ".join(f"{label}: {code(text)}" for label, text in made_from(report.provenance)),
    )


def _table(report: SweepReport, grid: words.Grid) -> str:
    rows = [[prose(words.mark(report, row)), code(row.name), *cells] for row, cells in grid.rows]
    return f"{table(['', '', *grid.headings], rows, words=[0, 1])}\n\n{prose(grid.key)}" if rows else ""

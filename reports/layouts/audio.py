"""A sweep's audio: a table for each sample, with players on a page."""

from pathlib import Path

from reports.document import Audio, Block, Column, Details, Inline, Name, Span, Table
from reports.layouts.parts import columns, more, quiet, section
from reports.records.sweep import Clip, SweepReport
from reports.text import count, error
from reports.view import View

SPECTRUM = "spectrum, dB"
_HEADINGS = ("model", "seconds", "length", "peak", "RMS", "rel-L2", "SNR, dB", SPECTRUM)
_CAPTION = (
    "Length is against FP32's, in frames. Only audio of equal length has a rel-L2 and an SNR. "
    "Spectrum is the distance between the two average spectra."
)
_MOST_BYTES = 24 << 20


def audio(report: SweepReport, view: View) -> Block:
    golden = report.rows[0].clips
    if not golden:
        return None
    shown = golden[: view.most(view.top, markdown=6)]
    room, lacking = _MOST_BYTES, []
    blocks: list[Block] = []
    for first in shown:
        clips = [(row.name, clip) for row in report.rows for clip in row.clips if clip.sample == first.sample]
        table = columns(_HEADINGS, [[Name(name), *_cells(clip, report.sample_rate or 1)] for name, clip in clips])
        if view.is_page:
            players: list[Inline] = []
            for _, clip in clips:
                sound = _read_wav(clip.path, room)
                room -= len(sound)
                players.append(Audio(sound) if sound else Span("no player", "quiet"))
                if not sound:
                    lacking.append(clip.path)
            table.insert(1, Column("", players))
        blocks.append(Details(f"Sample {first.sample}", [Table(table)], open=first is shown[0]))
    if lacking:
        blocks.append(
            quiet(
                f"This page lacks {count(len(lacking), 'WAV file')}, such as {lacking[0]}. It holds up to "
                f"{_MOST_BYTES >> 20} MiB of those that are found from the folder where it is made."
            )
        )
    where = quiet(f"{_CAPTION} The files are {golden[0].path} and on.")
    return section("Audio", *blocks, more(len(golden) - len(shown), "sample", view), where)


def _cells(clip: Clip, sample_rate: int) -> list[str]:
    difference = clip.length - clip.golden_length
    lacking = "NaN/∞" if clip.not_finite_count else "-"
    return [
        f"{clip.length / sample_rate:.2f}",
        f"{difference:+,}" if difference else "same",
        *(lacking if value is None else error(value) for value in (clip.peak, clip.rms, clip.rel_l2)),
        "exact" if clip.rel_l2 == 0 else lacking if clip.snr_db is None else f"{clip.snr_db:.1f}",
        lacking if clip.spectrum_db is None else f"{clip.spectrum_db:.1f}",
    ]


def _read_wav(path: str, room: int) -> bytes:
    """Empty if the file is gone, too large or no WAV: a saved report may name any path."""
    try:
        if not Path(path).is_file() or Path(path).stat().st_size > room:
            return b""
        content = Path(path).read_bytes()
    except (OSError, ValueError):
        return b""
    return content if content[:4] + content[8:12] == b"RIFFWAVE" else b""

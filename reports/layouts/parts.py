"""The pieces that several kinds of report are made of."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from reports.document import (
    Block,
    Bullets,
    Code,
    Column,
    Details,
    Document,
    Facts,
    Headline,
    Inline,
    More,
    Paragraph,
    Section,
    Span,
    Tone,
    Value,
)
from reports.measures import MEASURES
from reports.records.closeness import TASK_FIGURES, Closeness
from reports.records.measures import BROKEN, Comparison, ImpactMeasure, Missing, OutputReport, severity
from reports.records.provenance import Provenance
from reports.records.verdict import NextCommand
from reports.text import ABRIDGED, MEASURE_NAMES, MISSING_MARKS, MISSING_WORDS, count, figure
from reports.view import View

TOO_NOISY = 2  # A ratio of times that is only known within such a factor is not given.


def impact_caption(noun: str, measure: ImpactMeasure) -> str:
    return (
        f"Impact (sensitivity) is the {MEASURE_NAMES[measure]} at the outputs with only that {noun} in low precision."
    )


def document(headline: Headline, *blocks: Block, steps: Sequence[Block], view: View) -> Document:
    """`steps` are the commands to run next. Text ends with them, and a page has them beside its verdict."""
    title, commands = f"{headline.title}: {headline.subject}", section("", *steps)
    if view.is_page:
        return Document([replace(headline, blocks=[*headline.blocks, commands]), *blocks], title)
    return Document([headline, *blocks, commands], title)


def command_blocks(commands: Iterable[NextCommand]) -> list[Block]:
    return [Code([one.line], one.title) for one in commands]


def section(title: Inline, *blocks: Block, terse: bool = False) -> Section | None:
    """Nothing, if there is nothing in it."""
    return Section(title, blocks, terse=terse) if any(blocks) else None


def quiet(text: str) -> Paragraph | None:
    return Paragraph(text, "quiet") if text else None


def not_checked(gaps: Sequence[str], view: View) -> list[Paragraph]:
    return [Paragraph(with_lists(f"Not checked: {gap}", view), "warn") for gap in gaps]


def and_more(words: str, view: View) -> str:
    """Ends a list that is cut short. `words` are such as "3 more"."""
    return f"and {words}{' (--all lists them)' if view.is_brief else ''}"


def with_lists(text: str, view: View) -> Inline:
    """Returns a sentence with its abridged lists cut short, or with --all whole, or on a page ready to open."""
    if not view.is_page:
        is_whole = view.form == "terminal" and not view.is_brief
        return ABRIDGED.sub(lambda found: f", {found[2]}" if is_whole else f" {and_more(found[1], view)}", text)
    first, *others = ABRIDGED.split(text)
    parts: list[Inline] = [first]
    for words, rest, after in zip(others[::3], others[1::3], others[2::3], strict=True):
        parts += [" ", More(and_more(words, view), f"and {rest}"), after]
    return tuple(parts) if others else text


def more(left_out: int, noun: str, view: View) -> Paragraph | None:
    advice = "; --all lists them" if view.form == "terminal" else ""
    return quiet(f"And {count(left_out, f'more {noun}')}{advice}.") if left_out > 0 else None


def bullets(title: str, lines: Sequence[str], view: View, most: int | None = None, tone: Tone = "strong") -> Block:
    shown = [with_lists(line, view) for line in lines[: view.most(most, markdown=20)]]
    return Section(title, [Bullets(shown), more(len(lines) - len(shown), "line", view)], tone) if lines else None


def folded(blocks: Sequence[Block], shown: int, noun: str, view: View) -> list[Block]:
    """A page puts all but the first behind a click."""
    if not view.is_page or len(blocks) <= shown:
        return list(blocks)
    return [*blocks[:shown], Details(Span(count(len(blocks) - shown, f"more {noun}"), "quiet"), blocks[shown:])]


def columns(headings: Sequence[str], rows: Sequence[Sequence[Inline]], words: int = 1) -> list[Column]:
    """From rows whose first `words` cells hold text, and the others numbers."""
    return [Column(heading, [row[at] for row in rows], words=at < words) for at, heading in enumerate(headings)]


def cell(value: float | None, missing: Missing | None, metric: str = "rel_l2") -> Value:
    """A value of this metric, or the mark that says why there is none. A broken one sorts as the worst."""
    if value is None and missing in BROKEN:
        return Value(MISSING_MARKS[missing], -math.inf if MEASURES[metric].sign == ">=" else math.inf, "bad")
    if value is None:
        return Value(MISSING_MARKS[missing or "not_measured"])
    return Value(figure(value, metric), value)


def metric_cell(comparison: Comparison | None, metric: str) -> Value:
    if comparison is None:
        return cell(None, None)
    if metric == "sqnr_db" and comparison.sqnr_db is None and comparison.rel_l2 == 0:
        return Value("exact", math.inf)
    found = cell(getattr(comparison, metric), comparison.why_missing(metric), metric)
    return Value(found.text, severity(comparison), found.tone) if metric == "rel_l2" else found


def task_metrics(rows: Sequence[OutputReport | Closeness]) -> list[str]:
    """Returns those that any of the rows has. A measure of answers comes before one of errors."""
    found = (name for name in TASK_FIGURES if any(getattr(row, name) is not None for row in rows))
    return sorted(found, key=lambda name: MEASURES[name].range not in ("share", "rate"))


def metric_column(metric: str, cells: Sequence[Value], group: str = "", optional: bool = False) -> Column:
    return Column(MEASURES[metric].label, cells, group=group, rising=MEASURES[metric].sign == ">=", optional=optional)


def legend(shown: Iterable[Column]) -> str:
    """What the marks in these columns stand for."""
    used = {value.text for column in shown for value in column.cells if isinstance(value, Value)}
    return " ".join(f'"{mark}": {MISSING_WORDS[why]}.' for why, mark in MISSING_MARKS.items() if mark in used)


def sentences(*parts: str) -> str:
    return " ".join(filter(None, parts))


def subject_of(made: Provenance) -> str:
    return f"{made.model} → {made.target or made.recipe}"


def made_from(made: Provenance, view: View) -> Block:
    versions = ", ".join(f"{name} {version}" for name, version in made.versions.items())
    entries = [
        ("Model" if made.data else "Suite", made.model),
        ("Target", made.target),
        ("Recipe", made.recipe),
        ("Data", made.data),
        ("Runtime", made.runtime),
        ("CPU", made.cpu),
        ("Versions", versions),
    ]
    if view.is_brief:
        subject = subject_of(made) if made.target else made.model
        entries = [("Model" if made.data else "Suite", subject + (f", on {made.data}" if made.data else ""))]
        entries += [("Recipe", made.recipe), ("Runtime", made.runtime)]
    return section("Made from", Facts([(label, Span(text, "quiet")) for label, text in entries if text]), terse=True)

"""A document as the lines of a terminal."""

from collections.abc import Iterable, Iterator, Sequence

from rich.text import Text

from reports.document import (
    Block,
    Bullets,
    Card,
    Code,
    Column,
    Details,
    Document,
    Facts,
    Headline,
    Histogram,
    Inline,
    Paragraph,
    Section,
    Span,
    Table,
    Units,
    plain,
)
from reports.names import shorten
from reports.records.measures import Bin
from reports.render.terminal_table import table_lines
from reports.render.terminal_text import indented, styled, wrapped
from reports.text import count, number, percent

_BAR = 30
_HISTOGRAM_ROWS = 20


def lines_of(document: Document, width: int) -> list[Text]:
    return _spaced(_draw(block, width) for block in document.blocks)


def _spaced(parts: Iterable[Iterable[Text]]) -> list[Text]:
    """The parts that have lines, with an empty line between them."""
    return [line for part in map(list, parts) if part for line in (Text(), *part)][1:]


def _stacked(blocks: Sequence[Block], width: int) -> list[Text]:
    lines: list[Text] = []
    for block in blocks:
        if lines and isinstance(block, Card | Details | Section):
            lines.append(Text())
        lines += _draw(block, width)
    return lines


def _draw(block: Block, width: int) -> Iterator[Text]:
    match block:
        case Paragraph():
            yield from wrapped(styled(block.text, block.tone), width)
        case Bullets():
            yield from _labelled([("•", item) for item in block.items], width, gap=1)
        case Facts():
            yield from _labelled(block.entries, width, gap=2)
        case Code():
            yield from wrapped(styled(block.title, "strong"), width)
            yield from (styled(f"  {line}") for line in block.lines)
        case Table():
            yield from table_lines(block, width)
            yield from wrapped(styled(block.caption, "quiet"), width)
        case Histogram():
            yield from _histogram(block.bins, width)
        case Headline():
            title = styled(Span(block.title.upper(), block.level), "strong")
            first = [*wrapped(title + styled(f"  {block.summary}"), width), *_stacked(block.lines, width)]
            yield from _spaced([first, *(_draw(inner, width) for inner in block.blocks)])
        case Section():
            if not block.terse:
                yield from wrapped(styled(block.title, block.tone, bold=True), width)
            yield from _stacked(block.blocks, width)
        case Card():
            yield from wrapped(styled(block.title, "strong"), width)
            yield from indented(_stacked([Paragraph(" · ".join(block.tags), "warn"), *block.blocks], width - 3), 3)
        case Details():
            yield from _draw(Card(block.summary, block.blocks), width)


def _labelled(entries: Sequence[tuple[Inline, Inline]], width: int, gap: int) -> Iterator[Text]:
    """Labels on the left, and text that wraps beside them."""
    margin = max((len(plain(label)) for label, _ in entries), default=0) + gap
    for label, content in entries:
        lead = styled(label, "quiet" if isinstance(label, str) else "")
        for line in _beside(content, max(width - margin, 10)) or [Text()]:
            lead.pad_right(margin - lead.cell_len)
            yield lead + line
            lead = Text()


def _beside(content: Inline, width: int) -> list[Text]:
    """Units go on one line if they fit, or else one a line."""
    if not isinstance(content, Units) or styled(content).cell_len <= width:
        return wrapped(styled(content), width)
    lines = [styled(Units([label])) for label in shorten(content.names, width).values()]
    if content.left_out:
        lines.append(styled(f"and {count(content.left_out, 'more unit')}", "quiet"))
    return [part for line in lines for part in wrapped(line, width)]


def _histogram(every: Sequence[Bin], width: int) -> Iterator[Text]:
    bins = _fewer([entry for entry in every if entry.count > 0])
    if not bins:
        return
    most, total, longest = max(entry.count for entry in bins), sum(entry.count for entry in bins), min(_BAR, width // 3)
    columns = [
        Column("from", [number(entry.low) for entry in bins]),
        Column("to", [number(entry.high) for entry in bins]),
        Column("share", [percent(entry.count / total) for entry in bins]),
        Column("", ["█" * round(longest * entry.count / most) or "▏" for entry in bins], words=True),
    ]
    yield from table_lines(Table(columns), width)


def _fewer(bins: list[Bin]) -> list[Bin]:
    """Joins the thinnest neighbouring octaves. Zero, the two signs and far outliers stay apart."""
    while len(bins) > _HISTOGRAM_ROWS:
        touching = [
            index
            for index in range(len(bins) - 1)
            if bins[index].low * bins[index + 1].high > 0
            and (bins[index].high == bins[index + 1].low or abs(bins[index].high) < 1)
        ]
        if not touching:
            break
        index = min(touching, key=lambda index: bins[index].count + bins[index + 1].count)
        left, right = bins[index : index + 2]
        bins[index : index + 2] = [Bin(left.low, right.high, left.count + right.count)]
    return bins

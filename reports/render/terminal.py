"""A document as the lines of a terminal."""

from collections.abc import Iterable, Iterator, Sequence

from rich.text import Text

from reports import document as doc
from reports.names import shorten
from reports.records.measures import Bin
from reports.render.terminal_table import table_lines
from reports.render.terminal_text import indented, styled, wrapped
from reports.text import number, percent

_BAR = 30
_HISTOGRAM_ROWS = 20


def lines_of(document: doc.Document, width: int) -> list[Text]:
    return _spaced(_draw(block, width) for block in document.blocks)


def _spaced(parts: Iterable[Iterable[Text]]) -> list[Text]:
    """The parts that have lines, with an empty line between them."""
    return [line for part in map(list, parts) if part for line in (Text(), *part)][1:]


def _stacked(blocks: Sequence[doc.Block], width: int) -> list[Text]:
    lines: list[Text] = []
    for block in blocks:
        if lines and isinstance(block, doc.Card | doc.Details | doc.Section):
            lines.append(Text())
        lines += _draw(block, width)
    return lines


def _draw(block: doc.Block, width: int) -> Iterator[Text]:
    match block:
        case doc.Paragraph():
            yield from wrapped(styled(block.text, block.tone), width)
        case doc.Bullets():
            yield from _labelled([("•", item) for item in block.items], width, gap=1)
        case doc.Facts():
            yield from _labelled(block.entries, width, gap=2)
        case doc.Code():
            yield from wrapped(styled(block.title, "strong"), width)
            yield from (styled(f"  {line}") for line in block.lines)
        case doc.Table():
            yield from table_lines(block, width)
            yield from wrapped(styled(block.caption, "quiet"), width)
        case doc.HistogramChart():
            yield from _histogram(block.bins, width)
        case doc.Headline():
            title = styled(doc.Span(block.title.upper(), block.level), "strong")
            first = [*wrapped(title + styled(f"  {block.summary}"), width), *_stacked(block.lines, width)]
            yield from _spaced([first, *(_draw(inner, width) for inner in block.blocks)])
        case doc.Section():
            if not block.terse:
                yield from wrapped(styled(block.title, block.tone, bold=True), width)
            yield from _stacked(block.blocks, width)
        case doc.Card():
            yield from wrapped(styled(block.title, "strong"), width)
            yield from indented(_stacked([doc.Paragraph(" · ".join(block.tags), "warn"), *block.blocks], width - 3), 3)
        case doc.Details():
            yield from _draw(doc.Card(block.summary, block.blocks), width)


def _labelled(entries: Sequence[tuple[doc.Inline, doc.Inline]], width: int, gap: int) -> Iterator[Text]:
    """Labels on the left, and text that wraps beside them."""
    margin = max((len(doc.plain(label)) for label, _ in entries), default=0) + gap
    for label, content in entries:
        lead = styled(label, "quiet" if isinstance(label, str) else "")
        for line in _beside(content, max(width - margin, 10)) or [Text()]:
            lead.pad_right(margin - lead.cell_len)
            yield lead + line
            lead = Text()


def _beside(content: doc.Inline, width: int) -> list[Text]:
    """Units go on one line if they fit, or else one a line."""
    if not isinstance(content, doc.Units) or styled(content).cell_len <= width:
        return wrapped(styled(content), width)
    lines = [styled(doc.Units([label])) for label in shorten(content.names, width).values()]
    lines.append(styled(content.more, "quiet"))
    return [part for line in lines for part in wrapped(line, width)]


def _histogram(every: Sequence[Bin], width: int) -> Iterator[Text]:
    bins = _fewer([entry for entry in every if entry.count > 0])
    if not bins:
        return
    most, total, longest = max(entry.count for entry in bins), sum(entry.count for entry in bins), min(_BAR, width // 3)
    columns = [
        doc.Column("from", [number(entry.low) for entry in bins]),
        doc.Column("to", [number(entry.high) for entry in bins]),
        doc.Column("share", [percent(entry.count / total) for entry in bins]),
        doc.Column("", ["█" * round(longest * entry.count / most) or "▏" for entry in bins], words=True),
    ]
    yield from table_lines(doc.Table(columns), width)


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

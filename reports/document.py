"""What a report says, as blocks that every renderer can draw. All text in them is plain, and renderers escape it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from reports.records.examples import Answer
from reports.records.measures import Bin

Level = Literal["good", "warn", "bad"]
Tone = Literal["", "quiet", "strong", "tag", "whole", Level]  # A page does not break a line inside "whole".
Shape = Literal["dot", "ring", "cross", "line", "stem"]
Fate = Literal["held", "zero", "outside"]


@dataclass(frozen=True)
class Span:
    text: str
    tone: Tone = ""


@dataclass(frozen=True)
class Name:
    """A name or a path of the user's. A unit's may be shortened, and opens its panel on a page."""

    text: str
    tone: Tone = ""
    unit: bool = False


@dataclass(frozen=True)
class Value:
    """A number that is already written out."""

    text: str
    order: float | None = None  # what a page sorts it by; None sorts last
    tone: Tone = ""
    bar: float | None = None  # from 0 to 1: the length of a bar beside it on a page


@dataclass(frozen=True)
class Units:
    names: Sequence[str]
    more: str = ""  # what is said of those that text leaves out


@dataclass(frozen=True)
class Audio:
    """A player, on a page only."""

    wav: bytes


@dataclass(frozen=True)
class More:
    """The rest of a list, which a page shows in place of the text after a click on that."""

    text: str
    rest: "Inline"


Inline: TypeAlias = "str | Span | Name | Value | Units | Audio | More | tuple[Inline, ...]"


@dataclass(frozen=True)
class Paragraph:
    text: Inline
    tone: Tone = ""


@dataclass(frozen=True)
class Bullets:
    items: Sequence[Inline]


@dataclass(frozen=True)
class Facts:
    """Labels, each with its text."""

    entries: Sequence[tuple[Inline, Inline]]


@dataclass(frozen=True)
class Code:
    """Text to paste, such as a command. Its lines are never wrapped."""

    lines: Sequence[str]
    title: str = ""


@dataclass(frozen=True)
class Column:
    heading: str
    cells: Sequence[Inline]
    words: bool = False  # it holds text, which aligns left and may wrap
    group: str = ""  # a heading above it, shared with its neighbours
    rising: bool = False  # a first click sorts it from small to large
    optional: bool = False  # a terminal shows it only where there is room
    units: Sequence[str] = ()  # for a column of units: all that a shortened name must differ from
    brief: Sequence[str] = ()  # cells to use where even shortened names have no room


@dataclass(frozen=True)
class Table:
    columns: Sequence[Column]
    caption: Inline = ""
    remarks: Sequence[Inline] = ()  # one for each row, or none at all
    keywords: Sequence[str] = ()  # likewise: what else a page's filter finds the row by
    long: bool = False  # a page gives it a filter, and shows its rows in portions

    @property
    def length(self) -> int:
        return len(self.columns[0].cells)


@dataclass(frozen=True)
class Mark:
    x: float
    y: float  # infinity is drawn above the plot, as a triangle
    title: str = ""  # shown under the pointer
    label: str = ""  # written beside it
    unit: str | None = None  # whose panel it opens


@dataclass(frozen=True)
class Series:
    name: str
    shape: Shape
    marks: Sequence[Mark]


@dataclass(frozen=True)
class Chart:
    """On a page only."""

    series: Sequence[Series]
    x_title: str
    y_title: str
    log: bool = True  # of the y axis
    x_range: tuple[int, int] | None = None  # for an x axis that counts
    level: tuple[str, float] | None = None  # a labelled horizontal line


@dataclass(frozen=True)
class HistogramChart:
    bins: Sequence[Bin]
    format: str | None = None
    grid: Sequence[tuple[Fate, int | None]] = ()  # for each bin, what the format does to it and its levels in it


@dataclass(frozen=True)
class Pictures:
    """One image, with each titled answer drawn on it. On a page only."""

    image: str | None  # a PNG in base64
    aspect: float  # its height over its width
    answers: Sequence[tuple[str, Answer]]


@dataclass(frozen=True)
class Headline:
    """The verdict. A page draws it as one card with its lines and its blocks."""

    level: Level
    title: str
    summary: str
    subject: str = ""  # what it is about; a terminal leaves that to the facts at the end
    lines: "Sequence[Block]" = ()
    blocks: "Sequence[Block]" = ()


@dataclass(frozen=True)
class Section:
    title: Inline
    blocks: "Sequence[Block]"
    tone: Tone = "strong"
    terse: bool = False  # a terminal does without the title


@dataclass(frozen=True)
class Card:
    """One of several things of a kind, such as a finding."""

    title: Inline
    blocks: "Sequence[Block]"
    tags: Sequence[str] = ()


@dataclass(frozen=True)
class Details:
    """A page shows the blocks after a click on the summary."""

    summary: Inline
    blocks: "Sequence[Block]"
    open: bool = False


# None is a block that a report turned out not to need.
Block: TypeAlias = (
    Paragraph
    | Bullets
    | Facts
    | Code
    | Table
    | Chart
    | HistogramChart
    | Pictures
    | Headline
    | Section
    | Card
    | Details
    | None
)


@dataclass(frozen=True)
class Document:
    blocks: Sequence[Block]
    title: str = ""
    panels: Mapping[str, Iterable[Block]] = field(default_factory=dict)  # by unit, for a page


def plain(inline: Inline) -> str:
    """The words alone."""
    match inline:
        case str():
            return inline
        case tuple():
            return "".join(map(plain, inline))
        case Units():
            return ", ".join(inline.names) + (f" {inline.more}" if inline.more else "")
        case Audio():
            return ""
    return inline.text

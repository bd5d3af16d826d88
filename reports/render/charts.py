"""Charts as inline SVG. Series differ in shape as well as in colour."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from reports.document import Chart, Mark, Series, Shape
from reports.render.markup import Markup, tag
from reports.text import number

# A chart is drawn at both widths, and the style shows one: scaled down, its text would be too small to read.
_WIDTHS, _HEIGHT = {"wide": 1040, "narrow": 400}, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 16, 24, 40
_FLOOR = _HEIGHT - _BOTTOM
_DECADES = 7
_ARROW = " →"
_LETTER, _LINE = 7, 11  # of a label
_NUMBER = 3  # labels up to this long are joined where they would touch
# A series is one path, however long. Only this many of its marks, the highest, can be clicked.
_CLICKABLE = 400

# Each starts at its point, and is scaled by the chart's mark size.
_OUTLINES = {
    "dot": "m-{r} 0a{r} {r} 0 1 0 {d} 0a{r} {r} 0 1 0-{d} 0",
    "cross": "m-{r} -{r}l{d} {d}m0 -{d}l-{d} {d}",
}


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: Sequence[float]
    log: bool = False

    def share(self, value: float) -> float:
        """Where a value lies from 0 to 1. One outside the axis sits at its end."""
        value = min(max(value, self.low), self.high)
        if self.log:
            return (math.log10(value) - math.log10(self.low)) / (math.log10(self.high) - math.log10(self.low))
        return (value - self.low) / (self.high - self.low)


def linear_axis(title: str, values: Sequence[float], least_step: float = 0) -> Axis:
    finite = [value for value in values if math.isfinite(value)]
    low, high = min(finite, default=0), max(finite, default=1)
    if high - low <= 1e-9 * abs(high):
        low, high = low - (abs(low) or 1) / 2, high + (abs(high) or 1) / 2
    span = high - low
    decade = 10 ** math.floor(math.log10(span / 8))
    step = max(next(decade * factor for factor in (1, 2, 5, 10) if span / (decade * factor) <= 8), least_step)
    if not least_step:  # the axis reaches a tick at either end, so that every mark lies between two
        low, high = math.floor(low / step) * step, math.ceil(high / step) * step
    ticks = [index * step for index in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]
    return Axis(title, low - span / 25, high + span / 25, ticks)


def log_axis(title: str, values: Sequence[float]) -> Axis:
    """Whole decades. A few huge values widen it; tiny ones sit on its floor."""
    exponents = [min(max(math.log10(value), -30), 30) for value in values if 0 < value < math.inf]
    high = math.ceil(max(exponents, default=0))
    within = [exponent for exponent in exponents if exponent >= min(high, 0) - _DECADES]
    low = min(math.floor(min(within, default=-1)), high - 1)
    ticks = [10.0**exponent for exponent in range(low, high + 1, math.ceil((high - low) / 8))]
    return Axis(title, 10.0**low, 10.0**high, ticks, log=True)


def chart(spec: Chart, keys: Mapping[str, int]) -> Markup:
    """`keys` has the number of each unit's panel."""
    series, level = spec.series, spec.level
    marks = [mark for one in series for mark in one.marks]
    heights = [mark.y for mark in marks] + ([level[1]] if level else [])
    x = linear_axis(spec.x_title, spec.x_range or [mark.x for mark in marks], least_step=1 if spec.x_range else 0)
    y = log_axis(spec.y_title, heights) if spec.log else linear_axis(spec.y_title, heights)
    key = [_key(index, one) for index, one in enumerate(series)] if len(series) > 1 else []
    if level:
        key.append(tag("span", tag("svg", tag("path", d="M0 7H20", class_="level"), viewBox="0 0 20 14"), level[0]))
    if any(not math.isfinite(mark.y) for mark in marks):
        key.append(tag("span", tag("b", "▲ ", class_="alarm"), "NaN, infinity or a changed shape"))
    pictures = (_picture(spec, _Frame(x, y, width), keys, kind) for kind, width in _WIDTHS.items())
    return tag("figure", tag("figcaption", key) if key else None, pictures)


@dataclass(frozen=True)
class _Frame:
    x: Axis
    y: Axis
    width: int

    def across(self, value: float) -> float:
        return round(_LEFT + self.x.share(value) * (self.width - _LEFT - _RIGHT), 1)

    def down(self, value: float) -> float:
        return round(_FLOOR - self.y.share(value) * (_FLOOR - _TOP), 1) if math.isfinite(value) else _TOP - 10


def _picture(spec: Chart, frame: _Frame, keys: Mapping[str, int], kind: str) -> Markup:
    level = f"M{_LEFT} {frame.down(spec.level[1])}H{frame.width - _RIGHT}" if spec.level else None
    return tag(
        "svg",
        _grid(frame),
        (tag("g", _marks(one, frame, keys), class_=f"series s{at} {one.shape}") for at, one in enumerate(spec.series)),
        tag("path", d=level, class_="level") if level else None,
        _labels([mark for one in spec.series for mark in one.marks], frame),
        viewBox=f"0 0 {frame.width} {_HEIGHT}",
        role="group",
        aria_label=f"{frame.y.title} against {frame.x.title}",
        class_=f"chart {kind}",
    )


def _grid(frame: _Frame) -> Iterator[Markup]:
    for tick in frame.y.ticks:
        yield tag("path", d=f"M{_LEFT} {frame.down(tick)}H{frame.width - _RIGHT}", class_="grid")
        floor = "≤" if frame.y.log and tick == frame.y.low else ""
        yield tag("text", floor + number(tick), x=_LEFT - 6, y=frame.down(tick) + 4, text_anchor="end")
    for tick in frame.x.ticks:
        yield tag("text", number(tick), x=frame.across(tick), y=_FLOOR + 17, text_anchor="middle")
    yield tag("text", frame.x.title, x=(frame.width + _LEFT) / 2, y=_HEIGHT - 5, text_anchor="middle")
    yield tag("text", frame.y.title, x=0, y=11)


def _outline(shape: Shape, x: float, y: float, floor: float, radius: float) -> str:
    radius = round(radius * (1.5 if shape == "ring" else 1), 1)
    outline = _OUTLINES["cross" if shape == "cross" else "dot"].format(r=radius, d=2 * radius)
    return (f"M{x} {floor}V{y}" if shape == "stem" else f"M{x} {y}") + outline


def _marks(series: Series, frame: _Frame, keys: Mapping[str, int]) -> Iterator[Markup]:
    radius = 2.6 if len(series.marks) <= _CLICKABLE else 1.2
    placed = [(mark, frame.across(mark.x), frame.down(mark.y)) for mark in series.marks]
    finite = [(x, y) for mark, x, y in placed if math.isfinite(mark.y)]
    if series.shape == "line":
        # Values under the axis would make a comb of the line, so they are dots on the floor.
        line = "L".join(f"{x} {y}" for mark, x, y in placed if frame.y.low <= mark.y < math.inf)
        dots = "".join(f"M{x} {y}h.1" for mark, x, y in placed if mark.y < frame.y.low)
        yield tag("path", d=(line and f"M{line}h.1") + dots)
    else:
        yield tag("path", d="".join(_outline(series.shape, x, y, _FLOOR, radius) for x, y in finite))
    alarms = "".join(f"M{x} {y - 5}l5 9h-10z" for mark, x, y in placed if not math.isfinite(mark.y))
    if alarms:
        yield tag("path", d=alarms, class_="alarm")
    for mark, x, y in sorted(placed, key=lambda entry: entry[2])[:_CLICKABLE]:
        if mark.title:
            key = None if mark.unit is None else keys.get(mark.unit)
            stop = 0 if mark.label and key is not None else None  # the table reaches the others by keyboard
            yield tag("circle", tag("title", mark.title), cx=x, cy=y, r=5, data_key=key, tabindex=stop, class_="spot")


def _clear_place(mark: Mark, tops: Sequence[tuple[float, float]], frame: _Frame) -> tuple[str, float, float]:
    """Returns a name's text and place: beside its mark, on the side where it needs least lifting to cover no other."""
    x, y, length = frame.across(mark.x), frame.down(mark.y) + 2, _LETTER * len(mark.label)
    sides = [(mark.label, x + 6)] if x + 6 + length <= frame.width else []
    # A long label on the left passes other marks, so it points at its own.
    if (left := x - 6 - _LETTER * len(pointing := mark.label + _ARROW)) >= 0:
        sides.append((pointing, round(left, 1)))
    if not sides:  # it fits on neither side, so it goes above
        sides, y = [(mark.label, max(frame.width - length, 0))], y - _LINE - 2

    def lifted(text: str, left: float) -> tuple[str, float, float]:
        under = (top - 6 for at, top in tops if left - 3 <= at <= left + _LETTER * len(text) and at != x)
        return text, left, min([y, *under])

    text, left, height = max((lifted(*side) for side in sides), key=lambda place: place[2])
    return text, left, max(height, _LINE)


def _touched(written: Mapping[tuple[float, float], list[str]], x: float, y: float, length: float) -> list[list[str]]:
    return [
        texts
        for (left, top), texts in written.items()
        if abs(y - top) <= _LINE and x - _LETTER * len(",".join(texts)) - 2 <= left <= x + length + 2
    ]


def _labels(marks: Sequence[Mark], frame: _Frame) -> Iterator[Markup]:
    """Names are placed first, from the top. A number that would touch another joins it, and else is left out."""
    names = sorted((mark for mark in marks if len(mark.label) > _NUMBER), key=lambda mark: -mark.y)
    numbers = sorted((mark for mark in marks if 0 < len(mark.label) <= _NUMBER), key=lambda mark: mark.x)
    tops = [(frame.across(mark.x), frame.down(mark.y)) for mark in marks]
    written: dict[tuple[float, float], list[str]] = {}
    for mark in (*names, *numbers[:_CLICKABLE]):
        length, x, y = _LETTER * len(mark.label), frame.across(mark.x) + 6, frame.down(mark.y) + 2
        text, own_height = mark.label, y
        if len(text) > _NUMBER:
            text, x, y = _clear_place(mark, tops, frame)
        elif x + length > frame.width:
            x = round(x - length - 12, 1)
        # A name that would touch another moves up, or else down, by whole lines.
        heights = [y + lines * (_LINE + 1) for lines in ((0, -1, -2, -3, 1, 2) if len(text) > _NUMBER else (0,))]
        y = next((one for one in heights if one >= _LINE and not _touched(written, x, one, length)), y)
        touched = _touched(written, x, y, length)
        if not touched:
            written[x, y] = [text]
            if own_height - y > _LINE / 2:
                yield tag("path", d=f"M{frame.across(mark.x)} {own_height - 6}V{y - 6}", class_="leader")
        elif max(len(mark.label), len(touched[0][0])) <= _NUMBER and mark.label not in touched[0]:
            touched[0].append(mark.label)
    for (x, y), texts in written.items():
        # A text's width is only estimated, so an arrow is placed by its tip.
        text = ",".join(texts)
        place = {"x": round(x + _LETTER * len(text), 1), "text_anchor": "end"} if text.endswith(_ARROW) else {"x": x}
        yield tag("text", text, y=y, class_="label", **place)


def _key(index: int, series: Series) -> Markup:
    outline = "M0 7H20" if series.shape == "line" else _outline(series.shape, 10, 7, 14, 3)
    sample = tag("svg", tag("path", d=outline), viewBox="0 0 20 14", class_=f"series s{index} {series.shape}")
    return tag("span", sample, series.name)

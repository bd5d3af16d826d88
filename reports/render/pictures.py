"""One image with each side's boxes, points or mask on it, as SVG."""

import zlib
from collections.abc import Iterator, Sequence

from reports import document as doc
from reports.records.examples import Answer, Marking
from reports.render.markup import Child, Markup, tag

_WIDTH = 300
_LETTER, _LINE = 6, 12  # of a label
_MOST_LABELS = 4  # more would cover the image


def pictures(block: doc.Pictures) -> Markup:
    """The image is stored once, and the other side refers to it."""
    height, key = _WIDTH * block.aspect, f"image-{zlib.crc32((block.image or '').encode()):x}"

    def png(data: str | None, **attributes: str) -> Child:
        if data is None:
            return None
        href = f"data:image/png;base64,{data}"
        return tag("image", href=href, width=_WIDTH, height=height, preserveAspectRatio="none", **attributes)

    def side(title: str, answer: Answer, is_first: bool) -> Markup:
        image = png(block.image, id=key) if is_first else tag("use", href=f"#{key}") if block.image else None
        ordered = sorted(answer.markings, key=lambda one: not one.is_changed)  # those that changed lie on top
        shapes = (_marking(one, height) for one in reversed(ordered))
        drawn = png(answer.overlay, class_="mask"), shapes, _labels(ordered[:_MOST_LABELS], height)
        svg = tag("svg", image, drawn, viewBox=f"0 0 {_WIDTH} {height:.6g}", role="img", aria_label=title)
        return tag("figure", svg, tag("figcaption", title))

    is_drawn_on = any(answer.markings or answer.overlay for _, answer in block.answers)
    sides = block.answers if is_drawn_on else [("input", Answer())]
    return tag("div", (side(*one, not at) for at, one in enumerate(sides)), class_="pictures")


def _marking(marking: Marking, height: float) -> Markup:
    x, y = _WIDTH * marking.left, height * marking.top
    across, down = _WIDTH * marking.right - x, height * marking.bottom - y
    if across > 0 or down > 0:
        shape = tag("rect", x=x, y=y, width=max(across, 0), height=max(down, 0))
    else:
        shape = tag("circle", cx=x, cy=y, r=4)
    return tag("g", tag("title", marking.label), shape, class_="changed" if marking.is_changed else "kept")


def _labels(markings: Sequence[Marking], height: float) -> Iterator[Markup]:
    """A label that would cover another moves down a line."""
    placed: list[tuple[float, float, float]] = []
    for marking in markings:
        length = _LETTER * len(marking.label)
        x, y = (
            min(max(_WIDTH * marking.left, 0) + 2, _WIDTH - length),
            min(max(height * marking.top - 4, _LINE), height),
        )
        while any(abs(y - top) < _LINE and left < x + length and x < right for left, right, top in placed):
            y += _LINE
        placed.append((x, x + length, y))
        yield tag("text", marking.label, x=x, y=y)

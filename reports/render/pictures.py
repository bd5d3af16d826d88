"""One image with each side's boxes, points or mask on it, as SVG."""

import zlib
from collections.abc import Iterator, Sequence

from reports import document as doc
from reports.records.examples import Answer, Marking
from reports.render.markup import Child, Markup, tag

_WIDTH = 300
# By the screen's width: the size of a label's letters, and how many labels leave the image in view.
_LABELS = {"wide": (11, 4), "narrow": (19, 2)}
_LETTER, _CAPITAL, _LINE = 0.55, 0.7, 1.1  # of that size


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
        labels = (
            tag("g", _labels(_labelled(ordered, most), height, size), class_=screen, font_size=size)
            for screen, (size, most) in _LABELS.items()
        )
        drawn = png(answer.overlay, class_="mask"), shapes, labels
        svg = tag("svg", image, drawn, viewBox=f"0 0 {_WIDTH} {height:.6g}", role="img", aria_label=title)
        return tag("figure", svg, tag("figcaption", title))

    is_drawn_on = any(answer.markings or answer.overlay for _, answer in block.answers)
    sides = block.answers if is_drawn_on else [("input", Answer())]
    return tag("div", (side(*one, not at) for at, one in enumerate(sides)), class_="pictures")


def _marking(marking: Marking, height: float) -> Markup:
    """Places are rounded to less than a pixel, since a crowded page has thousands."""
    x, y = round(_WIDTH * marking.left, 1), round(height * marking.top, 1)
    across, down = (round(max(size, 0), 1) for size in (_WIDTH * marking.right - x, height * marking.bottom - y))
    title, style = tag("title", marking.label), "changed" if marking.is_changed else "kept"
    if marking.right > marking.left or marking.bottom > marking.top:
        return tag("rect", title, x=x, y=y, width=across, height=down, class_=style)
    return tag("circle", title, cx=x, cy=y, r=4, class_=style)


def _labelled(markings: Sequence[Marking], most: int) -> Sequence[Marking]:
    """A point's label is only its number, so twice as many have room."""
    return markings[: 2 * most if all(one.left == one.right for one in markings) else most]


def _labels(markings: Sequence[Marking], height: float, size: int) -> Iterator[Markup]:
    """A label that would cover another moves down a line."""
    placed: list[tuple[float, float, float]] = []
    line = _LINE * size
    for marking in markings:
        length = min(size * sum(_CAPITAL if char.isupper() else _LETTER for char in marking.label), _WIDTH - 4)
        x, y = (
            max(min(_WIDTH * marking.left + 2, _WIDTH - length - 2), 2),
            min(max(height * marking.top - 4, line), height),
        )
        while any(abs(y - top) < line and left < x + length and x < right for left, right, top in placed):
            y += line
        placed.append((x, x + length, y))
        # Fonts differ in width, so a label near the edge is held to the length that was planned for it.
        fitted = length if x + 1.25 * length > _WIDTH else None
        yield tag("text", marking.label, x=x, y=y, textLength=fitted, lengthAdjust=fitted and "spacingAndGlyphs")

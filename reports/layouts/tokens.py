"""A language model's sections: sensitivity by layer and projection, the worst tokens, and massive activations."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from reports.document import Block, Column, Facts, Inline, Name, Span, Table, Value
from reports.layouts.parts import cell, folded, more, quiet, section
from reports.layouts.ranking import impact_cell
from reports.records.tokens import Continuation, Generation
from reports.records.trace import TraceReport, UnitReport
from reports.text import MEASURE_NAMES, count, error, number
from reports.view import View

_IN_A_LAYER = re.compile(r"(.*?[./])(\d+)[./](.+)")
_SHADES = "·░▒▓█"
_SHADE_STEP = 3  # each shade stands for so many times the impact of the one before
_MOST_PROJECTIONS, _WIDEST = 12, 64
_CONTEXT = 44
_PARTING = "‖"
_ENDINGS = {"stop": "", "length": " …", "loop": " … (repeats)"}
_TEXT_IS_PRIVATE = "Their text is saved only with --examples N."
_FAULTS = {"loops": "repeats itself", "does_not_stop": "does not stop"}

Grid = Mapping[str, Mapping[int, UnitReport]]  # by projection and layer
TOKEN_IDS = (
    "The numbers in brackets are token ids. To see words, give text as --data, "
    "with --processor if the model has no tokenizer."
)


def _grid(units: Sequence[UnitReport]) -> Grid:
    """The stack with most impact, and in it the projections with most, in execution order."""
    stacks: dict[str, dict[str, dict[int, UnitReport]]] = defaultdict(lambda: defaultdict(dict))
    for unit in units:
        if (match := _IN_A_LAYER.fullmatch(unit.name)) and unit.impact != 0 and unit.impact_missing != "not_measured":
            stacks[match[1]][match[3]][int(match[2])] = unit

    def total(row: Mapping[int, UnitReport]) -> float:
        return sum(map(_impact, row.values()))

    stack = max(stacks.values(), key=lambda rows: sum(map(total, rows.values())), default={})
    largest = sorted(stack, key=lambda name: -total(stack[name]))[:_MOST_PROJECTIONS]
    least = total(stack[largest[0]]) / 200 if largest else 0
    return {name: row for name, row in stack.items() if name in largest and total(row) >= min(least, 1)}


def _impact(unit: UnitReport) -> float:
    return math.inf if unit.impact is None else unit.impact


def sensitivity_map(report: TraceReport, view: View) -> Block:
    grid = _grid(report.units) if any(output.task == "tokens" for output in report.outputs) else {}
    layers = range(max((max(row) for row in grid.values()), default=0) + 1)
    if not 1 < len(layers) <= len(report.units) or view.blocks or view.pattern is not None:
        return None
    units = [unit for row in grid.values() for unit in row.values()]
    top = max((unit.impact or 0 for unit in units), default=0) or 1.0
    measure = MEASURE_NAMES[report.impact_measure]
    basis = " Most are estimated from gradients." if any(unit.impact_estimated for unit in units) else ""
    title = "Sensitivity by layer and projection"
    if view.form != "terminal":

        def bar(unit: UnitReport | None) -> Value:
            found = Value("", None) if unit is None else impact_cell(unit)
            return found if unit is None else Value(found.text, found.order, bar=math.sqrt(min(_impact(unit) / top, 1)))

        columns = [Column(name, [bar(row.get(layer)) for layer in layers]) for name, row in grid.items()]
        first = Column("layer", [Value(str(layer), layer) for layer in layers], rising=True)
        return section(title, Table([first, *columns], f"The {measure} of each unit alone.{basis}"))

    def shade(unit: UnitReport | None) -> str:
        if unit is None or unit.impact is None:
            return " " if unit is None else "!"
        return _SHADES[max(0, len(_SHADES) - 1 - int(math.log(top / unit.impact, _SHADE_STEP)))]

    lines: list[tuple[Inline, Inline]] = []
    for start in range(0, len(layers), _WIDEST):
        part = layers[start : start + _WIDEST]
        step = 1 if len(layers) <= 10 else 8
        lines.append(("layer", Span("".join(f"{layer:<{step}}" for layer in part[::step]).rstrip(), "quiet")))
        lines += [(Name(name), "".join(shade(row.get(layer)) for layer in part)) for name, row in grid.items()]
    key = ", ".join(f"{mark} over {error(top / _SHADE_STEP ** (at + 1))}" for at, mark in enumerate(_SHADES[:0:-1]))
    broken = ' "!": it breaks the outputs.' if any(unit.impact is None for unit in units) else ""
    return section(title, Facts(lines), quiet(f"The {measure} of each unit alone: {key}.{broken}{basis}"))


def worst_tokens(report: TraceReport, view: View) -> Block:
    tokens = report.worst_tokens[: view.most(3)]
    if not tokens:
        return None

    def shortened(text: str) -> str:
        return f"…{text[-_CONTEXT:]}" if len(text) > _CONTEXT and view.form == "terminal" else text

    columns = [
        Column("KL", [cell(token.kl, None) for token in tokens]),
        Column("sample:token", [f"{token.sample}:{token.position}" for token in tokens]),
        Column("context", [shortened(token.context) for token in tokens], words=True),
        Column("FP32 predicts", [f'"{token.expected}"' for token in tokens], words=True),
        Column("target", [f'"{token.chosen}"' for token in tokens], words=True),
    ]
    rest = more(len(report.worst_tokens) - len(tokens), "token", view)
    if not any(token.context for token in tokens):
        return section("Worst tokens", Table(columns[:2], _TEXT_IS_PRIVATE), rest)
    are_ids = all(re.fullmatch(r"\[\d+\]", token.expected) for token in tokens)
    return section("Worst tokens", Table(columns, TOKEN_IDS if are_ids else ""), rest)


def massive_activations(report: TraceReport, view: View) -> Block:
    found = report.massive_activations[: view.most(3)]
    if not found:
        return None
    names = [unit.name for unit in report.units]
    columns = [
        Column("arises in", [Name(one.unit, unit=True) for one in found], words=True, units=names),
        Column("channel", [str(one.channel) for one in found]),
        Column("token", [str(one.position) for one in found]),
        Column("value", [number(one.peak) for one in found]),
        Column("median", [number(one.typical, 2) for one in found]),
        Column("persists in", [count(one.units, "unit") for one in found]),
    ]
    caption = "They occur in FP32 too, and dominate any quantization scale that covers them."
    rest = more(len(report.massive_activations) - len(found), "activation", view)
    return section("Massive activations", Table(columns, caption), rest)


def kl_by_position(report: TraceReport, view: View) -> Block:
    spans, decoding = report.kl_by_position, report.decoding
    lines = []
    if decoding is not None:
        kl, before = (error(one) if one is not None else "not finite" for one in (decoding.kl, decoding.prefill_kl))
        tokens = f"The last {count(decoding.steps, 'token')} of {count(decoding.samples, 'sample')}"
        lines.append(quiet(f"{tokens}, decoded one by one on the target's cache: KL {kl}, and {before} in prefill."))
    if len(spans) < 2:
        return section("Decoding", *lines) if lines else None
    columns = [Column(f"{span.start}-{span.stop - 1}", [cell(span.kl, None)]) for span in spans]
    return section("KL by position", Table([Column("tokens", ["KL"], words=True), *columns]), *lines)


def generations(report: TraceReport, view: View) -> Block:
    """Those that differ come first."""
    found = sorted(report.generations, key=lambda one: (one.fault is None, one.parts_at is None))
    if not found:
        return None

    def written(one: Generation, side: Continuation) -> str:
        is_marked = one.parts_at is not None and side.text.startswith(one.shared)
        text = f"{one.shared}{_PARTING}{side.text.removeprefix(one.shared)}" if is_marked else side.text
        return f"{text.strip(' ')}{_ENDINGS[side.ending]}"

    shown, blocks = found[: view.most(4)], list[Block]()
    has_text = any(one.expected.text or one.got.text for one in found)
    for one in shown:
        outcome = "the same" if one.parts_at is None else f"they part at token {one.parts_at + 1}"
        outcome += f"; the target {_FAULTS[one.fault]}" if one.fault else ""
        lines: list[tuple[Inline, Inline]] = [
            (f"sample {one.sample}", Span(f"{one.prompt} ({outcome})".lstrip(), "warn" if one.fault else "quiet"))
        ]
        if has_text:
            lines.append(("FP32", written(one, one.expected)))
        if has_text and one.parts_at is not None:
            lines.append(("target", written(one, one.got)))
        blocks.append(Facts(lines))
    same = sum(one.parts_at is None for one in found)
    key = f'"{_PARTING}" marks where two texts part.' if has_text else _TEXT_IS_PRIVATE
    rest, summary = more(len(found) - len(shown), "sample", view), quiet(f"{same} of {len(found)} are the same. {key}")
    return section("Generated text", *folded(blocks, 8, "sample", view), rest, summary)

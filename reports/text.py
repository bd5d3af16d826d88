"""Numbers and users' text as every renderer writes them."""

import math
import re
from collections.abc import Sequence

from reports.measures import MEASURES
from reports.records.measures import ImpactMeasure, Missing

# Short enough for a cell of the terminal's table.
MISSING_MARKS: dict[Missing, str] = {
    "not_measured": "-",
    "not_finite": "NaN/∞",
    "shape_mismatch": "shape",
    "undefined": "undef",
}
MISSING_WORDS: dict[Missing, str] = {
    "not_measured": "not measured",
    "not_finite": "NaN or infinity",
    "shape_mismatch": "the shape changed",
    "undefined": "undefined, as for a constant tensor",
}

# The end of a list that `abridged` wrote: how many more there are, and which.
ABRIDGED = re.compile(r" and ([\d,]+ more(?: \w+)?) ⟨([^⟩]*)⟩")


def printable(text: str) -> str:
    """Spells out control, direction and invisible characters, so that they can neither act nor hide."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def number(value: float, digits: int = 3) -> str:
    """A value to `digits` significant digits, with a short exponent where one is needed."""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    if 10**digits <= abs(value) < 1e6:
        return f"{value:.0f}"
    return _short_exponent(f"{value + 0.0:.{digits}g}")


def error(value: float) -> str:
    """An error in at most six characters. Only an exact zero is written as 0."""
    if value == 0 or not math.isfinite(value):
        return number(value)
    if 0.001 <= value < 0.09995:
        return f"{value:.4f}"
    if 0.09995 <= value < 99.95:
        return f"{value:#.3g}"
    if 99.95 <= value < 99999:
        return f"{value:.0f}"
    text = _short_exponent(f"{value:.1e}")
    return text if len(text) <= 6 else _short_exponent(f"{value:.0e}")


def correlation(value: float) -> str:
    """A PCC or cosine in six characters, with five decimals where it matters: just under 1."""
    if value < 0:
        return f"{value:.3f}"
    text = f"{value:.5f}"
    return text[1:] if text.startswith("0.") else text[:6]


def percent(share: float) -> str:
    """Never 0% or 100% for a share that is neither."""
    if 0 < share < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= share < 1 else f"{share * 100:.1f}%".replace(".0%", "%")


def figure(value: float, measure: str) -> str:
    writers = {
        "error": error,
        "share": percent,
        "rate": percent,
        "correlation": correlation,
        "decibels": "{:.1f}".format,
    }
    return writers.get(MEASURES[measure].range, lambda value: number(value, 4))(value)


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def abridged(names: Sequence[str], shown: int, noun: str = "") -> str:
    """A list for a sentence, such as "a and 2 more ⟨b, c⟩". A layout folds the names in brackets away."""
    first, rest = ", ".join(names[:shown]), names[shown:]
    more = count(len(rest), f"more {noun}") if noun else f"{len(rest):,} more"
    return f"{first} and {more} ⟨{', '.join(rest)}⟩" if rest else first


def not_finite_values(nan_count: int, inf_count: int) -> str:
    """Such as "3 NaN and 1 infinite values"; empty if there are none."""
    kinds = [f"{amount:,} {kind}" for amount, kind in ((nan_count, "NaN"), (inf_count, "infinite")) if amount]
    return f"{' and '.join(kinds)} value{'s' if nan_count + inf_count > 1 else ''}" if kinds else ""


def error_or_mark(value: float | None, missing: Missing | None) -> str:
    return MISSING_MARKS[missing or "not_measured"] if value is None else error(value)


def _short_exponent(text: str) -> str:
    return re.sub(r"e\+?(-?)0*(?=\d)", r"e\1", text) if "e" in text else text


MEASURE_NAMES: dict[ImpactMeasure, str] = {
    "rel_l2": "rel-L2",
    "kl": "KL divergence",
    "cosine_distance": "cosine distance",
    "unmatched": "unmatched share",
    "box_error": "box error",
    "label_error": "probability error",
    "mask_error": "mask error",
    "peak_error": "heatmap error",
    "spread_error": "normalized error",
    "wer": "word error rate",
}


def amount(value: float, measure: ImpactMeasure) -> str:
    """An error in a sentence. One that names no measure is a rel-L2."""
    return (
        f"{value:.2g}" if measure == "rel_l2" else f"{MEASURE_NAMES[measure].removesuffix(' divergence')} {value:.2g}"
    )

"""Fills in what reports of release 66e5916 and before do not store. Nothing is ever added to these tables."""

from typing import Any, Literal

Blame = Literal["format", "runtime", "graph", "unknown"]

_CAUSES: dict[str, tuple[str, Blame]] = {
    "overflow": ("Values overflow the format", "format"),
    "underflow": ("Small values are flushed away", "format"),
    "clipping": ("The data leaves the calibrated range", "format"),
    "outliers": ("A few outliers set the scale", "format"),
    "mixed_ranges": ("Unlike ranges share one scale", "format"),
    "weight_range": ("Unlike weight channels share one scale", "format"),
    "amplification": ("A small error is magnified later", "format"),
    "resolution": ("The format has too few bits here", "format"),
    "graph_mismatch": ("The target computes another function", "graph"),
    "runtime": ("The kernel differs from exact arithmetic", "runtime"),
}


def title_and_blame(cause: str) -> tuple[str, Blame]:
    """For a finding that has no title. A cause that the release did not have goes by its name."""
    return _CAUSES.get(cause, (cause.replace("_", " ").capitalize(), "unknown"))


def fill_in(entries: dict[str, Any]) -> None:
    """Adds to one JSON object the facts that the release kept only in a label."""
    if entries.keys() >= {"model", "runtime", "cpu"} and entries["runtime"] == "a dump":
        entries.setdefault("target_kind", "dump")
    if entries.keys() >= {"tensor", "role", "format", "owned"}:
        entries.setdefault("dynamic", "dynamic" in str(entries["format"]))

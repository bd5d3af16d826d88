"""Fills in what the reports of earlier releases do not store."""

from typing import Any, Literal

Blame = Literal["format", "runtime", "graph", "unknown"]

RUN = " To mend it, run: "  # in an old finding, this and a command end the remedy
_JUDGED_ON = {
    "checkpoint": "Measured on the written folder, as transformers loads it, with activations in FP32.",
    "gguf": "Measured on the written file, in llama.cpp.",
}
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
    """Adds to one JSON object the facts that a release kept only in a label or a sentence."""
    if entries.keys() >= {"model", "runtime", "cpu"} and entries["runtime"] == "a dump":
        entries.setdefault("target_kind", "dump")
    if entries.keys() >= {"tensor", "role", "format", "owned"}:
        entries.setdefault("dynamic", "dynamic" in str(entries["format"]))
    if entries.keys() >= {"units", "cause", "remedy"}:
        entries.setdefault("command", str(entries["remedy"]).partition(RUN)[2] or None)
    if isinstance(made := entries.get("provenance"), dict):
        if entries.get("kind") == "check":  # An incomplete check passed unless it was strict.
            entries.setdefault("allow_incomplete", not entries.get("strict"))
        if "outputs_from" in entries:
            is_dump = made.get("target_kind") == "dump"
            entries.setdefault("is_estimated", is_dump and entries["outputs_from"] == "emulated")
        if (judged := str(entries.get("judged"))) in _JUDGED_ON:
            entries.setdefault("judged_on", _JUDGED_ON[judged])
            entries.setdefault("allocated_from", made.get("recipe") if judged == "gguf" else "uniform")

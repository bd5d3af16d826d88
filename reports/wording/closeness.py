"""A whole run's figures and faults, in the words that sweeps and checks share."""

from collections.abc import Iterator

from reports.records.closeness import Closeness, GoalResult
from reports.records.provenance import Provenance
from reports.text import MISSING_MARKS, correlation, count, error, number, percent, printable

HEADINGS = {
    "rel_l2": "rel-L2",
    "pcc": "PCC",
    "cosine": "cosine",
    "mean_abs": "mean abs",
    "max_abs": "max abs",
    "agreement": "top-1",
    "top5_agreement": "top-5",
    "accuracy": "accuracy",
    "metric": "metric",
}
_STAGES = {"build": "It cannot be built", "load": "It does not load", "run": "It does not run"}


def figure_cell(run: Closeness, name: str) -> str:
    value = getattr(run, name)
    if value is None:
        return MISSING_MARKS[run.why_missing(name)]
    if name in ("pcc", "cosine"):
        return correlation(value)
    if name in ("agreement", "top5_agreement", "accuracy"):
        return percent(value)
    return number(value, 4) if name == "metric" else error(value)


def faults(run: Closeness) -> Iterator[str]:
    """What is wrong with a run, whatever its goals."""
    if run.error:
        node = f" (node {run.error_node})" if run.error_node and f"'{run.error_node}'" not in run.error else ""
        yield f"{_STAGES[run.error_stage or 'run']}{node}: {run.error}"
    strays = [f"{amount:,} {kind}" for amount, kind in ((run.nan_count, "NaN"), (run.inf_count, "infinite")) if amount]
    if strays:
        yield f"Its outputs hold {' and '.join(strays)} value{'s' * (run.nan_count + run.inf_count > 1)}"
    if run.reshaped:
        yield (
            f"An output differs from FP32's in length or shape for {count(run.reshaped, 'sample')}, "
            f"which no figure counts ({run.reshaped_example})"
        )


def goal_line(result: GoalResult) -> str:
    if result.value is None:
        return f"{result.goal} is not met: {result.missing}"
    # Enough digits to show that a near miss is not the limit itself.
    texts = (number(result.value, digits) for digits in (4, 6, 12))
    value = next((text for text in texts if result.met or not result.goal.endswith(f"={text}")), str(result.value))
    return (
        f"{result.goal} is {'met' if result.met else 'not met'}: {value}{f' at {result.output}' * bool(result.output)}"
    )


def made_from(made: Provenance) -> list[tuple[str, str]]:
    entries = [
        ("Model" if made.data else "Suite", made.model),
        ("Data", made.data),
        ("Runtime", made.runtime),
        ("CPU", made.cpu),
    ]
    return [(label, printable(text)) for label, text in entries if text]

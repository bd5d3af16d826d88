"""Every measure that a goal can name or a report can show. It lies here so that tracer/ and reports/ share it."""

from typing import Literal, NamedTuple

from reports.records.measures import TaskKind

LATENCY = "latency_ratio"  # a model's time over FP32's: the one goal that is not about outputs


class Measure(NamedTuple):
    label: str  # as a column's heading
    sign: Literal["<=", ">="]  # that a goal on it has
    # Its range. An error is 0 or more, a share from 0 to 1, and a correlation at most 1.
    range: Literal["error", "share", "correlation", "decibels", "number"]
    task: TaskKind | None = None  # that an output must have for it
    standing: str = ""  # says in a sentence how an output stands, with {} for the value
    is_goal: bool = True


MEASURES = {
    "rel_l2": Measure("rel-L2", "<=", "error", None, "is off by rel-L2 {}"),
    "pcc": Measure("PCC", ">=", "correlation", None, "has a PCC of {}"),
    "cosine": Measure("cosine", ">=", "correlation"),
    "max_abs": Measure("max abs", "<=", "error"),
    "mean_abs": Measure("mean abs", "<=", "error"),
    "agreement": Measure("top-1", ">=", "share", None, "has a top-1 agreement of {} with FP32"),
    "top5_agreement": Measure("top-5", ">=", "share"),
    "kl": Measure("KL", "<=", "error", "classes", "has a KL divergence of {}"),
    "perplexity_ratio": Measure("perplexity ratio", "<=", "number", "tokens"),
    "pooled_cosine": Measure("pooled cosine", ">=", "correlation", "embedding", "has a pooled cosine of {}"),
    "matched": Measure("matched", ">=", "share", "detections", "matches {} of FP32's detections"),
    "sample_rel_l2": Measure("sample rel-L2", "<=", "error", None, "is off by rel-L2 {} when each sample counts alike"),
    "worst_rel_l2": Measure("worst rel-L2", "<=", "error", None, "is off by rel-L2 {} in its worst sample"),
    "channel_rel_l2": Measure("channel rel-L2", "<=", "error", None, "is off by rel-L2 {} in a small channel"),
    "worst_kl": Measure("worst KL", "<=", "error", "classes", "has a KL divergence of {} in its worst sample"),
    "worst_pooled_cosine": Measure(
        "worst cosine", ">=", "correlation", "embedding", "has a pooled cosine of {} in its worst sample"
    ),
    "linear_share": Measure("linear", "<=", "share", None, "owes {} of its error to a gain and an offset"),
    "accuracy": Measure("accuracy", ">=", "share"),
    "accuracy_drop": Measure("accuracy drop", "<=", "share"),
    "metric": Measure("metric", ">=", "number"),  # the user's, for which a goal may have either sign
    "metric_drop": Measure("metric drop", "<=", "number"),
    "metric_rise": Measure("metric rise", "<=", "number"),
    LATENCY: Measure("time", "<=", "error"),
    "sqnr_db": Measure("SQNR, dB", ">=", "decibels", is_goal=False),
    "spectrum_db": Measure("spectrum, dB", "<=", "decibels", is_goal=False),
    "gain": Measure("gain", "<=", "number", is_goal=False),
}

"""Every measure that a goal can name or a report can show. It lies here so that tracer/ and reports/ share it."""

from typing import Literal, NamedTuple

from reports.records.measures import TaskKind

LATENCY = "latency_ratio"  # a model's time over FP32's: the one goal that is not about outputs


class Measure(NamedTuple):
    label: str  # as a column's heading
    sign: Literal["<=", ">="]  # that a goal on it has
    # Its range. An error or a rate is 0 or more, a share from 0 to 1, and a correlation at most 1.
    range: Literal["error", "rate", "share", "correlation", "decibels", "number"]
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
    "box_iou": Measure("box IoU", ">=", "share", "detections", "has boxes that overlap FP32's by an IoU of {}"),
    "box_extras_rel_l2": Measure(
        "extras' rel-L2", "<=", "error", "detections", "is off by rel-L2 {} in what its boxes carry"
    ),
    "neighbours": Measure("neighbours kept", ">=", "share", "embedding", "keeps {} of FP32's nearest neighbours"),
    "best_kept": Measure("best kept", ">=", "share", "ranking", "keeps FP32's best candidate first in {} of cases"),
    "order_kept": Measure("order kept", ">=", "share", "ranking", "keeps {} of pairs in FP32's order"),
    "label_f1": Measure("label F1", ">=", "share", "multilabel", "has an F1 of {} against FP32's labels"),
    "r2": Measure("R2", ">=", "correlation", "regression", "has an R2 of {} against FP32 in its worst column"),
    "wer": Measure("WER", "<=", "rate", "transcript", "has a word error rate of {} against FP32's text"),
    "mean_iou": Measure("mask IoU", ">=", "share", "segmentation", "has masks that overlap FP32's by an IoU of {}"),
    "peaks_kept": Measure("peaks kept", ">=", "share", "keypoints", "keeps {} of FP32's keypoints in place"),
    "worst_class": Measure("worst class", ">=", "share", "segmentation", "has a class that overlaps FP32's by only {}"),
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

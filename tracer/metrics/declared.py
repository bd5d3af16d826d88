"""Reads what a model's own files say of its task: config.json, 1_Pooling, a CTC vocabulary, and ONNX metadata."""

import ast
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from reports.records.measures import TaskKind
from tracer.core.tasks import Declared, Pooling

POOLING_FILE = "1_Pooling/config.json"
_LARGEST_FILE = 16 * 2**20
_POOLINGS: dict[str, Pooling] = {"mean": "mean", "mean_sqrt_len": "mean", "cls": "cls", "lasttoken": "last"}
# By the end of the name of a transformers class.
_ARCHITECTURES: dict[str, TaskKind] = {
    "Classification": "classes",
    "ClassificationWithTeacher": "classes",
    "ForCTC": "transcript",
    "ForObjectDetection": "detections",
    "ForSemanticSegmentation": "segmentation",
    "ForPoseEstimation": "keypoints",
    "ForPrediction": "regression",
    "ForRegression": "regression",
}
_PROBLEM_TYPES: dict[str, TaskKind] = {"multi_label_classification": "multilabel", "regression": "regression"}
# Ultralytics writes these. Its masks and poses come with boxes.
_METADATA_TASKS: dict[str, TaskKind] = {
    "classify": "classes",
    **dict.fromkeys(("detect", "segment", "pose"), "detections"),
}

Files = Callable[[str], Path | None]  # finds a file of the model by its name


def files_beside(model: Path | None) -> Files | None:
    """A repository keeps its ONNX files in a folder of their own, under the one with the config."""
    if model is None:
        return None
    folders = (
        [model] if model.is_dir() else [model.parent, *([model.parent.parent] if model.parent.name == "onnx" else [])]
    )
    return lambda name: next((folder / name for folder in folders if (folder / name).is_file()), None)


def read_declared(
    files: Files | None, metadata: Mapping[str, str] | None = None, config: Mapping[str, Any] | None = None
) -> Declared:
    """`config` is that of a model which is loaded already. A file that cannot be read says nothing."""
    found = _from_metadata(metadata or {})
    config = config or _read_json(files, "config.json")
    found = found if found.kind else _from_config(config, files)
    return found if found.kind else _from_pooling(_read_json(files, POOLING_FILE))


def _read_json(files: Files | None, name: str) -> dict[str, Any]:
    try:
        path = files(name) if files else None
        content = json.loads(path.read_bytes()) if path and path.stat().st_size <= _LARGEST_FILE else None
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def _names(by_index: Any) -> tuple[str, ...]:
    if isinstance(by_index, dict):
        names = {str(index): str(name) for index, name in by_index.items()}
        return tuple(names.get(str(index), str(index)) for index in range(len(names)))
    return tuple(map(str, by_index)) if isinstance(by_index, list) else ()


def _from_metadata(metadata: Mapping[str, str]) -> Declared:
    word = metadata.get("task", "").strip().casefold()
    kind = _METADATA_TASKS.get(word) or next((kind for kind in get_args(TaskKind) if kind == word), None)
    if kind is None and (characters := metadata.get("character")):  # as PaddleOCR's models have it
        return Declared("its ONNX metadata", "transcript", blank=0, names=("", *characters.splitlines(), " "))
    try:
        names = _names(ast.literal_eval(metadata.get("names", "[]")[:_LARGEST_FILE]))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        names = ()
    return Declared("its ONNX metadata", kind, names=names)


def _from_config(config: Mapping[str, Any], files: Files | None) -> Declared:
    architectures = config.get("architectures")
    architecture = str(architectures[0]) if isinstance(architectures, list) and architectures else ""
    kind = next((kind for end, kind in _ARCHITECTURES.items() if architecture.endswith(end)), None)
    found = Declared("config.json", kind, names=_names(config.get("id2label")))
    if kind == "transcript":
        tokens = {index: token for token, index in _read_json(files, "vocab.json").items() if isinstance(index, int)}
        blank, width = (
            value if isinstance(value := config.get(key), int) else None for key in ("pad_token_id", "vocab_size")
        )
        return replace(found, width=width, blank=blank, names=_names(tokens))
    if kind != "classes":
        return found
    kind = _PROBLEM_TYPES.get(str(config.get("problem_type")), kind)
    if len(found.names) == 1:  # one logit may be a rank, a label or a value
        is_reranker = "sbert_ce_default_activation_function" in config or "sentence_transformers" in config
        return replace(found, kind="ranking" if is_reranker else kind if kind == "multilabel" else None, width=1)
    return replace(found, kind=kind, width=len(found.names) or None)


def _from_pooling(config: Mapping[str, Any]) -> Declared:
    if not config:
        return Declared()
    modes = [
        key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for key, is_on in config.items()
        if is_on is True
    ]
    known = [_POOLINGS[mode] for mode in (*modes, str(config.get("pooling_mode"))) if mode in _POOLINGS]
    width = config.get("word_embedding_dimension", config.get("embedding_dimension"))
    return Declared("1_Pooling", "embedding", width if isinstance(width, int) else None, known[0] if known else None)

"""A width for each layer, as the settings of torchao and of llm-compressor."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import nn

from emulators.affine import DynamicAffine
from reports.records.plan import ToolSettings
from tracer.backends.torch.widths.checkpoint import Matrix


def _gaps(formats: Mapping[Matrix, DynamicAffine]) -> tuple[str, ...]:
    others = sum(not isinstance(matrix.owner, nn.Linear) for matrix in formats)
    return (f"It leaves {others} of the plan's weights in float, as they are no Linear layers.",) if others else ()


def for_torchao(formats: Mapping[Matrix, DynamicAffine]) -> ToolSettings:
    paths: dict[str, list[str]] = defaultdict(list)
    for matrix, rounder in formats.items():
        scales = f"PerGroup({rounder.block_size})" if rounder.block_size else "PerAxis(0)"
        mapping = "" if rounder.symmetric else ", MappingType.ASYMMETRIC"
        if isinstance(matrix.owner, nn.Linear):
            paths[f"IntxWeightOnlyConfig(torch.int{rounder.format.bits}, {scales}{mapping})"].append(matrix.path)
    lines = [
        "import torch",
        "from torchao.quantization import FqnToConfig, IntxWeightOnlyConfig, MappingType, PerAxis, PerGroup, quantize_",
        "",
        "configs = {}",
        *(f"configs |= dict.fromkeys({json.dumps(names)}, {config})" for config, names in paths.items()),
        "quantize_(model, FqnToConfig(configs), filter_fn=None)",
    ]
    return ToolSettings(tool="torchao", code="\n".join(lines), gaps=_gaps(formats))


def for_llm_compressor(formats: Mapping[Matrix, DynamicAffine], checkpoint: Mapping[str, Any]) -> ToolSettings:
    lines = [
        "from llmcompressor.modifiers.quantization import GPTQModifier",
        "",
        "groups = {",
        *(f"    {name!r}: {group!r}," for name, group in checkpoint["config_groups"].items()),
        "}",
        f"recipe = GPTQModifier(config_groups=groups, ignore={checkpoint['ignore']!r})",
    ]
    dense = {matrix: rounder for matrix, rounder in formats.items() if not matrix.is_stacked}
    return ToolSettings(tool="llm-compressor", code="\n".join(lines), gaps=_gaps(dense))

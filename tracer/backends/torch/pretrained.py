"""A Hugging Face checkpoint as a module."""

import importlib.util
import sys
from typing import Any

import torch
from torch import nn

from tracer.backends.hf.sources import Source, library, quietly
from tracer.core.errors import InputError

_BY_SUFFIX = {"ForCausalLM": "AutoModelForCausalLM", "ForMaskedLM": "AutoModelForMaskedLM"}


def load_pretrained(source: Source, **options: Any) -> nn.Module:
    """With the head and in the type that it was saved with. `options` go to `from_pretrained`."""
    transformers = library()
    config = source.load("configuration", transformers.AutoConfig.from_pretrained)
    name = next(iter(config.architectures or ()), "AutoModel")
    own_code = {path.rpartition(".")[2]: auto for auto, path in (config.to_dict().get("auto_map") or {}).items()}
    if name in own_code and (source.trusts_code or name not in dir(transformers)):
        name = own_code[name]
    elif name not in dir(transformers):
        name = next((auto for suffix, auto in _BY_SUFFIX.items() if name.endswith(suffix)), "AutoModel")
    if config.to_dict().get("quantization_config") and not source.trusts_code:
        _import_without_hub_kernels()
    with quietly():
        load = getattr(transformers, name).from_pretrained
    module, loading = source.load("model", load, output_loading_info=True, **{"dtype": "auto", **options})
    if missing := sorted(loading["missing_keys"]):
        raise InputError(
            f"{source.label} lacks {len(missing)} of the model's weights, such as {missing[0]}, which would be "
            "random. Save the whole model with save_pretrained."
        )
    module.config.get_text_config().use_cache = False
    return module.eval()


def _import_without_hub_kernels() -> None:
    """On import, bitsandbytes asks the Hub for a compiled kernel, through the `kernels` package."""
    if "kernels" not in sys.modules and importlib.util.find_spec("bitsandbytes"):
        sys.modules["kernels"] = None  # type: ignore[assignment]
        try:
            with quietly():
                import bitsandbytes  # noqa: F401
        finally:
            del sys.modules["kernels"]


def config_of(module: nn.Module) -> Any:
    """The configuration of a transformers model, or of the first one inside. None for any other module."""
    parts = (part for part in module.modules() if is_pretrained(part))
    return next((part.config for part in parts), None)


def is_pretrained(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)  # without importing transformers


def is_language_model(module: Any) -> bool:
    return is_pretrained(module) and bool(module.can_generate())


def fp32_tensors(module: nn.Module, dtype: torch.dtype) -> set[int]:
    """Returns the addresses of the tensors that `from_pretrained` leaves in FP32 when it loads a model in this type."""
    kept: list[torch.Tensor] = []
    for model in filter(is_pretrained, module.modules()):
        names = {*(vars(model).get("_keep_in_fp32_modules_strict") or ())}
        names |= {*(vars(model).get("_keep_in_fp32_modules") or ())} if dtype == torch.float16 else set()
        tensors = dict(model.named_parameters()) | dict(model.named_buffers())
        kept += [tensor for path, tensor in tensors.items() if any(f".{name}." in f".{path}." for name in names)]
        # RoPE's frequencies are computed in FP32 as the model is built, and no checkpoint holds them.
        kept += [tensor for path, tensor in model.named_buffers() if "inv_freq" in path]
    return {tensor.data_ptr() for tensor in kept}

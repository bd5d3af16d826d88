"""A Hugging Face checkpoint as a module."""

import importlib.util
import sys
from typing import Any

import torch
from torch import nn

from tracer.backends.hf.sources import Source, generation_config_of, library, quietly
from tracer.backends.torch.spooling import is_mapped, mapped
from tracer.backends.torch.structure import is_ordinary
from tracer.core.errors import InputError
from tracer.core.protocols import Arrays

_FOR_TRAINING = ".masked_spec_embed"  # published wav2vec2 checkpoints lack it
_BY_SUFFIX = {"ForCausalLM": "AutoModelForCausalLM", "ForMaskedLM": "AutoModelForMaskedLM"}


def model_class(source: Source, config: Any) -> Any:
    """With the head that it was saved with."""
    transformers = library()
    name = next(iter(config.architectures or ()), "AutoModel")
    own_code = {path.rpartition(".")[2]: auto for auto, path in (config.to_dict().get("auto_map") or {}).items()}
    if name in own_code and (source.trusts_code or name not in dir(transformers)):
        name = own_code[name]
    elif name not in dir(transformers):
        name = next((auto for suffix, auto in _BY_SUFFIX.items() if name.endswith(suffix)), "AutoModel")
    with quietly():
        return getattr(transformers, name)


def load_pretrained(source: Source, kind: Any = None, **options: Any) -> nn.Module:
    """In the type that it was saved with. `options` go to `from_pretrained`; a `state_dict` replaces the files."""
    config = options.get("config") or source.load("configuration", library().AutoConfig.from_pretrained)
    if config.to_dict().get("quantization_config") and not source.trusts_code:
        _import_without_hub_kernels()

    def load(location: str, **settings: Any) -> Any:
        return (kind or model_class(source, config)).from_pretrained(
            None if "state_dict" in settings else location, **settings
        )

    with nn.modules.module.register_module_parameter_registration_hook(_keep_mapped):
        module, loading = source.load("model", load, output_loading_info=True, **{"dtype": "auto", **options})
    if "state_dict" in options and module.can_generate():
        module.generation_config = generation_config_of(source, config)
    if missing := sorted(key for key in loading["missing_keys"] if not key.endswith(_FOR_TRAINING)):
        raise InputError(
            f"{source.label} lacks {len(missing)} of the model's weights, such as {missing[0]}, which would be "
            "random. Save the whole model with save_pretrained."
        )
    module.config.get_text_config().use_cache = False
    return module.eval()


def _keep_mapped(_: nn.Module, __: str, weight: nn.Parameter) -> None:
    """Most weights stay in the checkpoint's files. Those that are converted, as stacked experts are, get a file too."""
    if is_ordinary(weight) and weight.is_cpu and not is_mapped(weight) and weight.is_contiguous():
        weight.data = mapped(weight.data)


def _import_without_hub_kernels() -> None:
    """On import, bitsandbytes asks the Hub for a compiled kernel, through the `kernels` package."""
    if "kernels" not in sys.modules and importlib.util.find_spec("bitsandbytes"):
        sys.modules["kernels"] = None  # type: ignore[assignment]
        try:
            with quietly():
                import bitsandbytes  # noqa: F401
        finally:
            del sys.modules["kernels"]


def pretrained_in(module: nn.Module) -> Any:
    """A transformers model itself, or the first one inside. None for any other module."""
    return next(filter(is_pretrained, module.modules()), None)


def config_of(module: nn.Module) -> Any:
    return None if (model := pretrained_in(module)) is None else model.config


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


def is_plain_text(feed: Arrays) -> bool:
    return "input_ids" in feed and feed.keys() <= {"input_ids", "attention_mask"}

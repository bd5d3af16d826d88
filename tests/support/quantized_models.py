"""The small Hugging Face models as their users quantize them, and faults to plant in those."""

import copy
import sys

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from torch import nn
from torchao import quantization as ao

from tests.support import hub_models

sys.modules.setdefault("kernels", None)  # or bitsandbytes asks the Hub for a kernel


def int4(group_size=32):
    return ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(group_size))


def with_torchao(model, config, dtype=torch.float32):
    target = copy.deepcopy(model).to(dtype)
    ao.quantize_(target, config, lambda part, path: isinstance(part, nn.Linear) and path != "lm_head")
    return target


def save_compressed(model, folder, weights, activations=None):
    """By the library's own steps, as llm-compressor takes them."""
    model = copy.deepcopy(model)
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    apply_quantization_config(
        model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]), False, False
    )
    for layer in model.modules():
        if (settings := getattr(layer, "quantization_scheme", None)) is not None:
            groups = layer.weight.data.reshape(len(layer.weight), -1, settings.weights.group_size or layer.in_features)
            layer.weight_scale.data, layer.weight_zero_point.data = calculate_qparams(
                groups.amin(-1), groups.amax(-1), settings.weights
            )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    hub_models.save(model, folder)
    compressor.update_config(folder)
    return folder


def smoothed(model, seed=0):
    """The same function, with scales moved as AWQ moves them."""
    model, random = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        for writer, readers in (
            (layer.input_layernorm, (attention.q_proj, attention.k_proj, attention.v_proj)),
            (attention.v_proj, (attention.o_proj,)),
            (layer.post_attention_layernorm, (mlp.gate_proj, mlp.up_proj)),
            (mlp.up_proj, (mlp.down_proj,)),
        ):
            scale = 2 ** (2 * torch.rand(len(writer.weight), generator=random) - 1)
            writer.weight.data /= scale if writer.weight.ndim == 1 else scale[:, None]
            for reader in readers:
                copies = reader.in_features // len(scale)  # each key-value head serves several
                reader.weight.data *= scale.view(-1, 16).repeat_interleave(copies, 0).flatten()
    return model


def with_gptq_codes(model, feed):
    """int4 whose codes are moved so that each column's error is made up for in the later ones."""
    target, inputs = with_torchao(model, int4()), {}
    layers = {path: part for path, part in model.named_modules() if path.endswith("_proj")}
    hooks = [part.register_forward_pre_hook(lambda part, x: inputs.update({part: x[0]})) for part in layers.values()]
    with torch.no_grad():
        model(torch.from_numpy(feed["input_ids"]))
    for hook in hooks:
        hook.remove()
    for path, layer in layers.items():
        x, weight, stored = inputs[layer].flatten(0, 1), layer.weight.data.clone(), target.get_submodule(path).weight
        hessian = x.T @ x
        hessian += 1e-3 * hessian.diag().mean() * torch.eye(len(hessian))
        factor = torch.linalg.cholesky(torch.linalg.inv(hessian), upper=True)
        for column in range(weight.shape[1]):
            scale = stored.scale[:, column // 32]
            stored.qdata[:, column] = codes = (weight[:, column] / scale).round().clamp(-8, 7)
            error = (weight[:, column] - codes * scale) / factor[column, column]
            weight[:, column:] -= error[:, None] * factor[column, column:]
    return target

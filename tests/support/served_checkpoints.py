"""Small checkpoints in the layouts that servers read. These writers share no code with the tracer's readers."""

import copy
import json

import numpy as np
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from tests.support import hub_models

FP8 = {"num_bits": 8, "type": "float"}


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def rewritten(model, folder, settings, change):
    """`change(weight)` gives the tensors of each projection, and its dequantized weight. Returns a model of those."""
    hub_models.save(model, folder)
    tensors, floats = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight"))]:
        stored, floats[name] = change(tensors.pop(name).float())
        tensors |= {f"{name.removesuffix('weight')}{key}": value.contiguous() for key, value in stored.items()}
    save_file(load_file(folder / "model.safetensors") | floats, folder / "model.safetensors", {"format": "pt"})
    twin = copy.deepcopy(type(model).from_pretrained(folder))
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit(folder / "config.json", quantization_config=settings)
    return twin


def words_of(codes, bits):
    """Each row as one long integer, cut into int32."""
    numbers = [sum(int(code) << bits * at for at, code in enumerate(row)) for row in codes.tolist()]
    data = b"".join(number.to_bytes(codes.shape[1] * bits // 8, "little") for number in numbers)
    return torch.from_numpy(np.frombuffer(data, "<i4").reshape(len(codes), -1).copy())


def in_groups(weight, bits, size=32):
    groups = weight.unflatten(1, (-1, size))
    scale = ((groups.amax(-1) - groups.amin(-1)) / (2**bits - 1)).half().float()
    zeros = (-groups.amin(-1) / scale).round().clamp(1, 2**bits - 1)
    codes = ((groups / scale[..., None]).round() + zeros[..., None]).clamp(0, 2**bits - 1)
    return codes.flatten(1).int(), scale.half(), zeros.int(), ((codes - zeros[..., None]) * scale[..., None]).flatten(1)


def gptq(bits=4, zero_offset=1, is_reordered=False):
    def change(weight):
        count = weight.shape[1]
        order = (
            torch.randperm(count, generator=torch.Generator().manual_seed(0)) if is_reordered else torch.arange(count)
        )
        codes, scale, zeros, values = in_groups(weight[:, order], bits)
        back = order.argsort()
        tensors = {"qweight": words_of(codes[:, back], bits).T, "qzeros": words_of(zeros.T - zero_offset, bits)}
        return tensors | {"scales": scale.T, "g_idx": (back // 32).int()}, values[:, back]

    return change


def awq(weight):
    codes, scale, zeros, values = in_groups(weight, 4)
    qweight, qzeros = (
        words_of(one.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4) for one in (codes, zeros)
    )
    return {"qweight": qweight, "qzeros": qzeros, "scales": scale.T}, values


def fp8(input_scale=None, block=None):
    def change(weight):
        height, width = block or weight.shape
        tiles = weight.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        scale = tiles.abs().amax((1, 3), keepdim=True) / 448
        codes = (tiles / scale).to(torch.float8_e4m3fn)
        tensors = {"weight": codes.reshape(weight.shape), "weight_scale_inv": scale[:, 0, :, 0]}
        tensors |= {} if input_scale is None else {"input_scale": torch.tensor(input_scale)}
        return tensors, (codes.float() * scale).reshape(weight.shape)

    return change


def calibrated(model, scheme, input_peak=12.0, **more):
    """A copy that the library quantizes as it runs."""
    model = copy.deepcopy(model).requires_grad_(False)
    config = QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"], **more)
    apply_quantization_config(model, config, False, False)
    peak = torch.tensor(input_peak)
    for layer in model.modules():
        for name in ("k_scale", "v_scale", "q_scale", "input_scale"):
            if hasattr(layer, name):
                getattr(layer, name).data.fill_(input_peak / 448)
        if hasattr(layer, "input_global_scale"):
            layer.input_global_scale.data = generate_gparam(-peak, peak)
        if hasattr(layer, "weight_scale"):
            settings, weight, whole = layer.quantization_scheme.weights, layer.weight.data, None
            if hasattr(layer, "weight_global_scale"):
                layer.weight_global_scale.data = whole = generate_gparam(weight.min(), weight.max())
            groups = weight.reshape(len(weight), -1, settings.group_size or weight.shape[1])
            scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), settings, whole)
            layer.weight_scale.data, layer.weight_zero_point.data = scale.to(layer.weight_scale.dtype), zero_point
    return model


def compressed(model, folder):
    model = copy.deepcopy(model)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    hub_models.save(model, folder)
    compressor.update_config(folder)
    return folder


def rotated(model, folds=True, skip=()):
    """As SpinQuant's R1 and R2: the same function, unless the gains are not folded or a layer is skipped."""
    model, random = copy.deepcopy(model).requires_grad_(False), torch.Generator().manual_seed(0)
    stream, head = (torch.linalg.qr(torch.randn(size, size, generator=random)).Q for size in (64, 16))
    model.model.embed_tokens.weight.data = model.model.embed_tokens.weight @ stream
    pairs, turned = [(model.model.norm, [model.lm_head])], [model.get_submodule(path) for path in skip]
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        pairs.append((layer.input_layernorm, [attention.q_proj, attention.k_proj, attention.v_proj]))
        pairs.append((layer.post_attention_layernorm, [mlp.gate_proj, mlp.up_proj]))
        attention.v_proj.weight.data = torch.block_diag(head, head).T @ attention.v_proj.weight
        attention.o_proj.weight.data = attention.o_proj.weight @ torch.block_diag(*[head] * 4)
        for writer in {attention.o_proj, mlp.down_proj} - set(turned):
            writer.weight.data = stream.T @ writer.weight
    for norm, readers in pairs:
        for reader in readers:
            weight = reader.weight * norm.weight if folds else reader.weight
            reader.weight.data = weight if reader in turned else weight @ stream
        if folds:
            norm.weight.fill_(1)
    return model

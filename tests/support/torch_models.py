"""Small PyTorch modules with the habits that trip a tracer."""

import dataclasses
import runpy
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

EXAMPLE = Path(__file__).resolve().parents[2] / "docs" / "examples" / "device"


def seeded(kind, *arguments, **keywords):
    torch.manual_seed(0)
    return kind(*arguments, **keywords).eval()


def normal(*shape, scale=1.0):
    return np.random.default_rng(0).standard_normal(shape, np.float32) * np.float32(scale)


def example(file, name):
    return runpy.run_path(str(EXAMPLE / file))[name]


def by_name(report):
    return {unit.name: unit for unit in report.units}


def causes(report):
    return [(finding.cause, *finding.units) for finding in report.findings]


class Function(nn.Module):
    """A module whose forward is `body(self, x)`, with these children."""

    def __init__(self, body, **children):
        super().__init__()
        self.body = body
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, x):
        return self.body(self, x)


class RmsNorm(nn.Module):
    def __init__(self, width, upcasts):
        super().__init__()
        self.weight, self.upcasts = nn.Parameter(torch.rand(width) + 0.5), upcasts

    def forward(self, x):
        wide = x.float() if self.upcasts else x
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class TanhGelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1.0 + torch.tanh(0.7978845608 * (x + 0.044715 * torch.pow(x, 3.0))))


class Cache:
    def __init__(self):
        self.keys = []


class Remembering(nn.Module):
    """A leaf that adds to the cache that it reads."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, width) / width**0.5)

    def forward(self, x, *, cache):
        cache.keys.append(x @ self.weight)
        return torch.stack(cache.keys).sum(0), None


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    extras: dict
    cache: Cache


class Awkward(nn.Module):
    """In-place writes, a module called twice, keywords, a cache, state, and a branch on the data."""

    def __init__(self):
        super().__init__()
        self.first, self.shared, self.rare = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.relu, self.memory, self.drop = nn.ReLU(inplace=True), Remembering(8), nn.Dropout(0.5)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, gain=None):
        self.calls += 1
        cache, hidden = Cache(), self.first(x)
        self.relu(hidden)
        hidden[:, :4].mul_(self.calls + 1)
        hidden[:, 7] = x[:, 0]
        for _ in range(2):
            hidden = self.memory(self.shared(self.drop(hidden)), cache=cache)[0]
            hidden += x
        if x.max() > 50:
            hidden = self.rare(hidden)
        hidden = hidden if gain is None else hidden * gain
        return Result(hidden.softmax(-1), {"hidden": (hidden,)}, cache)


class Attention(nn.Module):
    """A transformer layer whose padding mask is the smallest value of its type."""

    def __init__(self, width=32, fused=False):
        super().__init__()
        self.fused, self.norm, self.gelu = fused, nn.LayerNorm(width), TanhGelu()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x, mask):
        hidden = self.norm(x)
        q, k, v = (layer(hidden).unflatten(-1, (2, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        bias = (1.0 - mask[:, None, None].to(x.dtype)) * torch.finfo(x.dtype).min
        if self.fused:
            mixed = functional.scaled_dot_product_attention(q, k, v, attn_mask=bias)
        else:
            mixed = (q @ k.transpose(-1, -2) / 4 + bias).softmax(-1) @ v
        return x + self.out(self.gelu(mixed.transpose(1, 2).flatten(2)))


def masked_tokens(scale=1.0):
    mask = np.ones((4, 12), np.int64)
    mask[1:, 8:], mask[3] = 0, 0  # the last sample is all padding
    return {"x": normal(4, 12, 32, scale=scale), "mask": mask}


def folding_net():
    """An export folds each batch norm into its convolution, and a quantizer each ReLU into a range."""
    torch.manual_seed(0)
    layers = [m for n in (3, 8, 8) for m in (nn.Conv2d(n, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))]
    for norm in layers[1::3]:
        norm.running_var.uniform_(0.1, 0.5)
        norm.running_mean.normal_(0, 0.1)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 32), nn.Tanh()).eval()


def padded_encoder():
    """With `padded_tokens`, torch runs it on nested tensors when nothing watches it."""
    return seeded(lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 32, batch_first=True), 1))


def padded_tokens():
    return {"src": normal(4, 5, 16), "src_key_padding_mask": np.tile(np.arange(5) > 2, (4, 1))}

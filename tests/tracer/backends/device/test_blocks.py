"""Bring-up by blocks: dumps from forward hooks, and callbacks with fused kernels."""

import numpy as np
import pytest

import tracer
from tracer.core.errors import InputError

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402

from tests.support.torch_models import RmsNorm, causes, normal, seeded  # noqa: E402

X = normal(1, 12, 32)


class RotaryAttention(nn.Module):
    interleaves = False

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(32, 96, bias=False), nn.Linear(32, 32, bias=False)

    def rotated(self, x):
        angles = (torch.arange(x.shape[-2])[:, None] * 0.7 ** torch.arange(16)).repeat(1, 2).to(x.dtype)
        if self.interleaves:
            partners = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
        else:
            partners = torch.cat((-x[..., 16:], x[..., :16]), -1)
        return x * angles.cos() + partners * angles.sin()

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        return self.out(functional.scaled_dot_product_attention(self.rotated(q), self.rotated(k), v, scale=1.0))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attn = RmsNorm(32, upcasts=True), RotaryAttention()
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.SiLU(), nn.Linear(64, 32))

    def forward(self, x):
        x = x + self.attn(self.norm(x))
        return x + self.mlp(x)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def hooked(folder, is_faulty, name, is_forced=False):
    """Dumps the modules of a bf16 copy to which `name` gives one."""
    device, golden = seeded(Decoder).bfloat16(), seeded(Decoder)
    device.layers[1].attn.interleaves = is_faulty
    for path, module in device.named_modules():
        if stem := name(path, module):
            module.register_forward_hook(lambda _, __, y, stem=stem: np.save(folder / f"{stem}.npy", y.float()))
    x = torch.tensor(X)
    with torch.no_grad():
        for layer, exact in zip(device.layers, golden.layers, strict=True):
            y = layer(x.bfloat16())
            x = exact(x) if is_forced else y
    return tracer.trace(
        golden, X, target=folder, recipe="bf16", dump_mode="teacher-forced" if is_forced else "free-running"
    )


def blocks(path, module):
    return isinstance(module, Layer) and path


NAMES = {
    "blocks": blocks,
    "blocks of a wrapper": lambda path, module: blocks(path, module) and f"model.{path}",
    "foreign blocks": lambda path, module: blocks(path, module) and f"hidden-{int(path[-1]) + 9}",
    "leaves": lambda path, module: not list(module.children()) and path,
}


@pytest.mark.parametrize("names", NAMES)
def test_the_first_bad_block_is_found_and_the_format_is_not_blamed(tmp_path, names):
    (finding,) = hooked(tmp_path, True, NAMES[names]).findings
    assert (finding.cause, finding.blame) == ("unknown", "unknown")
    assert all(name.startswith("layers.1.attn." if names == "leaves" else "layers.1.") for name in finding.units)
    assert finding.figures["rel_l2_target"] > 10 * finding.figures["rel_l2_emu"] > 0


@pytest.mark.parametrize("names", ["blocks", "leaves"])
def test_a_sound_dump_gets_no_finding(tmp_path, names):
    assert hooked(tmp_path, False, NAMES[names]).findings == ()


def test_a_teacher_forced_block_is_not_taken_for_its_last_unit(tmp_path):
    (finding,) = hooked(tmp_path, True, blocks, is_forced=True).findings
    assert (finding.cause, finding.units[0], finding.units[-1]) == ("unknown", "layers.1.norm", "layers.1.add#2")


def fused(wrong):
    def run(unit, *args, **kwargs):
        if not isinstance(unit.module, RotaryAttention):
            return NotImplemented
        unit.module.interleaves = unit.name == wrong
        return unit.module.bfloat16()(args[0].bfloat16())

    return run


@pytest.mark.parametrize("wrong", [None, "layers.1.attn"])
def test_a_callback_that_asks_for_blocks_is_judged_by_blocks(wrong):
    run = fused(wrong)
    run.tracer_blocks = ["*.attn"]
    report = tracer.trace(seeded(Decoder), X, target=run, recipe="bf16")
    assert causes(report) == ([("runtime", wrong)] if wrong else [])
    assert sum(unit.target is not None for unit in report.units) == 3


def test_a_callback_gets_no_block_that_it_did_not_ask_for():
    run = fused(None)
    with pytest.raises(InputError, match="runs none of the units"):
        tracer.trace(seeded(Decoder), X, target=run, recipe="bf16", blocks="*.attn")
    run.tracer_blocks = "*.attention"
    with pytest.raises(InputError, match="no module matches"):
        tracer.trace(seeded(Decoder), X, target=run, recipe="bf16")

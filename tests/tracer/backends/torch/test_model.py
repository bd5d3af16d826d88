import copy
from collections import namedtuple

import numpy as np
import pytest

import tracer
from tests.support.commands import case_of
from tracer.core.errors import InputError

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from tests.support.torch_models import Awkward, Function, by_name, normal, padded_encoder, padded_tokens, seeded  # noqa: E402


def opened(module, data, recipe="bf16"):
    case = case_of(module, data, recipe=recipe, emulate=True)
    return case, case.data.load(tuple(range(len(case.data))))


def fingerprint(module):
    parts = [(path, part.training, sorted(vars(part))) for path, part in module.named_modules()]
    return parts, {name: (t.dtype, t.tolist()) for name, t in module.state_dict().items()}


def test_leaves_and_functions_are_units_and_views_are_not():
    case, _ = opened(seeded(Awkward), normal(4, 8))
    assert [unit.name for unit in case.model.units] == [
        *("add", "first", "relu", "add#2", "mul", "setitem"),
        *("shared", "memory", "add#3", "shared#2", "memory#2", "add#4", "max", "gt", "softmax"),
    ]
    units = {unit.name: unit for unit in case.model.units}
    assert (units["shared#2"].nodes, units["shared#2"].inputs) == (("shared",), ("add#3",))
    assert units["add#3"].inputs == ("memory", "input")


class Inferring(Awkward):
    @torch.inference_mode()
    def forward(self, x):
        return super().forward(x + 0 * torch.vmap(torch.sum)(x)[:, None])


@pytest.mark.parametrize("kind", [Awkward, Inferring])
def test_every_kind_of_run_gives_the_modules_own_outputs(kind):
    module, x = seeded(kind), normal(4, 8)
    with torch.no_grad():
        expected = copy.deepcopy(module)(torch.tensor(x))
    case, batch = opened(module, x)
    model, names = case.model, [unit.name for unit in case.model.units]

    def again(step):
        step.emulate(case.setup.points[step.unit.name])  # a trial must not touch the cache or the inputs
        return {tap: value.copy() for tap, value in step.outputs.items()}

    runs = [model.golden(batch, lambda step: again(step) and None), model.follow(batch, again).outputs()]
    for outputs in [*runs, *model.resume(batch, [*({name: again} for name in names), {}])]:
        assert list(outputs) == ["scores", "extras.hidden.0"]
        np.testing.assert_array_equal(outputs["scores"], expected.scores)


def test_a_tap_outlives_the_write_that_follows_it():
    module, x, taps = seeded(Awkward), normal(4, 8), {}
    case, batch = opened(module, x)
    case.model.golden(batch, lambda step: taps.update(step.outputs))
    np.testing.assert_array_equal(taps["first"], module.first(torch.tensor(x)).detach())
    np.testing.assert_array_equal(taps["relu"], np.maximum(taps["first"], 0))


def test_a_change_to_an_in_place_unit_reaches_the_tensor_that_it_writes():
    def body(_, x):
        y = x + 1
        y[:, :2].mul_(2)
        return y

    case, batch = opened(Function(body), np.ones((1, 4), np.float32))
    (outputs,) = case.model.resume(batch, [{"mul": lambda step: {"mul": step.outputs["mul"] + 5}}])
    assert outputs["output"].tolist() == [[9, 9, 2, 2]]


def test_a_branch_that_one_sample_takes_is_traced():
    x = normal(6, 8)
    x[4, 0] = 60
    report = tracer.trace(seeded(Awkward), x, recipe="bf16", batch_size=1)
    assert by_name(report)["rare"].rel_l2_target > 0
    assert [unit.name for unit in report.units][-2:] == ["rare", "softmax"]


@pytest.mark.parametrize("fails", [False, True])
def test_the_module_is_left_as_it_was(fails):
    module = seeded(Awkward).train()
    before, noise = fingerprint(module), torch.get_rng_state()

    def vandal(unit, *args, **kwargs):
        if unit.module is not None:
            for weight in unit.module.half().parameters():
                weight.zero_()
        if fails:
            raise KeyboardInterrupt
        return NotImplemented if unit.name != "first" else args[0]

    if fails:
        with pytest.raises(KeyboardInterrupt):
            tracer.trace(module, normal(4, 8), target=vandal, recipe="bf16")
    else:
        assert "eval mode" in " ".join(tracer.trace(module, normal(4, 8), target=vandal, recipe="bf16").notes)
    assert fingerprint(module) == before
    assert torch.equal(noise, torch.get_rng_state())


def test_impact_is_what_rounding_one_layer_by_hand_does():
    net, x = seeded(nn.Sequential, nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4)), torch.tensor(normal(8, 16))

    def rounded(tensor):
        return tensor.bfloat16().float()

    with torch.no_grad():
        hidden = rounded(nn.functional.linear(rounded(x), rounded(net[0].weight), rounded(net[0].bias)))
        expected = (net[1:](hidden) - net(x)).norm() / net(x).norm()
    assert by_name(tracer.trace(net, x, recipe="bf16"))["0"].impact == pytest.approx(float(expected), rel=1e-3)


def test_all_runs_share_their_random_numbers():
    module = Function(lambda _, x: nn.functional.gumbel_softmax(x + torch.randn(x.shape)))
    assert tracer.trace(module, normal(4, 32), recipe="bf16", emulate=True).outputs[0].rel_l2 < 0.02


def test_golden_runs_without_tf32_and_the_settings_come_back():
    def settings():
        return torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32

    seen = set()
    torch.set_float32_matmul_precision("medium")
    try:
        tracer.trace(Function(lambda _, x: seen.add(settings()) or x * 2), normal(2, 4), recipe="bf16")
        assert (seen, settings()) == ({("highest", False)}, ("medium", True))
    finally:
        torch.set_float32_matmul_precision("highest")


def test_blocks_by_depth_and_by_pattern():
    net = seeded(nn.Sequential, *(nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), nn.Tanh()) for _ in "ab"))
    for choice, names in (({"depth": 1}, ["0", "1"]), ({"depth": 2}, ["0.0", "1.0"]), ({"blocks": "1.0"}, ["1.0"])):
        assert [block.name for block in tracer.trace(net, normal(4, 4), recipe="fp16", **choice).blocks] == names


def test_arrays_find_their_parameters_and_labels_stay_out():
    x, gain = normal(4, 8), np.full((4, 1), 3.0)
    report = tracer.trace(seeded(Awkward), {"labels": np.arange(4), "GAIN": gain, "x": x}, recipe="bf16")
    assert "mul#2" in by_name(report)
    loader = torch.utils.data.DataLoader(list(zip(x, range(4), strict=True)), batch_size=2)
    assert "mul#2" not in by_name(tracer.trace(seeded(Awkward), loader, recipe="bf16"))


def test_a_bf16_module_gets_an_fp32_copy_as_golden():
    module = seeded(nn.Linear, 8, 8).bfloat16()
    report = tracer.trace(module, normal(4, 8), recipe="bf16")
    assert module.weight.dtype == torch.bfloat16
    assert "The reference computes in FP32" in report.notes[0]
    assert report.units[0].rel_l2_target > 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"data": normal(2, 5)}, "does not run on sample 0: first fails with RuntimeError"),
        ({"data": {"a": normal(2, 8), "b": normal(2, 8)}}, "forward takes 'x', 'gain'"),
        ({"device": "tpu"}, "Give cpu, cuda"),
        ({"device": "cuda:99"}, "CUDA devices"),
        ({"recipe": "bf17"}, "bf17"),
        ({"depth": 9}, "nested only"),
        ({"provider": "cpu", "session_options": {"session.a": 1}}, "for an ONNX target"),
        ({"model": Function(lambda _, x: x.shape)}, "returns no tensor"),
        ({"model": nn.LazyLinear(3)}, "without values"),
    ],
)
def test_bad_input_names_its_cause(arguments, words):
    with pytest.raises(InputError, match=words):
        tracer.trace(**{"model": seeded(Awkward), "data": normal(2, 8), "recipe": "bf16"} | arguments)


def test_padding_that_torchs_encoder_drops_is_not_taken_for_lost_accuracy():
    encoder = padded_encoder()
    report = tracer.trace(encoder, padded_tokens(), recipe="bf16")
    assert report.outputs[0].rel_l2 < 0.02
    assert not report.findings
    assert encoder.use_nested_tensor


class Optional(nn.Module):
    def forward(self, x, attention_mask=None, y=None, labels=None):
        return x * 2


@pytest.mark.parametrize(
    ("name", "is_noted"),
    [("attn_mask", True), ("y", True), ("attention_mask", False), ("labels", False), ("class", False)],
)
def test_an_input_that_does_not_reach_the_module_is_noted(name, is_noted):
    case, _ = opened(Optional().eval(), {"x": normal(2, 4), name: normal(2, 4)})
    assert any(f"not given the data's {name!r}" in note for note in case.setup.notes) == is_noted


def test_one_array_for_keywords_alone_and_a_named_tuple_of_outputs():
    class Keywords(nn.Module):
        def forward(self, **inputs):
            return namedtuple("Result", "double half")(inputs["x"] * 2, inputs["x"] / 2)

    case, batch = opened(Keywords(), {"x": np.full((1, 1), 3.0)})
    assert case.model.golden(batch, lambda step: None) == {"double": 6, "half": 1.5}

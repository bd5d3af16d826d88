import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from emulators.affine import INT4, INT8, Affine, DynamicAffine
from emulators.arithmetic import Arithmetic
from emulators.blocks import BlockFloat
from emulators.floats import BF16, FP16, FloatFormat, FloatRounder
from emulators.matching import name_matches, op_family
from emulators.options import RecipeError, parse_options
from emulators.recipe_files import MAX_FILE_BYTES, load_recipe, recipe_to_toml
from emulators.recipes import NAMED_RECIPES, NOT_CHECKED, Recipe, Rule
from tests.support.emulator_checks import quick

MANUAL = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text(encoding="utf-8")
EXAMPLE = re.search(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[1]


def load(folder, text, encoding="utf-8", **options):
    (folder / "mine.toml").write_bytes(text.encode(encoding))
    return load_recipe(str(folder / "mine.toml"), **options)


@pytest.mark.parametrize(
    "names",
    [
        "Conv Conv2d conv1d aten::convolution torch.nn.functional.conv3d",
        "MatMul Linear Gemm matmul __matmul__ aten.addmm.default Conv1D",
        "Add add add_ __add__ __iadd__ __radd__ aten.add.Tensor",
        "LayerNormalization LayerNorm layer_norm",
        "BatchNormalization BatchNorm2d batch_norm",
        "ConvTranspose ConvTranspose2d conv_transpose1d",
    ],
)
def test_operations_have_one_name_in_both_frameworks(names):
    assert len({op_family(name) for name in names.split()}) == 1


def test_different_operations_stay_apart():
    names = ["Conv", "ConvTranspose", "Add", "addcmul", "Mul", "MatMul", "Relu", "LeakyRelu", "Log", "log2"]
    assert len({op_family(name) for name in names}) == len(names)


@pytest.mark.parametrize(
    ("name", "pattern", "expected"),
    [
        ("layers[0].fc", "layers[0].*", True),
        ("layers0.fc", "layers[0].*", False),
        ("layer.2.fc", "layer.[0-3].*", True),
        ("layer.4.fc", "layer.[0-3].*", False),
        ("a[0-3]", "a[0-3]", True),
        ("Fc", "fc", False),
    ],
)
def test_name_patterns(name, pattern, expected):
    assert name_matches(name, pattern) is expected


def test_the_manuals_example(tmp_path):
    recipe = load(tmp_path, EXAMPLE)
    assert recipe.rounder("head[0]", "Linear", "weight") is None
    assert recipe.arithmetic("head[0]", "Linear") is None
    assert recipe.rounder("encoder.1.fc", "Gemm", "weight") == DynamicAffine(INT4, True, -1, 32)
    assert recipe.rounder("encoder.1.fc", "Gemm", "output") == FloatRounder(FP16)
    assert recipe.rule("encoder.1.fc", "Gemm", "weight").label == "name encoder.*; ops MatMul"
    assert recipe.arithmetic("encoder.1.fc", "Gemm") == Arithmetic(accumulator=FloatRounder(FP16), chunk=32)
    own = FloatRounder(FloatFormat("e3m4", 4, -2, 15.5), saturate=True)
    assert recipe.rounder("sum", "__iadd__", "output") == own
    assert recipe.notice == NOT_CHECKED
    assert recipe.unmatched([("head[0]", "Gemm"), ("sum", "Add")]) == ["units pooler", "name encoder.*; ops MatMul"]
    assert load(tmp_path, recipe_to_toml(recipe)) == recipe


def test_letter_case_a_bom_and_crlf_change_nothing(tmp_path):
    clean = load(tmp_path, 'base = "fp16"\n[[rules]]\nname = "a"\nweight = "bf16:rounding=away"\nfidelity = "LoFi"')
    text = 'Base = "FP16"\r\n[[Rules]]\r\nNAME = "a"\r\nWeight = "BFloat16: Rounding = Away"\r\nfidelity = "lofi"'
    assert load(tmp_path, text, "utf-8-sig") == clean


@pytest.mark.parametrize("name", NAMED_RECIPES)
def test_named_recipes_load_save_and_are_in_the_manual(name, tmp_path):
    recipe = load_recipe(name.upper().replace("-", "_"))
    assert recipe == NAMED_RECIPES[name] == load(tmp_path, recipe_to_toml(recipe))
    assert load(tmp_path, recipe_to_toml(replace(recipe, base="", base_rules=0))).rules == recipe.rules
    assert (recipe.notice == NOT_CHECKED) == (name not in ("bf16", "fp16", "w8a8", "nf4"))
    assert f"`{name}`" in MANUAL


def test_options_change_a_named_recipe():
    recipe = load_recipe("tt-bfloat8_b:fidelity=lofi,accumulator=fp32,weight=bfloat4_b,rounding=truncate")
    assert recipe.arithmetic("a", "Conv2d") == Arithmetic("LoFi")
    assert recipe.arithmetic("a", "Add") is None
    assert recipe.rounder("a", "Conv2d", "weight") == BlockFloat(4)
    assert recipe.rounder("a", "LayerNorm", "weight") == FloatRounder(BF16, "truncate")
    assert load_recipe("bf16:weight=fp32").rounder("a", "Conv", "weight") is None


@quick
@given(st.text(min_size=1))
def test_a_kept_unit_survives_saving_whatever_its_name(tmp_path_factory, name):
    recipe = load(tmp_path_factory.mktemp("plan"), recipe_to_toml(load_recipe("fp16-accumulate").keeping([name])))
    assert (recipe.rounder(name, "Conv", "output"), recipe.arithmetic(name, "Conv")) == (None, None)
    assert recipe.rounder(name + "x", "Conv", "output") == FloatRounder(FP16)


def test_a_builder_adds_a_named_recipe(tmp_path):
    def int8(options):
        axis = -1 if options.flag("per_channel", True) else None
        return Recipe("int8", (Rule({"weight": DynamicAffine(INT8, True, axis)}, ops=options.texts("ops")),))

    builders = {"int8": int8}
    recipe = load_recipe("INT8:per-channel=no,ops=Conv+Gemm", builders).keeping(["a"])
    assert recipe.rounder("b", "Gemm", "weight") == DynamicAffine(INT8, True)
    assert load(tmp_path, recipe_to_toml(recipe), builders=builders) == recipe
    with pytest.raises(RecipeError, match="Did you mean 'per_channel'"):
        load_recipe("int8:perchannel=no", builders)


def test_numbers_in_options():
    name, options = parse_options("int8: percentile=99.9, size=16,")
    assert (name, options.number("percentile", 0), options.whole("size", 0, 0, 99)) == ("int8", 99.9, 16)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bf61", "Did you mean 'bf16'"),
        ("", "Use one of: bf16"),
        ("bf16:truncate", "not key=value"),
        ("bf16:rounding=up", "even, away, truncate"),
        ("bf16:saturate=maybe", "true or false"),
        ("bf16:chunk=4", "Add accumulator"),
        ("bf16:accumulator=int8", "plain float"),
        ("tf32:weight=fp32,Weight=bf16", "given twice"),
        ("missing.toml", "cannot be read"),
        (".", "cannot be read"),
    ],
)
def test_a_bad_name_gets_its_fix(text, message):
    with pytest.raises(RecipeError, match=message):
        load_recipe(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no rules"),
        ("base = fp16", "not valid TOML.*line 1"),
        ('version = 2\nbase = "fp16"', "Upgrade"),
        ('bsae = "fp16"', "Did you mean 'base'"),
        ("base = 16", "text in quotes"),
        ('[rules]\nall = "fp32"', "double brackets"),
        ("rules = [1]", "rule 1 is 1"),
        ('[[rules]]\nname = "a"', "rule 1: it sets nothing"),
        ('[[rules]]\nweights = "bf16"', "rule 1: unknown key 'weights'. Did you mean 'weight'"),
        ('[[rules]]\nunits = []\nall = "fp32"', "units is empty"),
        ('[[rules]]\nweight = "int4:block=0"', "rule 1, weight: block is '0'"),
        ('[[rules]]\nweight = "int4:per=block"', "block=32"),
        ('[[rules]]\nweight = "fp7"', "unknown format 'fp7'"),
        ('base = "fp16"\n[formats.mine]\nmantissa_bits = 2', "add min_exponent, largest"),
        ('base = "fp16"\n[formats.BF16]', "no built-in format"),
        ('base = "fp16"\n[formats.a]\nmantissa_bits = 1\nmin_exponent = 0\nlargest = 7', "nearest below is 6"),
        pytest.param("a = " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param("#" * (MAX_FILE_BYTES + 1), "over 4 MiB", id="large"),
    ],
)
def test_a_bad_file_gets_its_fix(text, message, tmp_path):
    with pytest.raises(RecipeError, match=f"mine.toml.*{message}"):
        load(tmp_path, text)


def test_utf16_is_refused_by_name(tmp_path):
    with pytest.raises(RecipeError, match="Save it as UTF-8"):
        load(tmp_path, 'base = "fp16"', "utf-16")


def test_what_a_file_cannot_hold_is_refused():
    for rounder in (Affine(INT8, np.float32(1), np.int8(0)), DynamicAffine(INT8, axis=0)):
        with pytest.raises(RecipeError, match="cannot hold"):
            recipe_to_toml(Recipe("mine", (Rule({"weight": rounder}),)))

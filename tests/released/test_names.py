"""A program written against the release finds every name, keyword, default and flag. More may be added."""

import json
from pathlib import Path

import pytest

import tracer
from tests.released import names
from tests.support import onnx_models as models

RELEASED = json.loads((Path(__file__).with_name("files") / "names.json").read_text("utf-8"))

# These now default to None, which means the released default in every call that the release took.
# test_a_released_call_of_plan_gets_the_released_defaults holds that.
CHOSEN_BY_CALL = {"tracer.plan": ["remedies", "cost"]}


def broken_calls(old, new):
    """The parameters that an old call can no longer give or leave out."""
    broken = [name for name in old if name not in new]
    for name, now in new.items():
        was = old.get(name)
        if was is None:
            holds = "default" in now or now["kind"].startswith("VAR_")
        elif was["kind"] == "KEYWORD_ONLY":
            holds = now["kind"] in ("KEYWORD_ONLY", "POSITIONAL_OR_KEYWORD")
        elif was["kind"].startswith("VAR_"):
            holds = now["kind"] == was["kind"]
        else:
            holds = now["kind"] == was["kind"] and list(new).index(name) == list(old).index(name)
        if not holds or (was and "default" in was and was["default"] != now.get("default")):
            broken.append(name)
    return broken


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (lambda a, b=1, *, c=2, added=None: 0, []),
        (lambda a, b=1: 0, ["c"]),
        (lambda a, b=5, *, c=2: 0, ["b"]),
        (lambda a, *, b=1, c=2: 0, ["b"]),
        (lambda a, added=0, b=1, *, c=2: 0, ["b"]),
        (lambda a, b=1, *, c=2, added: 0, ["added"]),
    ],
)
def test_what_counts_as_a_broken_call(new, broken):
    assert broken_calls(names.parameters(lambda a, b=1, *, c=2: 0), names.parameters(new)) == broken


def test_functions():
    now = names.functions()
    assert {name: broken_calls(old, now[name]) for name, old in RELEASED["functions"].items()} == {
        name: CHOSEN_BY_CALL.get(name, []) for name in RELEASED["functions"]
    }
    assert "InputError" in tracer.__all__ and issubclass(tracer.InputError, ValueError)


@pytest.mark.parametrize("given", ["target", "recipe"])
def test_a_released_call_of_plan_gets_the_released_defaults(given):
    model, data = models.mlp()
    low = {"target": models.static(model, data)} if given == "target" else {"recipe": "int8"}
    report = tracer.plan(model, data, goal="rel_l2<=0.01", **low)
    assert (report.cost, {change.remedy for change in report.changes}) == ("macs", {"float"})


def test_records():
    now = names.records()
    for path, old in RELEASED["records"].items():
        assert broken_calls(old["fields"], now[path]["fields"]) == [], path
        assert set(old["properties"]) <= {*now[path]["properties"], *now[path]["fields"]}, path
        for method, parameters in old["methods"].items():
            assert broken_calls(parameters, now[path]["methods"][method]) == [], (path, method)


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_flags(command):
    old, now = RELEASED["commands"][command], names.commands()[command]
    for flag, was in old.items():
        assert now[flag]["switch"] == was["switch"], flag
        assert now[flag]["repeats"] or not was["repeats"], flag
        is_chosen = flag.lstrip("-") in CHOSEN_BY_CALL.get(f"tracer.{command}", ())
        assert was["required"] or now[flag]["default"] == ("None" if is_chosen else was["default"]), flag
    assert [flag for flag in now if now[flag]["required"] and not old.get(flag, {}).get("required")] == []

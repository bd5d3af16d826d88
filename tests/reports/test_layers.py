"""Imports inside `reports` run one way, those inside functions too."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import reports

ROOT = Path(reports.__file__).parent
# Each may import only itself and those before it.
ORDER = ["errors", "records", "measures", "text", "names", "view", "document", "render", "layouts"]
ORDER += ["rows", "junit", "compare", "kinds", "stored", "__init__"]
FILES = {".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in sorted(ROOT.rglob("*.py"))}


def imported(source):
    """The modules of the package that this source imports, without the package's name."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            whole = [f"{node.module}.{alias.name}" for alias in node.names]
            names += [name if name.removeprefix("reports.") in FILES else node.module for name in whole]
    return {name.partition(".")[2] or "__init__" for name in names if name.split(".")[0] == "reports"}


IMPORTS = {module: imported(file.read_text("utf-8")) for module, file in FILES.items()}


def layer(module):
    return ORDER.index(module.split(".")[0])


def test_the_check_sees_every_form_of_import():
    source = "def f():\n  from reports.kinds import KINDS\nfrom reports import rows, Report\nimport reports.render.page"
    assert imported(source) == {"kinds", "rows", "__init__", "render.page"}


@pytest.mark.parametrize("module", FILES)
def test_no_module_imports_a_later_layer(module):
    assert [other for other in IMPORTS[module] if layer(other) > layer(module)] == []


def test_there_is_no_cycle_within_a_layer():
    assert set(TopologicalSorter(IMPORTS).static_order()) == set(FILES)


def test_renderers_and_layouts_meet_only_in_the_document():
    def used_by(folder):
        return {other for module in FILES if module.startswith(folder) for other in IMPORTS[module]}

    assert {module for module in used_by("render.") if module.startswith("records")} == {
        "records.measures",
        "records.examples",
    }
    assert not [module for module in used_by("layouts.") if module.startswith("render")]

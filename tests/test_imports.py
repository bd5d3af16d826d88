"""Which package may import which, and what stays unloaded until it is needed."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
FRAMEWORKS = ("onnx", "onnx_ir", "onnxruntime", "onnxscript", "openvino", "torch")
FRONT_ENDS = ("tracer.backends.onnx", "tracer.backends.torch")
FORBIDDEN = {
    "emulators": ("tracer", "reports", *FRAMEWORKS),
    "reports": ("tracer", "emulators", *FRAMEWORKS),
    "tracer/analysis": (*FRAMEWORKS, *FRONT_ENDS),
    "tracer/planning": (*FRAMEWORKS, *FRONT_ENDS, "tracer.backends.onnx.edit"),
}


def forbidden_imports(source: str, package: str, forbidden: tuple[str, ...]) -> list[str]:
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return [name for name in names if any(f"{name}.".startswith(f"{banned}.") for banned in forbidden)]


def modules_in(folder: str) -> list[str]:
    files = sorted((ROOT / folder).rglob("*.py"))
    return [".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for file in files]


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_the_import_rule_holds(folder):
    files = sorted((ROOT / folder).rglob("*.py"))
    assert files
    for file in files:
        package = ".".join(file.parent.relative_to(ROOT).parts)
        assert forbidden_imports(file.read_text(encoding="utf-8"), package, FORBIDDEN[folder]) == [], file


@pytest.mark.parametrize(
    "source", ["import torch.nn", "def f():\n  from onnx import helper", "from .. import backends"]
)
def test_the_check_sees_late_and_relative_imports(source):
    assert forbidden_imports(source, "tracer.analysis", FORBIDDEN["tracer/analysis"])


@pytest.mark.parametrize(
    "modules",
    [["tracer.cli"], modules_in("tracer/data"), modules_in("tracer/analysis")],
    ids=["command line", "data", "analysis"],
)
def test_no_framework_is_loaded_by_importing(modules):
    script = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert set(result.stdout.split()).isdisjoint(FRAMEWORKS)

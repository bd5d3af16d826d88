"""Which package may import which, and what stays unloaded until it is needed."""

import ast
import graphlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
FRAMEWORKS = (
    *("onnx", "onnx_ir", "onnxruntime", "onnxscript", "openvino", "torch", "transformers", "gguf", "google"),
    *("ai_edge_litert",),
)
# Each imports only those before it.
LAYERS = [
    *("tracer.core", "tracer.data", "tracer.metrics", "tracer.execution", "tracer.analysis", "tracer.planning"),
    *("tracer.backends.tensor_files", "tracer.backends.hf", "tracer.backends.device"),
    *("tracer.backends.onnx", "tracer.backends.torch", "tracer.backends.gguf", "tracer.backends.litert"),
    *("tracer.demo_model", "tracer.commands", "tracer.testing", "tracer.cli", "tracer.__main__"),
]


def imports_of(source: str, package: str) -> set[str]:
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names |= {f"{module}.{alias.name}" for alias in node.names}
    return names


def module_name(file: Path) -> str:
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


IMPORTS = {
    module_name(file): imports_of(file.read_text("utf-8"), ".".join(file.parent.relative_to(ROOT).parts))
    for folder in ("tracer", "reports", "emulators")
    for file in sorted((ROOT / folder).rglob("*.py"))
}


def is_in(name: str, *packages: str) -> bool:
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def offences(package: str, *forbidden: str) -> list[tuple[str, str]]:
    modules = [module for module in IMPORTS if is_in(module, package)]
    assert modules
    return [(module, name) for module in modules for name in IMPORTS[module] if is_in(name, *forbidden)]


def test_every_module_is_in_a_layer():
    assert [name for name in IMPORTS if name.startswith("tracer.") and not is_in(name, *LAYERS)] == ["tracer.backends"]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    assert offences(layer, *LAYERS[LAYERS.index(layer) + 1 :]) == []


@pytest.mark.parametrize("layer", [one for one in LAYERS if not is_in(one, "tracer.backends", "tracer.demo_model")])
def test_only_the_list_knows_the_backends_and_only_they_know_a_framework(layer):
    backends = [one for one in LAYERS if is_in(one, "tracer.backends") and "tensor_files" not in one]
    assert offences(layer, *FRAMEWORKS, *backends) == []


@pytest.mark.parametrize("folder", ["tracer/commands", "tracer/execution", "tracer/planning", "reports"])
def test_no_shared_code_names_a_backend(folder):
    """Only the reader of old reports may: it knows what they left unsaid."""
    named = re.compile(r"""onnx|gguf|torch|llama|openvino|litert|tflite|["'](module|dump|callback)["']""", re.I)
    files = [file for file in (ROOT / folder).rglob("*.py") if file.name != "released.py"]
    assert files
    assert [(file.name, word) for file in files for word in named.finditer(file.read_text("utf-8"))] == []


@pytest.mark.parametrize(("package", "other"), [("emulators", "reports"), ("reports", "emulators")])
def test_numbers_and_reports_stand_alone(package, other):
    assert offences(package, "tracer", other, *FRAMEWORKS) == []


def test_no_modules_import_each_other_in_a_circle():
    def module_of(name):
        return name if name in IMPORTS else name.rpartition(".")[0]

    needs = {module: {module_of(name) for name in names} - {module} for module, names in IMPORTS.items()}
    del needs["tracer"]  # it loads the commands on first use
    needs["tracer.execution.backend"].remove("tracer.execution.opener")  # for an annotation only
    order = list(graphlib.TopologicalSorter(needs).static_order())
    assert (
        order.index("tracer.core.errors") < order.index("tracer.execution.judge") < order.index("tracer.commands.trace")
    )


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("import torch.nn", "torch"),
        ("def f():\n  from onnx import helper", "onnx"),
        ("from .. import backends", "tracer.backends"),
    ],
)
def test_the_check_sees_late_and_relative_imports(source, name):
    assert any(is_in(found, name) for found in imports_of(source, "tracer.analysis"))


def test_no_framework_is_loaded_by_the_command_line_or_the_engine():
    modules = [name for name in IMPORTS if is_in(name, "tracer.cli", *LAYERS[:6])]
    script = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert set(result.stdout.split()).isdisjoint(FRAMEWORKS)

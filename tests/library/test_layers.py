"""The library's imports go one way."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import sigmoid_losses

ROOT = Path(sigmoid_losses.__file__).parent
# From the bottom up. `custom_loss` loads a framework's package when it is first given a tensor.
LAYERS = [
    "dtypes",
    "errors",
    "labels",
    "ir",
    "ops",
    "definitions",
    "backends",
    "runtime",
    "torch",
    "paddle",
    "custom_loss",
]


def find_imports():
    """Map each module to the modules of the library that it imports, also inside functions."""
    paths = {
        ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path
        for path in ROOT.rglob("*.py")
    }
    modules, imports = {name.removesuffix(".__init__") for name in paths}, {}
    for name, path in paths.items():
        targets = imports[name.removesuffix(".__init__")] = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                targets |= {alias.name for alias in node.names} & modules
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name(
                    "." * node.level + (node.module or ""), name.rpartition(".")[0]
                )
                members = (f"{source}.{alias.name}" for alias in node.names)
                targets |= {member if member in modules else source for member in members} & modules
    return imports


def test_no_module_imports_a_higher_layer_or_the_other_framework():
    imports = find_imports()
    assert len(imports.pop("sigmoid_losses")) == 4
    edges = {
        (module.split(".")[1], target.split(".")[1])
        for module in imports
        for target in imports[module]
    }
    assert [edge for edge in edges if LAYERS.index(edge[0]) < LAYERS.index(edge[1])] == []
    assert ("paddle", "torch") not in edges


def test_there_is_no_import_cycle():
    order = list(graphlib.TopologicalSorter(find_imports()).static_order())
    assert order.index("sigmoid_losses.ir.expression") < order.index("sigmoid_losses.torch")

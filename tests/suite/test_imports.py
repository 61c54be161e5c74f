"""The suite's packages and modules import each other in one direction."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

import lossbench

ROOT = Path(lossbench.__file__).parent


def get_module_name(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


def collect_imports():
    """Return the suite's modules that each one imports, inside functions too."""
    paths = {get_module_name(path): path for path in ROOT.rglob("*.py")}
    graph = {}
    for name, path in paths.items():
        package = name if path.stem == "__init__" else name.rpartition(".")[0]
        graph[name] = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names} & paths.keys()
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                targets = (f"{base}.{alias.name}" for alias in node.names)
                graph[name] |= {t if t in paths else base for t in targets} & paths.keys()
    return graph


@pytest.mark.parametrize("depth", [2, None], ids=["packages", "modules"])
def test_there_is_no_import_cycle(depth):
    graph = {}
    for name, imported in collect_imports().items():
        source, *targets = (".".join(each.split(".")[:depth]) for each in (name, *imported))
        # A package's `__init__` may define a protocol and load the modules that implement it.
        graph.setdefault(source, set()).update(
            t for t in targets if not f"{source}.".startswith(f"{t}.")
        )
    assert graph["lossbench.testing"]
    graphlib.TopologicalSorter(graph).prepare()

"""Source locations and excerpts of a user's code."""

import ast
import inspect
import linecache
import re
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..results.user import SourceExcerpt, SourceLocation

MAX_DOCSTRING_LINES = 6  # an excerpt starts after a longer docstring

type FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


@lru_cache(maxsize=256)
def _shorten_path(path: Path, directory: Path) -> str:
    if path.is_relative_to(directory) and "site-packages" not in path.parts:
        return str(path.relative_to(directory))
    root = path.parent
    while (root / "__init__.py").exists() or (root.parent / "__init__.py").exists():
        root = root.parent
    return str(path.relative_to(root))


def get_display_path(filename: str) -> str:
    """Return `filename` relative to the working directory if inside it, else to its package."""
    return _shorten_path(Path(filename).resolve(), Path.cwd())


def read_source(filename: str) -> str:
    linecache.checkcache(filename)
    return "".join(linecache.getlines(filename))


def parse_source(text: str) -> ast.Module:
    """Return the syntax tree, which is empty if the file has changed into invalid code."""
    try:
        return ast.parse(text)
    except SyntaxError:
        return ast.Module([], [])


@lru_cache(maxsize=32)
def _list_functions(text: str) -> list[FunctionNode]:
    """Return the functions in `text`, each before those nested in it."""
    kinds = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda
    return [node for node in ast.walk(parse_source(text)) if isinstance(node, kinds)]


def make_excerpt(filename: str, function: FunctionNode, with_header: bool = False) -> SourceExcerpt:
    first_line = function.lineno
    if not (with_header or isinstance(function, ast.Lambda)) and len(function.body) > 1:
        docstring = ast.get_docstring(function) or ""
        if docstring.count("\n") >= MAX_DOCSTRING_LINES:
            first_line = function.body[1].lineno
    lines = linecache.getlines(filename)[first_line - 1 : function.end_lineno]
    return SourceExcerpt(get_display_path(filename), first_line, tuple(map(str.rstrip, lines)))


def make_location(
    filename: str, node: ast.expr | ast.stmt | ast.arg, function: SourceExcerpt
) -> SourceLocation:
    end_line = node.end_lineno or node.lineno
    # Column offsets count UTF-8 bytes.
    lines = [line.encode() for line in linecache.getlines(filename)[node.lineno - 1 : end_line]]
    lines[-1] = lines[-1][: node.end_col_offset]
    lines[0] = lines[0][node.col_offset :]
    expression = "\n".join(line.decode().strip() for line in lines)
    expression = re.sub(r"(?<=[(\[])\n|,?\n(?=[)\]])", "", expression).replace("\n", " ")
    return SourceLocation(function.path, node.lineno, end_line, expression, function)


def find_function(filename: str, line: int) -> FunctionNode | None:
    """Return the innermost function of `filename` that contains `line`, decorators included."""
    for node in reversed(_list_functions(read_source(filename))):
        first_line = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        if first_line <= line <= (node.end_lineno or first_line):
            return node
    return None


def find_definition(function: Any) -> tuple[str, FunctionNode] | None:
    """Return the file and the syntax tree of `function`, behind any decorators."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    node = code and find_function(code.co_filename, code.co_firstlineno)
    return (code.co_filename, node) if code and node else None


def locate_parameters(function: Any) -> dict[str, SourceLocation]:
    if (definition := find_definition(function)) is None:
        return {}
    filename, node = definition
    excerpt = make_excerpt(filename, node, with_header=True)
    parameters = (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs)
    locations = {each.arg: make_location(filename, each, excerpt) for each in parameters}
    return {name: replace(location, expression=name) for name, location in locations.items()}


def locate_line(filename: str, line: int) -> SourceLocation | None:
    if (function := find_function(filename, line)) is None:
        return None
    excerpt = make_excerpt(filename, function, with_header=True)
    text = linecache.getline(filename, line).strip()
    return (
        SourceLocation(excerpt.path, line, line, text, excerpt) if line >= function.lineno else None
    )

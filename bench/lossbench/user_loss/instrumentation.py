"""Rewrite a user's functions so that each expression passes its value through a hook.

As pytest does for assertions, the source is parsed and compiled again, with `expression` replaced
by `hook(site_index, expression)`. The new code objects are swapped into the existing functions for
one call, so closures, decorators and instances work unchanged, and nothing stays modified.
"""

import ast
import builtins
import gc
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType
from typing import Any, Literal, NamedTuple

from ..results.user import SourceExcerpt, SourceLocation
from . import source
from .adapters import USER_FRAMEWORKS

HOOK_NAME = "__lossbench_hook__"
_INTERNAL_MODULES = re.compile(
    "({})(\\.|$)".format(
        "|".join(
            [
                "lossbench|sigmoid_losses|numpy|numba|ml_dtypes|typing_extensions",
                *(framework.internal_modules for framework in USER_FRAMEWORKS.values()),
            ]
        )
    )
)

type Hook = Callable[[int, Any], Any]


class Site(NamedTuple):
    """One instrumented expression."""

    location: SourceLocation
    kind: Literal["operation", "variable", "constant"]
    operator: str  # the called function's name or the operator's class name, such as "NotEq"
    operands: tuple[int, ...]  # site indices
    keyword: str | None = None  # the keyword under which it is passed to a call


def is_user_frame(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    is_standard = module.partition(".")[0] in sys.stdlib_module_names
    return not (is_standard or _INTERNAL_MODULES.match(module))


class _Rewriter(ast.NodeTransformer):
    def __init__(self, filename: str, sites: list[Site]) -> None:
        self._filename, self._sites = filename, sites
        self._function: SourceExcerpt | None = None  # None outside function bodies
        self._operands: list[int] = []  # the sites of the expression being visited

    def _wrap_expression(
        self, value: ast.expr, span: ast.expr | ast.stmt, kind: Any, operator: str,
        operands: list[int],
    ) -> ast.expr:  # fmt: skip
        assert self._function is not None
        location = source.make_location(self._filename, span, self._function)
        self._operands.append(index := len(self._sites))
        self._sites.append(Site(location, kind, operator, tuple(operands)))
        call = ast.Call(ast.Name(HOOK_NAME, ast.Load()), [ast.Constant(index), value], [])
        return ast.copy_location(call, span)

    @contextmanager
    def _collect_operands(self) -> Iterator[list[int]]:
        outer, self._operands = self._operands, []
        yield self._operands
        self._operands = outer

    def _visit_function(self, node: Any) -> ast.AST:
        """Rewrite the body only: decorators, defaults and annotations ran at definition."""
        outer, self._function = self._function, source.make_excerpt(self._filename, node)
        with self._collect_operands():
            if isinstance(node, ast.Lambda):
                node.body = self.visit(node.body)
            else:
                node.body = self.visit(ast.Module(node.body, [])).body
        self._function = outer
        return node  # type: ignore[no-any-return]

    def _visit_expression(self, node: Any) -> ast.AST:
        if self._function is None:
            return node  # type: ignore[no-any-return]
        if not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return self.generic_visit(node)
        literal = node.operand if isinstance(node, ast.UnaryOp) else node
        if isinstance(literal, ast.Constant):
            is_number = type(literal.value) in (int, float)
            return self._wrap_expression(node, node, "constant", "", []) if is_number else node
        with self._collect_operands() as operands:
            self.generic_visit(node)
        if isinstance(node, ast.Name | ast.Attribute):
            return self._wrap_expression(node, node, "variable", "", operands)
        operator = node.ops[0] if isinstance(node, ast.Compare) else getattr(node, "op", node)
        return self._wrap_expression(node, node, "operation", type(operator).__name__, operands)

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.FunctionDef() | ast.Lambda():
                return self._visit_function(node)
            case ast.Assert() | ast.Raise() | ast.JoinedStr() | ast.pattern():
                return node
            case ast.Name() | ast.Attribute() | ast.Subscript() | ast.Constant():
                return self._visit_expression(node)
            case ast.BinOp() | ast.UnaryOp() | ast.Compare():
                return self._visit_expression(node)
            case ast.Call() if self._function:
                return self._visit_call(node)
            case ast.AugAssign(target=ast.Name() as target) if self._function:
                return self._visit_augmented_assignment(node, target)
        return self.generic_visit(node)

    def _visit_call(self, node: ast.Call) -> ast.AST:
        with self._collect_operands() as operands:
            if isinstance(node.func, ast.Attribute):
                node.func.value = self.visit(node.func.value)
            node.args = [self.visit(argument) for argument in node.args]
            for keyword in node.keywords:
                count = len(operands)
                keyword.value = self.visit(keyword.value)
                for index in operands[count:]:
                    self._sites[index] = self._sites[index]._replace(keyword=keyword.arg)
        name = getattr(node.func, "attr", getattr(node.func, "id", ""))
        return self._wrap_expression(node, node, "operation", name, operands)

    def _visit_augmented_assignment(self, node: ast.AugAssign, target: ast.Name) -> list[ast.stmt]:
        """`a *= b` becomes `a = hook(a); a *= hook(b); a = hook(a)`."""

        def make_assignment(value: ast.expr) -> ast.stmt:
            return ast.copy_location(ast.Assign([ast.Name(target.id, ast.Store())], value), node)

        with self._collect_operands() as operands:
            before = self._wrap_expression(
                ast.Name(target.id, ast.Load()), target, "variable", "", []
            )
            node.value = self.visit(node.value)
        result, operator = ast.Name(target.id, ast.Load()), type(node.op).__name__
        after = self._wrap_expression(result, node, "operation", operator, operands)
        return [make_assignment(before), node, make_assignment(after)]


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _identify_code(code: CodeType) -> tuple[Any, ...]:
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return code.co_filename, code.co_qualname, code.co_firstlineno, parameters, code.co_freevars


class Instrumenter:
    """Finds the Python functions that a loss runs, and runs them with a hook."""

    def __init__(self, entry_filename: str | None) -> None:
        """The functions of `entry_filename` are instrumented even if it is a framework's file."""
        self.sites: list[Site] = []
        self._entry_filename = entry_filename
        self._filenames: set[str] = set()
        self._rewritten: dict[tuple[Any, ...], CodeType | None] = {}  # None: ambiguous
        self._seen: set[tuple[str, CodeType]] = set()
        self._patches: dict[FunctionType, CodeType] = {}

    def discover(self, call: Callable[[], Any]) -> set[tuple[str, CodeType]]:
        """Run `call`, prepare each user function that it enters, and return their code."""
        entered: set[tuple[str, CodeType]] = set()  # equal code may be in two files

        def record_frame(frame: FrameType, event: str, _: Any) -> None:
            filename = frame.f_code.co_filename
            if event == "call" and (filename == self._entry_filename or is_user_frame(frame)):
                entered.add((filename, frame.f_code))

        previous = sys.getprofile()
        sys.setprofile(record_frame)
        try:
            call()
        finally:
            sys.setprofile(previous)
        codes = [code for _, code in entered - self._seen]
        self._seen |= entered
        for filename in sorted({code.co_filename for code in codes} - self._filenames):
            self._rewrite_file(filename)
        for function in gc.get_referrers(*codes) if codes else ():
            if type(function) is FunctionType and (
                code := self._rewritten.get(_identify_code(function.__code__))
            ):
                self._patches[function] = code
        return entered

    def _rewrite_file(self, filename: str) -> None:
        self._filenames.add(filename)
        tree = source.parse_source(source.read_source(filename))
        tree = ast.fix_missing_locations(_Rewriter(filename, self.sites).visit(tree))
        for code in _walk_code(compile(tree, filename, "exec", dont_inherit=True)):
            key = _identify_code(code)
            self._rewritten[key] = None if key in self._rewritten else code

    @contextmanager
    def install(self, hook: Hook) -> Iterator[None]:
        """Pass the value of each expression of the discovered functions through `hook`."""
        originals = {function: function.__code__ for function in self._patches}
        setattr(builtins, HOOK_NAME, hook)
        try:
            for function, code in self._patches.items():
                function.__code__ = code
            yield
        finally:
            for function, code in originals.items():
                function.__code__ = code
            # A closure that the call created and stored still contains hook calls.
            setattr(builtins, HOOK_NAME, lambda _, value: value)

"""Import a user's file although modules that it imports are missing.

The user's own modules are run one top-level statement at a time, and the names that a failed import
would have bound get stubs. Nothing false enters `sys.modules`, so an import under `try` and the
optional imports of installed libraries behave as they always do.
"""

import __future__

import ast
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NoReturn

# A decorator of a function is taken to leave it unchanged only if its name says so.
_IDENTITY_DECORATORS = re.compile(r"regist|deprecat|export|serializable|docstring", re.IGNORECASE)

stubbed_modules: list[str] = []  # the modules that have stubs
_executing_paths: list[str] = []  # the user's modules whose statements are being run


class StubAccessError(BaseException):
    """A stub was really used. It is no `Exception`, so that no fallback can hide it."""

    def __init__(self, module: str) -> None:
        super().__init__(module)
        self.module = module


class ImportStub:
    """While a file loads it may be looked into, called or used as a type. Nothing else works."""

    def __init__(self, module: str, name: str) -> None:
        self.__module, self.__name = module, name

    def raise_access_error(self, *_: Any) -> NoReturn:
        raise StubAccessError(self.__module)

    def __getattr__(self, name: str) -> "ImportStub":
        if name.startswith("__") and name != "__version__":
            raise AttributeError(name)
        return ImportStub(self.__module, name) if _executing_paths else self.raise_access_error()

    def __call__(self, *arguments: Any, **_: Any) -> Any:
        if not _executing_paths:
            self.raise_access_error()
        first = arguments[0] if len(arguments) == 1 else None
        is_identity = isinstance(first, FunctionType) and _IDENTITY_DECORATORS.search(self.__name)
        return first if isinstance(first, type) or is_identity else self

    def __getitem__(self, _: Any) -> "ImportStub":
        return self if _executing_paths else self.raise_access_error()

    __or__ = __ror__ = __getitem__
    __bool__ = __iter__ = __len__ = __float__ = __index__ = __str__ = __neg__ = raise_access_error
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __rpow__ = (
        raise_access_error
    )
    __truediv__ = __rtruediv__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = (
        raise_access_error
    )
    __mro_entries__ = __instancecheck__ = __enter__ = __exit__ = raise_access_error

    def __eq__(self, other: object) -> bool:
        return self is other if _executing_paths else self.raise_access_error()

    def __hash__(self) -> int:
        return id(self)


def _list_bound_names(node: ast.AST) -> Iterator[str]:
    """The module's names that a statement binds or changes."""
    match node:
        case ast.alias():
            yield node.asname or node.name.partition(".")[0]
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            yield node.name
        case ast.Name(ctx=ast.Store()):
            yield node.id
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _list_bound_names(child)


def _split_statements(tree: ast.Module) -> Iterator[ast.stmt]:
    """With an import of several names split up, so that one missing name costs no other."""
    for node in tree.body:
        if isinstance(node, ast.Import):
            yield from (ast.copy_location(ast.Import([name]), node) for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in node.names:
                yield ast.copy_location(ast.ImportFrom(node.module, [name], node.level), node)
        else:
            yield node


def is_missing_import(error: BaseException) -> bool:
    """Whether `error` names a module, or a module's attribute, that this environment lacks."""
    is_removed = isinstance(error, AttributeError) and isinstance(error.obj, ModuleType)
    return isinstance(error, ImportError) or is_removed


def _find_missing_name(error: BaseException, node: ast.stmt, module: ModuleType) -> str | None:
    """Return the missing module or attribute that made the statement `node` fail, if any."""
    if isinstance(error, StubAccessError):
        return error.module
    if isinstance(error, ImportError):
        return error.name or str(error)
    if isinstance(error, AttributeError) and is_missing_import(error):
        return f"{error.obj.__name__}.{error.name}"  # type: ignore[attr-defined]
    # Python itself rejects some uses of a stub, such as one in an `except` clause.
    values = (vars(module).get(each.id) for each in ast.walk(node) if isinstance(each, ast.Name))
    return next((vars(v)["_ImportStub__module"] for v in values if isinstance(v, ImportStub)), None)


def _execute_statements(module: ModuleType, path: str) -> None:
    flags = 0
    _executing_paths.append(path)
    try:
        for node in _split_statements(ast.parse(Path(path).read_bytes(), path)):
            code = compile(ast.Module([node], []), path, "exec", flags, dont_inherit=True)
            flags |= code.co_flags & __future__.annotations.compiler_flag
            try:
                exec(code, vars(module))
            except (Exception, StubAccessError) as error:
                if (missing := _find_missing_name(error, node, module)) is None:
                    raise
                stubbed_modules.extend({missing} - {*stubbed_modules})
                vars(module).update({n: ImportStub(missing, n) for n in _list_bound_names(node)})
    finally:
        _executing_paths.pop()


class StubbingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if self.is_package(self.name):
            vars(module)["__getattr__"] = self._make_lazy_getattr(module)
        else:
            _execute_statements(module, self.path)

    def _make_lazy_getattr(self, package: ModuleType) -> Callable[[str], Any]:
        """A package's `__init__` often imports a whole toolbox, so it runs only if it is needed."""

        def get_attribute(name: str) -> Any:
            is_private = name.startswith("__") and name not in ("__all__", "__version__")
            if is_private or PathFinder.find_spec(name, package.__path__):
                raise AttributeError(name)
            del vars(package)["__getattr__"]
            _execute_statements(package, self.path)
            return getattr(package, name)

        return get_attribute


class StubbingFinder:
    """Gives `StubbingLoader` the source files that `is_user_file` accepts."""

    def __init__(self, is_user_file: Callable[[Path], bool]) -> None:
        self.is_user_file = is_user_file

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = None if name in sys.builtin_module_names else PathFinder.find_spec(name, path)
        if spec is None or not str(spec.origin).endswith(".py"):
            return None
        spec.loader = StubbingLoader(name, str(spec.origin))
        return spec if self.is_user_file(Path(str(spec.origin))) else None

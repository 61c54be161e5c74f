"""Find and import the object that `FILE.py:NAME` or `module:NAME` names."""

import hashlib
import importlib
import importlib.util
import os
import re
import sys
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ..errors import UsageError
from . import import_stubs


class _ImportTarget(NamedTuple):
    directory: Path  # added to `sys.path`, with the working directory
    module: str | None  # None for a file that is loaded by its path


def parse_loss_spec(text: str) -> str:
    """Return `FILE.py:NAME` or `module:NAME` without spaces and with `~` expanded."""
    location, _, name = (part.strip() for part in text.rpartition(":"))
    if not (location and name):
        raise UsageError(f"{text!r} lacks a name; expected FILE.py:NAME or module:NAME")
    if location.lower().endswith(".py"):
        location = os.path.expanduser(location)  # noqa: PTH111
        if not Path(location).is_file():
            raise UsageError(f"{text}: there is no file {location}")
    return f"{location}:{name}"


@cache
def _resolve_location(location: str) -> _ImportTarget:
    if not location.lower().endswith(".py"):
        return _ImportTarget(Path(), location)
    file = Path(location).resolve()
    package = file.parent
    while (package.parent / "__init__.py").exists():
        package = package.parent
    # An import from its own package works only in a module that is imported as part of it.
    own_import = rf"(?m)^\s*(from\s+\.|(from|import)\s+{re.escape(package.name)}\.)".encode()
    if not re.search(own_import, file.read_bytes()):
        return _ImportTarget(Path(location).parent, None)
    parts = file.with_suffix("").relative_to(package.parent).parts
    return _ImportTarget(Path(os.path.relpath(package.parent)), ".".join(parts))


def _execute_module(location: str, loader: type[SourceFileLoader]) -> ModuleType:
    if (module_name := _resolve_location(location).module) is not None:
        return importlib.import_module(module_name)
    # Under its own name, so that sibling modules import this copy, unless that name is taken.
    stem, path = Path(location).stem, str(Path(location).resolve())
    name = stem if stem not in sys.modules else f"user_{stem}"
    spec = importlib.util.spec_from_file_location(name, path, loader=loader(name, path))  # type: ignore[arg-type]
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def _import_module(location: str) -> tuple[ModuleType, tuple[str, ...]]:
    """Return the module, and the names of the missing modules that were stubbed."""
    directory, module_name = _resolve_location(location)
    roots = [directory.resolve(), Path.cwd()]
    sys.path[:0] = map(str, roots)
    top = importlib.util.find_spec(module_name.partition(".")[0]) if module_name else None
    if top and top.origin:
        roots[0] = Path(top.origin).parent if top.submodule_search_locations else Path(top.origin)
    loaded_before = set(sys.modules)
    try:
        return _execute_module(location, SourceFileLoader), ()
    except Exception as error:
        if not import_stubs.is_missing_import(error):
            raise

    def is_user_file(file: Path) -> bool:
        relative_paths = (file.relative_to(root) for root in roots if file.is_relative_to(root))
        return any("site-packages" not in path.parts for path in relative_paths)

    for name in set(sys.modules) - loaded_before:
        if is_user_file(Path(getattr(sys.modules[name], "__file__", None) or "")):
            del sys.modules[name]
    sys.meta_path.insert(0, import_stubs.StubbingFinder(is_user_file))
    import_stubs.stubbed_modules.clear()
    module = _execute_module(location, import_stubs.StubbingLoader)
    return module, tuple(import_stubs.stubbed_modules)


def load_user_object(spec: str) -> Any:
    location, _, name = spec.rpartition(":")
    value: Any = _import_module(location)[0]
    for part in name.split("."):
        if not hasattr(value, part):
            known = [key for key, each in vars(value).items() if callable(each) and key[0] != "_"]
            raise UsageError(
                f"{location} has no {name!r}; it has {', '.join(known) or 'nothing to call'}"
            )
        value = getattr(value, part)
    if isinstance(value, import_stubs.ImportStub):
        value.raise_access_error()
    return value


def list_stubbed_modules(spec: str) -> tuple[str, ...]:
    return _import_module(spec.rpartition(":")[0])[1]


def format_import_code(spec: str) -> str:
    """Return the lines that import `spec` in a script."""
    location, _, name = spec.rpartition(":")
    top = name.partition(".")[0]
    if list_stubbed_modules(spec):
        return (
            f"from {__name__} import load_user_object\n"
            f"{top} = load_user_object({f'{location}:{top}'!r})"
        )
    directory, module_name = _resolve_location(location)
    paths = f"sys.path[:0] = {list(dict.fromkeys([str(directory), '.']))}"
    if module_name is None:
        return f"import runpy, sys\n{paths}\n{top} = runpy.run_path({location!r})[{top!r}]"
    return f"import sys\n{paths}\nfrom {module_name} import {top}"


def hash_user_sources(spec: str) -> str:
    """Return a digest of the loss's file or package, and of the user's other imported modules.

    Call it after the loss has run, so that imports inside functions count too.
    """
    location, own_packages = spec.rpartition(":")[0], ("__main__", "lossbench", "sigmoid_losses")
    prefixes = tuple({f"{sys.prefix}/lib", f"{sys.base_prefix}/lib"})
    files = {Path(location).resolve()} if Path(location).is_file() else set()
    for name, module in list(sys.modules.items()):
        package, file = name.partition(".")[0], getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and Path(file).is_absolute() and Path(file).is_file():
            is_installed = file.startswith(prefixes) or "site-packages" in file
            if package == location.partition(".")[0] or not (
                package in own_packages or is_installed
            ):
                files.add(Path(file).resolve())
    digests = sorted(hashlib.sha256(file.read_bytes()).digest() for file in files)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:12]

"""A hash of a user's function, and of the user's other code and data that it refers to."""

import hashlib
import pickle
import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

_LIBRARY_DIRECTORIES = [
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
    Path(__file__).parents[2],
]


def compute_code_hash(function: Callable[..., Any]) -> str:
    digest = hashlib.sha256()
    for chunk in _iter_chunks(function, function.__module__, set()):
        digest.update(chunk)
    return digest.hexdigest()


@cache
def read_module_source(module: ModuleType) -> bytes:
    """The module's file as it was when first read, since an edit does not change a module that is already loaded."""
    path = getattr(module, "__file__", None)
    return Path(path).read_bytes() if path and module.__name__ != "__main__" else b""


def _is_user_module(module_name: str | None, root_name: str) -> bool:
    """Whether a module is in the function's own package, or is not part of an installed library."""
    if (module_name or "").partition(".")[0] == root_name.partition(".")[0]:
        return True
    path = getattr(sys.modules.get(module_name or ""), "__file__", None)
    return path is not None and not any(map(Path(path).is_relative_to, _LIBRARY_DIRECTORIES))


def _iter_chunks(value: Any, root_name: str, visited: set[int]) -> Iterator[bytes]:
    if isinstance(value, CodeType):
        yield value.co_code + repr(value.co_names).encode()
        children = list(value.co_consts)
    elif isinstance(value, list | tuple | dict | set | frozenset):
        children = sorted(value, key=repr) if isinstance(value, set | frozenset) else list(value)
        children += value.values() if isinstance(value, dict) else ()
        if isinstance(value, list | dict) and not _mark_visited(value, visited):
            return
    elif isinstance(value, ModuleType):
        if not (_is_user_module(value.__name__, root_name) and _mark_visited(value, visited)):
            return
        yield read_module_source(value)
        children = [member for member in vars(value).values() if isinstance(member, ModuleType | FunctionType | type)]
    elif isinstance(value, FunctionType | type) or hasattr(type(value), "py_func") or hasattr(value, "__wrapped__"):
        if not _mark_visited(value, visited):
            return
        yield getattr(value, "__qualname__", "").encode()
        children = _list_references(value) if _is_user_module(value.__module__, root_name) else []
    else:
        yield _serialize_value(value)
        children = [type(value)]
    for child in children:
        yield from _iter_chunks(child, root_name, visited)


def _mark_visited(value: Any, visited: set[int]) -> bool:
    is_new = id(value) not in visited
    visited.add(id(value))
    return is_new


def _list_references(definition: Any) -> list[Any]:
    """The module of a function or class, and the values that its code can read."""
    # A notebook's module has every cell's variables, most of which are unrelated.
    references: list[Any] = [sys.modules.get(definition.__module__)] * (definition.__module__ != "__main__")
    if isinstance(definition, type):
        return references + [member for name, member in vars(definition).items() if callable(member) or name[0] != "_"]
    if hasattr(definition, "__wrapped__"):
        references.append(definition.__wrapped__)
    if isinstance(definition, FunctionType):
        references += [definition.__code__, definition.__defaults__, *(definition.__kwdefaults__ or {}).values()]
        references += [cell.cell_contents for cell in definition.__closure__ or ()]
        references += [definition.__globals__.get(name) for name in _iter_names(definition.__code__)]
    return references


def _iter_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_names(constant)


def _serialize_value(value: Any) -> bytes:
    try:
        return pickle.dumps(value)
    except pickle.PicklingError, TypeError, AttributeError:
        # Locks, open files and the like hold no data that could be compared between runs.
        return b""

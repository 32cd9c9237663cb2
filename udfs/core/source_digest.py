"""A digest of a module's source and of the modules that it imports: the key of the kernel cache."""

import ast
import hashlib
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path


def hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


@cache
def compute_source_digest(module_name: str, leaf_module: str) -> str | None:
    """Hash a module and all that it imports from epiduck or its own package, or return None if it has no file.

    Machine code includes callees and constants from other modules, and numba alone misses a change in them. Imports
    are read from the source, so the digest does not depend on which lazy imports have been resolved. `leaf_module` is
    hashed, but its imports are not followed.
    """
    source_path = Path(getattr(sys.modules.get(module_name), "__file__", None) or "")
    if not source_path.is_file():
        return None
    packages = {"epiduck", module_name.partition(".")[0]}
    digests, visited = set(), set()
    pending = [(module_name, "*")]
    while pending:
        imported_module, imported_name = request = pending.pop()
        if request in visited or imported_module.partition(".")[0] not in packages:
            continue
        visited.add(request)
        if not (path := source_path if imported_module == module_name else _find_source_path(imported_module)):
            continue
        if imported_module == leaf_module:
            digests.add(hash_bytes(path.read_bytes()))
            continue
        digest, imports = _read_module(imported_module, path)
        digests.add(digest)
        if path.name == "__init__.py" and imported_name != "*":
            # Follow only the name that was imported: a submodule, a re-export, or else the package's own definition.
            if _find_source_path(submodule := f"{imported_module}.{imported_name}"):
                pending.append((submodule, "*"))
                continue
            imports = [binding for binding in imports if binding[0] == imported_name] or imports
        pending += [(source_module, name) for _, source_module, name in imports]
    return hash_bytes("".join(sorted(digests)).encode())


@cache
def _find_source_path(module_name: str) -> Path | None:
    """The source file of a module in a loaded top-level package, found without importing it."""
    package, *parts = module_name.split(".")
    for directory in getattr(sys.modules.get(package), "__path__", ()):
        stem = Path(directory, *parts)
        for path in (stem / "__init__.py", stem.with_suffix(".py")):
            if path.is_file():
                return path
    return None


@cache
def _read_module(module_name: str, path: Path) -> tuple[str, list[tuple[str, str, str]]]:
    """The digest of a module's source, and its imports."""
    source = path.read_bytes()
    package = module_name if path.name == "__init__.py" else module_name.rpartition(".")[0]
    return hash_bytes(module_name.encode() + source), list(_iterate_imports(ast.parse(source), package))


def _iterate_imports(tree: ast.Module, package: str) -> Iterator[tuple[str, str, str]]:
    """Yield (bound name, module, imported name) for each top-level import. A whole module's imported name is `*`."""
    for statement in tree.body:
        if isinstance(statement, ast.Import):
            yield from ((alias.asname or alias.name, alias.name, "*") for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            module_name = resolve_name("." * statement.level + (statement.module or ""), package)
            yield from ((alias.asname or alias.name, module_name, alias.name) for alias in statement.names)

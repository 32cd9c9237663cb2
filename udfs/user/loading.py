"""Finding decorated functions in files, in Python objects and in installed packages."""

import hashlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any
lazy from importlib import metadata

from epiduck.common.messages import EpiduckError, notify
from epiduck.udfs.core.declare import Function
lazy from epiduck.udfs.user import code_hash, decorators, results

ENTRY_POINT_GROUP = "epiduck.functions"

type FunctionSource = str | Path | ModuleType | Callable[..., Any]

# The path and text of each file that has been executed, by module name. A cluster's workers execute them too.
loaded_files: dict[str, tuple[str, bytes]] = {}
_sibling_modules: dict[Path, list[str]] = {}


@dataclass(frozen=True)
class UserFunction:
    function: Callable[..., Any]
    declaration: Function
    # The file that it was loaded from, or None for a Python object, whose globals can change at any time.
    path: Path | None
    initial_hash: str

    @property
    def doc(self) -> str:
        return inspect.getdoc(self.function) or ""

    def compute_hash(self) -> str:
        return self.initial_hash if self.path else code_hash.compute_code_hash(self.function)

    def describe_source(self) -> dict[str, str]:
        """What a commit or an export records: no code, and no directory."""
        file_name = self.path.name if self.path else Path(inspect.unwrap(self.function).__code__.co_filename).name
        return {"name": self.declaration.name, "file": file_name, "sha256": self.compute_hash()}


def find_functions(source: FunctionSource) -> list[UserFunction]:
    """The decorated functions of a file or module, or one decorated function."""
    if isinstance(source, str | Path):
        path = Path(source).expanduser().resolve()
        return _find_in_module(execute_file(str(path), path.read_bytes()), path)
    if isinstance(source, ModuleType):
        return _find_in_module(source, Path(source.__file__ or source.__name__))
    if not (declaration := getattr(source, decorators.DECLARATION_ATTRIBUTE, None)):
        name = getattr(source, "__name__", repr(source))
        raise EpiduckError(f"{name} is not declared. Decorate it, as with @epiduck.feature_function(columns=…).")
    return [UserFunction(source, declaration, None, "")]


def iter_entry_points() -> Iterator[list[UserFunction]]:
    """The functions of each installed package that has an entry point. One that fails to load is only reported."""
    for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            yield find_functions(entry_point.load())
        except Exception as error:
            notify(f"The functions of the entry point {entry_point.value} were not loaded: {error}")


def execute_file(path: str, source: bytes) -> ModuleType:
    """Execute `source` as a module. Python's importer is not used, since its bytecode cache misses a quick edit."""
    name = f"_epiduck_user_{hashlib.sha256(path.encode() + source).hexdigest()[:16]}"
    module = module_from_spec(ModuleSpec(name, SourceFileLoader(name, path), origin=path))
    module.__file__ = path
    sys.modules[module.__name__] = module
    try:
        with _allow_sibling_imports(Path(path).parent):
            exec(compile(decode_source(source), path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[module.__name__]
        cause = str(error) if isinstance(error, EpiduckError) else f"\n{results.format_user_error(error)}"
        raise EpiduckError(f"{path} failed to load: {cause}") from None
    loaded_files[module.__name__] = path, source
    return module


@contextmanager
def _allow_sibling_imports(directory: Path) -> Iterator[None]:
    """Let a file import the modules beside it, as a script can. Each load imports them again, to see any edit."""
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
    for name in _sibling_modules.pop(directory, ()):
        sys.modules.pop(name, None)
    known_names, previous_setting, sys.dont_write_bytecode = set(sys.modules), sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = previous_setting
        new_names = sys.modules.keys() - known_names
        _sibling_modules[directory] = [name for name in new_names if _is_in_directory(name, directory)]


def _is_in_directory(module_name: str, directory: Path) -> bool:
    top_level = module_name.partition(".")[0]
    path = Path(getattr(sys.modules[module_name], "__file__", None) or "")
    return path == directory / f"{top_level}.py" or path.is_relative_to(directory / top_level)


def _find_in_module(module: ModuleType, path: Path) -> list[UserFunction]:
    members: Iterable[Any] = {id(member): member for member in vars(module).values() if callable(member)}.values()
    functions = [
        UserFunction(member, declaration, path, code_hash.compute_code_hash(member))
        for member in members
        if isinstance(declaration := getattr(member, decorators.DECLARATION_ATTRIBUTE, None), Function)
    ]
    if not functions:
        raise EpiduckError(f"{path} declares no function. Decorate one, as with @epiduck.feature_function(columns=…).")
    return functions

"""The users' functions that a session has loaded. A store records only their names, file names and hashes."""

from collections.abc import Iterable
from pathlib import Path

from epiduck.common.messages import EpiduckError
from epiduck.store.catalog.definitions import Definition, describe_function, list_built_in_names
from epiduck.udfs.user.loading import FunctionSource, UserFunction, find_functions, iter_entry_points
lazy from epiduck.store.catalog.syntax import load_system_functions


class UserFunctions(dict[str, UserFunction]):
    """The loaded functions, by lower-case name."""

    @classmethod
    def load(cls, sources: Iterable[FunctionSource] = ()) -> UserFunctions:
        """Load the installed packages' functions, and then `sources`."""
        functions = cls()
        for package_functions in iter_entry_points():
            functions._add_functions(package_functions, replaced_paths=set())
        return functions.extend(sources)

    def extend(self, sources: Iterable[FunctionSource]) -> UserFunctions:
        """Return a copy with `sources` loaded. A file replaces all that it declared when it was last loaded."""
        extended = UserFunctions(self)
        for source in sources:
            functions = find_functions(source)
            extended._add_functions(functions, {function.path for function in functions if function.path})
        return extended

    def describe_sources(self, names: Iterable[str]) -> list[dict[str, str]]:
        """Return the name, file name and source hash of each loaded function among `names`."""
        return [self[name].describe_source() for name in sorted(self.keys() & set(names))]

    def build_options(self, names: Iterable[str]) -> dict[str, list[dict[str, str]]]:
        """Return what a commit's options record of the functions among `names`."""
        sources = self.describe_sources(names)
        return {"functions": sources} if sources else {}

    @property
    def can_change(self) -> bool:
        """Whether any function is a Python object, whose hash follows the variables that it reads."""
        return any(function.path is None for function in self.values())

    def list_definitions(self) -> list[Definition]:
        return [describe_function(function.declaration, function.doc) for function in self.values()]

    def _add_functions(self, functions: list[UserFunction], replaced_paths: set[Path]) -> None:
        for name in [name for name, function in self.items() if function.path in replaced_paths]:
            del self[name]
        for function in functions:
            name = function.declaration.name
            if name in list_built_in_names() or name in load_system_functions():
                raise EpiduckError(f"{name} is the name of a built-in function or view. Rename your function.")
            previous = self.get(name)
            # A notebook's cell that is run again makes a new function of the same name.
            if previous and previous.function is not function.function and (previous.path or function.path):
                first, second = (declared.describe_source()["file"] for declared in (previous, function))
                raise EpiduckError(f"{name} is declared twice, in {first} and in {second}. Rename one.")
            self[name] = function

"""Names that occur in SQL text. This cheap superset of a query's references decides what to install before it runs."""

import re
from collections.abc import Iterable

from epiduck.store.catalog.definitions import get_definition, list_built_in_names
from epiduck.store.format.manifest import MACRO, VIEW, Manifest


def find_mentioned_names(text: str, names: Iterable[str]) -> set[str]:
    """Return the lower-case `names` that occur in `text`, string literals included, as in `source := '…'`."""
    text = text.lower()
    words, unquoted_text = set(re.findall(r"\w+", text)), re.sub("['\"]", "", text)
    return {
        name
        for name in names
        if name in words or (not re.fullmatch(r"\w+", name) and re.sub("['\"]", "", name) in unquoted_text)
    }


def expand_user_definitions(text: str, manifest: Manifest) -> str:
    """Return `text` followed by the SQL of the user-defined views and macros that it mentions transitively."""
    remaining = [entry for entry in manifest.entries.values() if entry.kind in (VIEW, MACRO)]
    while mentioned := find_mentioned_names(text, {entry.name.lower() for entry in remaining}):
        text = "\n".join([text, *(entry.sql for entry in remaining if entry.name.lower() in mentioned)])
        remaining = [entry for entry in remaining if entry.name.lower() not in mentioned]
    return text


def expand_definitions(text: str, manifest: Manifest) -> str:
    """Return `text` followed by the SQL of the user-defined and built-in definitions that it mentions transitively."""
    remaining, fragments = set(list_built_in_names()), [expand_user_definitions(text, manifest)]
    while mentioned := find_mentioned_names(fragments[-1], remaining):
        remaining -= mentioned
        fragments.append(expand_user_definitions("\n".join(get_definition(name).sql for name in mentioned), manifest))
    return "\n".join(fragments)

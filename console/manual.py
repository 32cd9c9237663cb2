"""Help on functions and views, for `.help` and for the reference page."""

import difflib
import re
import textwrap
from collections.abc import Iterable, Iterator
from itertools import groupby

from epiduck.common.messages import EpiduckError, format_list
from epiduck.store.catalog.definitions import Definition, list_definitions

# Arguments that have the same meaning in every function.
COMMON_ARGUMENTS = {
    "factor": "a column of the sample sheet",
    "level": "the value of that column that marks the samples to use",
    "case_level": "the value of that column that marks cases",
    "control_level": "the value of that column that marks controls",
    "sheet": "the table, view or CTE that is the sample sheet",
    "source": "the table, view or CTE that contains the data",
    "features": "a table, view or CTE that lists the keys of the features to keep",
    "pedigree": "the families, whose members are not independent; NULL treats all subjects as unrelated",
    "seed": "the seed of the random number generator",
}


def list_public_definitions(user_definitions: Iterable[Definition] = ()) -> list[Definition]:
    return sorted(
        (definition for definition in [*list_definitions(), *user_definitions] if definition.is_public),
        key=lambda definition: (definition.topic, definition.name),
    )


def find_definition(name: str, user_definitions: Iterable[Definition] = ()) -> Definition:
    definition_by_name = {definition.name: definition for definition in list_public_definitions(user_definitions)}
    normalised_name = name.lower().removesuffix("()")
    if normalised_name not in definition_by_name:
        suggestions = difflib.get_close_matches(normalised_name, definition_by_name, 4, 0.5)
        hint = f"Did you mean {format_list(suggestions)}?" if suggestions else "`.functions` lists them."
        raise EpiduckError(f"epiduck has no function or view {name}. {hint}")
    return definition_by_name[normalised_name]


def list_argument_names(definition: Definition) -> list[str]:
    """Return the argument names in the order of the signature."""
    without_literals = re.sub(r"'(?:[^']|'')*'|\[[^]]*]", "", definition.signature.partition("(")[2])
    return [match[0] for part in without_literals.split(",") if (match := re.search(r"\w+", part))]


def format_help(definition: Definition, columns: str = "") -> Iterator[str]:
    """Yield the help of `definition` as lines of plain text."""
    yield from textwrap.wrap(definition.signature, 100, subsequent_indent="    ")
    yield from (f"{definition.kind} · {definition.topic}", "")
    prose, _, example = definition.doc.partition("Example:")
    yield from prose.rstrip().splitlines()
    common = [name for name in list_argument_names(definition) if name in COMMON_ARGUMENTS]
    if common := [name for name in common if not re.search(rf"^ +{name}\b", prose, re.M)]:
        yield from ("", "Shared arguments:", *(f"    {name}: {COMMON_ARGUMENTS[name]}" for name in common))
    if columns := columns or ", ".join(definition.columns):
        title = "Fields:" if definition.kind in ("aggregate", "scalar") else "Columns:"
        yield from ("", title, *textwrap.wrap(columns, 100, initial_indent="    ", subsequent_indent="    "))
    if example:
        yield from ("", "Example:", *textwrap.indent(definition.example, "    ").splitlines())


def group_by_topic(
    topic: str = "", user_definitions: Iterable[Definition] = ()
) -> Iterator[tuple[str, list[Definition]]]:
    matching = [
        definition
        for definition in list_public_definitions(user_definitions)
        if topic.lower() in definition.topic.lower()
    ]
    if not matching:
        raise EpiduckError(f"No topic matches {topic!r}. The topics are: {format_list(list_topics(), 30)}.")
    return ((name, list(members)) for name, members in groupby(matching, lambda definition: definition.topic))


def list_topics() -> list[str]:
    return sorted({definition.topic for definition in list_public_definitions()})


def render_reference_page() -> str:
    """Return the text of docs/functions.md."""
    lines = ["# Functions and views", "", "Generated from the declarations by `epiduck help --markdown`.", ""]
    lines += ["| Shared argument | Meaning |", "|---|---|"]
    lines += [f"| `{name}` | {meaning} |" for name, meaning in COMMON_ARGUMENTS.items()]
    lines += ["", "| Topic | Names |", "|---|---|"]
    lines += [
        f"| {topic} | {', '.join(f'[{member.name}](#{member.name})' for member in members)} |"
        for topic, members in group_by_topic()
    ]
    for topic, members in group_by_topic():
        lines += ["", f"## {topic[0].upper()}{topic[1:]}"]
        for definition in members:
            prose = definition.doc.partition("Example:")[0].strip()
            prose = re.sub(r"(?m)^ {4}(\w+(?:, \w+)*):", r"- `\1`:", prose)
            prose = re.sub(r"(?m)^ {5,}", "  ", prose)
            lines += [
                "",
                f"### {definition.name}",
                "",
                f"{definition.kind.capitalize()} `{definition.signature}`",
                "",
                prose,
            ]
            if definition.columns:
                lines += ["", f"Returns: {', '.join(f'`{name}`' for name in definition.columns)}."]
            if definition.example:
                lines += ["", "```sql", definition.example, "```"]
    return "\n".join(lines) + "\n"

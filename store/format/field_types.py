"""Validating the types of a dataclass's fields, for values that were read from JSON."""

from collections.abc import Callable
from dataclasses import fields
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin


def validate_fields[T](record: T) -> T:
    """Return `record`, or raise TypeError if a field does not have its annotated type."""
    for name, has_type in _build_field_predicates(record.__class__):  # type: ignore[arg-type]
        if not has_type([getattr(record, name)]):
            raise TypeError(f"the field {name!r} has the wrong type")
    return record


@cache
def _build_field_predicates(record_type: Any) -> list[tuple[str, Callable[[list[Any]], bool]]]:
    return [(field.name, _build_predicate(field.type)) for field in fields(record_type)]


def _build_predicate(hint: Any) -> Callable[[list[Any]], bool]:
    """Return a test of whether all values have the type `hint`. Testing a list at once keeps start-up short."""
    container = get_origin(hint)
    if hint is Any:
        return lambda values: True
    if container not in (list, dict):
        allowed_types = set(get_args(hint)) if container is UnionType else {hint}
        return lambda values: allowed_types.issuperset(map(type, values))
    has_element_type = _build_predicate(get_args(hint)[-1])
    return lambda values: all(
        type(value) is container and has_element_type(value if container is list else list(value.values()))
        for value in values
    )

"""The inputs of the study design that no function declares, and the decisions made during one function call."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import pyarrow as pa

from epiduck.common.messages import notify


@dataclass(frozen=True)
class StudyContext:
    pedigree: pa.Table | None = None
    # By key column (`probe_id` or `gene`), a table of the features on X and Y, with the columns `id` and `chrom`.
    sex_linked: Mapping[str, pa.Table] = field(default_factory=dict)
    decisions: list[str] = field(default_factory=list)


_context: ContextVar[StudyContext | None] = ContextVar("study_context", default=None)


def get_study_context() -> StudyContext:
    return _context.get() or StudyContext()


@contextmanager
def activate_study_context(context: StudyContext) -> Iterator[None]:
    """Run one function call, and then report its decisions in one notice."""
    try:
        with _context.set(context):
            yield
    finally:
        if context.decisions:
            notify(" ".join(dict.fromkeys(context.decisions)))


def record_decision(sentence: str) -> None:
    """Add a sentence to the running call's notice."""
    if context := _context.get():
        context.decisions.append(sentence)
    else:
        notify(sentence)

"""DuckDB's SQL tokenizer, with each token's text and character offsets."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import duckdb

# DuckDB's parser reads Unicode spaces and the byte order mark as whitespace, but `duckdb.tokenize` does not.
# Lone surrogates cannot be encoded. Each becomes one space, which preserves character offsets.
_REPLACED_CHARACTERS = re.compile(r"[^\S\x00-\x7f]|[\u200b-\u200f\u2060\ufeff\ud800-\udfff]")
# Appended to the input. It is a separate token unless the input ends within a string, quoted name or block comment.
_SENTINEL = "\n;"
_KIND_NAMES = {kind.value: name for name, kind in duckdb.token_type.__members__.items()}


class Token(NamedTuple):
    # 'identifier', 'keyword', 'numeric_const', 'string_const', 'operator' or 'comment'
    kind: str
    text: str
    start: int
    # False for a string, quoted name or block comment that lacks its closing delimiter.
    is_terminated: bool = True

    @property
    def end(self) -> int:
        return self.start + len(self.text)


# One statement is inspected several times in succession.
@lru_cache(maxsize=2)
def tokenize_sql(sql: str) -> tuple[Token, ...]:
    """Return the tokens of `sql`, comments included. The text need not be valid or complete SQL."""
    normalised = _REPLACED_CHARACTERS.sub(" ", sql) + _SENTINEL
    encoded = normalised.encode()
    # DuckDB reports only each token's start, as a byte offset.
    boundaries = duckdb.tokenize(normalised)
    tokens, start = [], boundaries[0][0]
    for (byte_start, kind), (byte_end, _) in pairwise(boundaries):
        padded = encoded[byte_start:byte_end].decode()
        tokens.append(Token(_KIND_NAMES[kind.value], sql[start : start + len(padded.rstrip())], start))
        start += len(padded)
    if start < len(sql):
        tokens.append(Token(_KIND_NAMES[boundaries[-1][1].value], sql[start:], start, is_terminated=False))
    return tuple(tokens)


def remove_comments(tokens: Iterable[Token]) -> list[Token]:
    """Return `tokens` without the terminated comments."""
    return [token for token in tokens if token.kind != "comment" or not token.is_terminated]

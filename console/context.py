"""The syntactic context of the cursor in an incomplete statement."""

import re
from dataclasses import dataclass, field

from epiduck.store.tokenizer import tokenize_sql


@dataclass
class FunctionCall:
    """An unclosed function call, with the tokens of each argument so far."""

    function: str
    arguments: list[list[str]] = field(default_factory=lambda: [[]])

    @property
    def argument_name(self) -> str | None:
        """The name of the current argument, if it is passed by name."""
        current = self.arguments[-1]
        return current[0].lower() if current[1:2] in ([":="], ["=>"]) else None

    def get_string_argument(self, position: int | None, name: str) -> str | None:
        """Return the value of the string argument that is passed as `name` or at `position`."""
        for index, argument_tokens in enumerate(self.arguments):
            value_tokens = (
                argument_tokens[2:]
                if [token.lower() for token in argument_tokens[:2]] == [name, ":="]
                else argument_tokens * (index == position)
            )
            if len(value_tokens) == 1 and value_tokens[0].startswith("'"):
                return value_tokens[0][1:-1].replace("''", "'")
        return None


@dataclass(frozen=True)
class CursorContext:
    # The word or unterminated string at the cursor, without its quote. `before` has the preceding tokens.
    word: str
    in_string: bool
    before: list[str]
    calls: list[FunctionCall]

    def get_previous_token(self, steps: int) -> str:
        return self.before[-steps].lower() if len(self.before) >= steps else ""


def split_tokens(text: str) -> list[str]:
    return [token.text for token in tokenize_sql(text) if token.kind != "comment"]


def parse_context(text: str) -> CursorContext:
    """Return the context at the end of `text`."""
    before = split_tokens(text)
    last = before[-1] if before and text.endswith(before[-1]) else ""
    in_string = last.startswith("'") and last.count("'") % 2 == 1
    word = before.pop()[in_string:] if in_string or re.fullmatch(r"\w+", last) else ""
    calls: list[FunctionCall] = []
    for index, token in enumerate(before):
        if token == "(":
            calls.append(FunctionCall(before[index - 1].lower() if index else ""))
        elif token == "[" and calls:
            # A list is one argument, regardless of its commas.
            calls.append(FunctionCall(calls[-1].function, [*calls[-1].arguments[:-1], [*calls[-1].arguments[-1][:2]]]))
            calls[-1].arguments[-1].append("[")
        elif token in (")", "]"):
            del calls[-1:]
        elif token == ";":
            calls.clear()
        elif calls and token == "," and "[" not in calls[-1].arguments[-1]:
            calls[-1].arguments.append([])
        elif calls:
            calls[-1].arguments[-1].append(token)
    return CursorContext(word, in_string, before, calls)

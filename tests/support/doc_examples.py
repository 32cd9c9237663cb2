"""The pages of the manual, and the fenced code blocks in them."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

PROJECT_ROOT = Path(__file__).parents[2]
PAGES = [PROJECT_ROOT / "README.md", *sorted((PROJECT_ROOT / "docs").glob("*.md"))]
_FENCED_BLOCK = re.compile(r"^ *(?P<fence>`{3,}|~{3,})(?P<language>.*)\n(?P<code>(?s:.*?))^ *(?P=fence)$", re.M)


@dataclass(frozen=True)
class CodeBlock:
    page_name: str
    # The preceding level-2 heading; empty before the first.
    section: str
    line_number: int
    language: str
    code: str

    def __str__(self):
        return f"{self.page_name}:{self.line_number}"


def parse_code_blocks(page):
    text = page.read_text(encoding="utf-8")
    for match in _FENCED_BLOCK.finditer(text):
        prefix = text[: match.start()]
        section = ["", *re.findall(r"^## (.*)", prefix, re.M)][-1]
        code = textwrap.dedent(match["code"])
        yield CodeBlock(page.name, section, prefix.count("\n") + 1, match["language"].strip(), code)

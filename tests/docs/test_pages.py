"""The manual's generated page, lists and links are current."""

import re

from support.doc_examples import PAGES, PROJECT_ROOT

from epiduck import cli
from epiduck.console import manual
from epiduck.console.commands import COMMANDS
from epiduck.plots.catalog import FIGURES


def test_every_function_has_a_summary_and_an_example():
    assert [
        definition.name
        for definition in manual.list_public_definitions()
        if not (definition.summary and definition.example)
    ] == []


def test_the_reference_page_is_current():
    page = (PROJECT_ROOT / "docs/functions.md").read_text()
    assert page == manual.render_reference_page(), "run: epiduck help --markdown > docs/functions.md"


def test_every_command_and_figure_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    commands = [command.name or command.callback.__name__ for command in cli.app.registered_commands]
    expected_mentions = [
        *(f"epiduck {name}" for name in commands),
        *(f"`.{name}" for name in COMMANDS),
        *(f"`{name}`" for name in FIGURES),
    ]
    assert [mention for mention in expected_mentions if mention not in text] == []


def test_relative_links_resolve():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []

"""The self-contained HTML report: a store's contents, quality checks, analyses and provenance."""

import base64
import inspect
import io
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from html import escape
from pathlib import Path

from epiduck.common.messages import collect_notices
from epiduck.common.quoting import quote_identifier
from epiduck.plots import drawing, table_format
from epiduck.plots.catalog import FIGURES
from epiduck.plots.report_sections import select_sections
from epiduck.store.catalog import contents
from epiduck.store.catalog.definitions import get_definition
from epiduck.store.catalog.session import Session
from epiduck.store.errors import USER_ERRORS, format_error, is_interrupt
from epiduck.store.format.files import replace_atomically
from epiduck.store.format.manifest import VIEW
from epiduck.version import VERSION

MAX_ROWS, MAX_COMMITS, DPI = 10, 200, 170
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 62rem; margin: 2rem auto;
  padding: 0 1rem; }
h2 { border-bottom: 1px solid #ccc; margin-top: 2.5rem; } h3 { margin-bottom: 0; font-size: 1rem; }
nav a { margin-right: 1rem; white-space: nowrap; color: #0072b2; }
.rows { overflow-x: auto; } table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; }
th, td { padding: 2px 10px; text-align: left; white-space: nowrap; } th { border-bottom: 1px solid #888; }
tr:nth-child(even) { background: #f5f5f5; } .number { text-align: right; }
figure { display: inline-block; vertical-align: top; margin: 1rem 1.5rem 1rem 0; max-width: 100%; }
img { max-width: 100%; } pre { background: #f5f5f5; padding: .6rem; white-space: pre-wrap; font-size: 13px; }
p { margin: .4rem 0; } .aside, summary, figcaption { color: #595959; font-size: 13px; }
"""


def write_report(session: Session, path: Path) -> None:
    session.refresh()
    # A separate session pins every section to one commit, and can cache each view's rows for dependent views.
    with Session(session.root, commit=session.manifest.commit or None, functions=session.functions) as report_session:
        sections = dict(_ReportRenderer(report_session).render_sections())
    title = escape(f"{session.root.name}: epiduck report")
    subtitle = f"Commit {session.manifest.commit} · epiduck {VERSION} · {datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
    page = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
        _render_aside(f"{subtitle} · For research, not diagnosis."),
        "<nav>" + " ".join(f'<a href="#s{index}">{escape(name)}</a>' for index, name in enumerate(sections)) + "</nav>",
        *(f'<h2 id="s{index}">{escape(name)}</h2>\n{body}' for index, (name, body) in enumerate(sections.items())),
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text("\n".join(page) + "\n</html>\n", encoding="utf-8")


class _ReportRenderer:
    def __init__(self, session: Session) -> None:
        self.session, self.manifest = session, session.manifest
        # The temporary table that caches each query's rows, since several figures may use one query.
        self._table_by_query: dict[str, str] = {}

    def render_sections(self) -> Iterator[tuple[str, str]]:
        yield (
            "Contents",
            _render_table(
                ["name", "kind", "size"], contents.list_contents(self.manifest, self.session.synchronizer.fresh)
            ),
        )
        for section in select_sections(self.manifest):
            with collect_notices() as notices:
                parts = [
                    *map(self._render_view, section.views),
                    *(self._render_figure(*figure_entry) for figure_entry in section.figures.items()),
                ]
            yield section.title, "\n".join([*map(_render_aside, dict.fromkeys(notices)), *parts])
        if self.manifest.commit:
            yield "Provenance", self._render_provenance()

    def _render_view(self, name: str) -> str:
        stored_relation = self.manifest.get_relation(name)
        if stored_relation and stored_relation.kind != VIEW:
            return ""
        sql = (
            f"CREATE VIEW {name} {stored_relation.sql}"
            if stored_relation
            else f"CREATE VIEW {get_definition(name).sql}"
        )
        summary = "As defined in this store." if stored_relation else get_definition(name).summary
        head = f"<h3>{escape(name)}</h3><p>{escape(summary)}</p>"
        try:
            self.session.sql(f"CREATE TEMP TABLE _report_{name} AS FROM {quote_identifier(name)}")
        except USER_ERRORS as error:
            return head + _render_error(error)
        if not stored_relation:
            self.session.catalog.replace_view(name, f"FROM _report_{name}")
        rows = self.session.sql(f"FROM _report_{name}")
        count = f"{len(rows):,} row{'s' * (len(rows) != 1)}"
        if "flagged" in rows.columns:
            rows = rows.filter("flagged")
            count = f"{len(rows):,} flagged of {count}"
        preview_rows = rows.limit(MAX_ROWS).fetchall()
        count += f". The first {MAX_ROWS} are shown" * (len(rows) > MAX_ROWS)
        return (
            head
            + _render_table(rows.columns, preview_rows) * bool(preview_rows)
            + _render_aside(f"{count}.")
            + _render_sql(sql)
        )

    def _materialize_query(self, query: str) -> str:
        if query not in self._table_by_query:
            name = f"_report_{len(self._table_by_query)}"
            self.session.sql(f"CREATE TEMP TABLE {name} AS {query}")
            self._table_by_query[query] = name
        return self._table_by_query[query]

    def _render_figure(self, name: str, queries: tuple[str, ...]) -> str:
        summary, (query, *others) = FIGURES[name].summary, queries
        try:
            figure = drawing.draw_figure(self.session, name, self._materialize_query(query))
        except USER_ERRORS as error:
            error_html = f"<h3>{escape(summary)}</h3>{_render_error(error)}"
            return self._render_figure(name, tuple(others)) if others else error_html
        drawing.save_figure(figure, image := io.BytesIO(), "png", DPI)
        source = f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
        width = round(figure.get_figwidth() * 125)
        return (
            f'<figure style="width: {width}px"><img src="{source}" alt="{escape(summary)}">'
            f"<figcaption>{escape(summary)}.</figcaption>{_render_sql(inspect.cleandoc(query))}</figure>"
        )

    def _render_provenance(self) -> str:
        rows = self.session.sql(
            """SELECT "commit", strftime(time, '%Y-%m-%d %H:%M') AS "time (UTC)", version, action,
                array_to_string(changed, ', ') AS changed,
                unnest(if(len(inputs) > 0, inputs, [NULL]), recursive := true)
            FROM history ORDER BY "commit" DESC"""
        )
        preview_rows = rows.limit(MAX_COMMITS).fetchall()
        more = _render_aside("The latest are shown. The view history has them all.") * (
            len(preview_rows) == MAX_COMMITS
        )
        return _render_table([*rows.columns[:-2], "input", "SHA-256"], preview_rows) + more


def _render_table(columns: Sequence[str], rows: Iterable[table_format.Row]) -> str:
    rows = list(rows)
    class_attributes = [
        ' class="number"' * any(table_format.is_number(row[index]) for row in rows) for index in range(len(columns))
    ]

    def render_row(tag: str, values: table_format.Row) -> str:
        texts = ("" if value is None else escape(table_format.format_cell(value)) for value in values)
        return (
            "<tr>"
            + "".join(f"<{tag}{kind}>{text}</{tag}>" for kind, text in zip(class_attributes, texts, strict=True))
            + "</tr>"
        )

    body = "".join(render_row("td", row) for row in rows)
    return f'<div class="rows"><table>{render_row("th", columns)}{body}</table></div>'


def _render_aside(text: str) -> str:
    return f'<p class="aside">{escape(text)}</p>'


def _render_sql(text: str) -> str:
    return f"<details><summary>SQL</summary><pre>{escape(text)}</pre></details>"


def _render_error(error: Exception) -> str:
    if is_interrupt(error):
        raise error
    return _render_aside(f"Not run: {format_error(error).splitlines()[0]}")

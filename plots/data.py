"""Resolving a query's columns to the columns that a figure requires."""

import duckdb

from epiduck.common.messages import EpiduckError, format_list
from epiduck.common.quoting import quote_identifier
from epiduck.plots.catalog import FIGURES, FigureSpec
from epiduck.store.catalog.session import Session

MAX_ROWS = 5_000_000
_NUMERIC = ("int", "float", "double", "decimal")
Relation = duckdb.DuckDBPyRelation


def get_figure_spec(name: str) -> FigureSpec:
    if (key := name.lower().replace("_", "-")) not in FIGURES:
        raise EpiduckError(f"There is no figure {name}. Choose from: {format_list(FIGURES, 30)}.")
    return FIGURES[key]


def query_figure_rows(session: Session, name: str, query: str | None) -> tuple[Relation, dict[str, str]]:
    """Return the rows with the figure's column names, and a map from those names to the query's."""
    figure = get_figure_spec(name)
    if not (query := query or figure.default):
        raise EpiduckError(f"{name} needs a query to draw.")
    rows = session.select_rows(query)
    column_by_role, missing = _match_columns(figure, rows)
    if missing and figure.lookup_query:
        try:
            rows = session.select_rows(f"WITH _chosen AS MATERIALIZED ({rows.sql_query()}\n) {figure.lookup_query}")
            column_by_role, missing = _match_columns(figure, rows)
        except duckdb.BinderException as error:
            missing.append(f"(or enough to look them up by: {str(error).splitlines()[0].partition(': ')[2]})")
    if missing:
        raise EpiduckError(
            f"{name} needs the columns {', '.join(missing)}. The query has: {format_list(rows.columns, 20)}."
        )
    types = dict(zip(rows.columns, rows.types, strict=True))
    for role, column in column_by_role.items():
        if types[column].id == "varchar" and role not in (*_LABELS, "sex", "sites", "affected", "event", "is_case"):
            raise EpiduckError(f"{name} needs numbers, but {column} is text. Cast it, as in {column}::DOUBLE.")
    columns = (
        f"{quote_identifier(column)}{'::DOUBLE' * _is_numeric(types[column]) * (role not in _LABELS)} AS "
        f"{quote_identifier(role)}"
        for role, column in column_by_role.items()
    )
    drawn = rows.project(", ".join(columns)).limit(MAX_ROWS + 1).materialize()
    if not 0 < len(drawn) <= MAX_ROWS:
        problem = f"more than {MAX_ROWS:,} rows. Reduce them, e.g. with USING SAMPLE" if len(drawn) else "no rows"
        raise EpiduckError(f"The query for {name} returns {problem}.")
    return drawn, column_by_role


_LABELS = (
    "group",
    "name",
    "feature",
    "sample_id",
    "subject_id",
    "probe_id",
    "family_id",
    "individual_id",
    "father_id",
    "mother_id",
    "chrom",
)


def _is_numeric(kind: object) -> bool:
    return any(word in kind.id for word in _NUMERIC) and kind.id != "interval"  # type: ignore[attr-defined]


def _match_columns(figure: FigureSpec, rows: Relation) -> tuple[dict[str, str], list[str]]:
    available = {name.lower(): name for name in rows.columns}
    numeric = [name for name, kind in zip(rows.columns, rows.types, strict=True) if _is_numeric(kind)]
    available |= {f"#{index}": name for index, name in enumerate(numeric, 1)}
    column_by_role, missing = {}, []
    for column_spec in figure.columns.split():
        names = column_spec.removesuffix("?").split("|")
        if match := next((available[name] for name in names if name in available), None):
            column_by_role[names[0]] = match
        elif not column_spec.endswith("?"):
            missing.append(" or ".join(names).replace("#", "numeric #"))
    return column_by_role, missing

"""From the name of a table, view or CTE to a Matrix.

A stored assay is read straight from its Parquet parts. Any other relation is collected first.
"""

from collections.abc import Callable, Sequence

import pyarrow as pa

from epiduck.common.arrays import make_contiguous
from epiduck.common.messages import EpiduckError, format_list
from epiduck.common.quoting import quote_literal
from epiduck.genomics.assays import ASSAYS, Assay, find_assay
from epiduck.genomics.matrix import Matrix
from epiduck.udfs.core.collecting import RowCollector
from epiduck.udfs.core.connections import CONNECTION_KEY, QUERY_ID, get_active_state

# Opens a stored assay by name, and rejects one of another kind.
StoredAssays = Callable[[str, Assay], Matrix]
ASSAY_SCHEMA = "assays"
ANY_ASSAY = "any_assay"
ARROW_TYPES = {"VARCHAR": pa.string(), "BIGINT": pa.int64()}


def build_source_macro(assay: Assay | None) -> str:
    """The macro `_<assay>(name)`, whose value `open_matrix` takes. With None it is `_any_assay(name)`.

    A CTE or temporary view can hide a stored table of the same name, so DuckDB's binder has to decide which
    is meant: `assays.<name>.sample_id` is the stored column if the name means the stored view, and else a
    field of the decoy struct. Its type identifies the case, and prunes the scan of a stored table at bind time.
    """
    assay_name, candidates = (assay.name, [assay]) if assay else (ANY_ASSAY, ASSAYS.values())
    names = list(dict.fromkeys(["_decoy", *(name for candidate in candidates for name in _list_columns(candidate))]))
    probe = f"{ASSAY_SCHEMA}.\0n.sample_id"
    # The first row shows the columns, also when there is none. The token is drawn once for each run of the query.
    # Numbering the rows keeps them on one thread, which is faster than several that take turns with the GIL.
    text = f"""
        SELECT {{
            first: any_value(_r),
            token: max(_collect({CONNECTION_KEY}, {QUERY_ID}, (SELECT hash(uuid())), '{assay_name}', _r))
        }} AS _found
        FROM (SELECT COLUMNS({quote_literal(build_columns_pattern(names))}) FROM (
            SELECT row_number() OVER () AS _row, cast_to_type(nullif(_row > 0, true), {probe}) AS _decoy, *
            FROM (SELECT {{\0n: {{sample_id: true}}}} AS {ASSAY_SCHEMA}), \0r
            WHERE typeof({probe}) = 'BOOLEAN'
        )) _r"""
    quoted = """'"' || replace(_name, '"', '""') || '"'"""
    # query_table() hides a relation's schema, so it is left for qualified names and files.
    looked_up = "'query_table(''' || replace(_name, '''', '''''') || ''')'"
    relation = f"""if(regexp_matches(_name, '[."]'), {looked_up}, {quoted})"""
    query = quote_literal(text).replace("\0n", f"' || {quoted} || '").replace("\0r", f"' || {relation} || '")
    return f"_{assay_name}(_name) AS {{name: _name, rows: (SELECT _found FROM query({query}))}}"


def _list_columns(assay: Assay) -> list[str]:
    return ["sample_id", *assay.keys, *assay.values, *assay.attributes, *["_row"] * bool(assay.counter)]


def build_columns_pattern(names: Sequence[str]) -> str:
    """A pattern for COLUMNS() that takes those of the columns that exist."""
    return f"(?i)^(?:{'|'.join(names)})$"


def convert_list_to_table(lists: pa.Array) -> pa.Table:
    """The table that `list(row)` made, empty if there were no rows."""
    return pa.Table.from_struct_array(lists.flatten())


def collect_rows(tokens: pa.ChunkedArray, assays: pa.ChunkedArray, rows: pa.ChunkedArray) -> pa.ChunkedArray:
    """The UDF `_collect`. A relation that lacks a column is rejected later, by name."""
    columns = [field.name.lower() for field in rows.type]
    assay = ASSAYS.get(assays[0].as_py()) or find_assay(columns)
    if assay and not _find_missing_columns(assay, columns):
        get_active_state().ensure_entry(tokens[0].as_py(), lambda: RowCollector(assay)).add_chunk(make_contiguous(rows))
    return tokens


def _find_missing_columns(assay: Assay, columns: Sequence[str]) -> list[str]:
    measure = [] if any(name in columns for name in assay.values) else [next(iter(assay.values))]
    return [name for name in (*assay.keys, "sample_id", *measure) if name not in (*columns, assay.counter)]


def open_matrix(
    value: pa.StructArray, assay: Assay | None, stored: StoredAssays | None, optional: bool
) -> Matrix | None:
    name, rows = value.field("name")[0].as_py(), value.field("rows")
    types = {field.name.lower(): field.type for field in rows.field("first").type}
    if not (assay := assay or find_assay(types)):
        raise EpiduckError(f"{name} is not an assay. It needs the columns of one of: {format_list(ASSAYS)}.")
    if stored and not pa.types.is_boolean(types["_decoy"]):
        return stored(name, assay)
    if missing := _find_missing_columns(assay, list(types)):
        raise EpiduckError(f"{name} has no column {format_list(missing)}. It needs the columns of {assay.name}.")
    if (token := rows.field("token")[0].as_py()) is None:
        if optional:
            return None
        kind = "idat" if assay.name == "intensities" else assay.name.replace("_", "-")
        raise EpiduckError(f"{name} has no rows. Ingest {kind} first, or name another relation with source := '…'.")
    collection: RowCollector = get_active_state().pop_entry(token)
    run_keys = collection.get_run_keys()
    keys = pa.table({key: run_keys[key].cast(ARROW_TYPES[kind]) for key, kind in assay.keys.items() if key in types})
    attributes = {attribute: get_single_value(name, run_keys, attribute) for attribute in assay.attributes}
    return collection.build_matrix(name, keys, attributes, list(types))


def get_single_value(name: str, table: pa.Table, attribute: str) -> str | None:
    """The only known value of a column such as `build`."""
    if attribute not in table.column_names:
        return None
    known = sorted(table[attribute].cast(pa.string()).unique().drop_null().to_pylist())
    if len(known) > 1:
        raise EpiduckError(f"{name} mixes more than one {attribute}: {format_list(known)}. Filter it to one.")
    return known[0] if known else None

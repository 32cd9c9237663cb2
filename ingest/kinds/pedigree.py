"""Pedigrees: plain tables, PLINK's .fam and .ped, and the files of BOADICEA and CanRisk."""

import graphlib
import io
import re
from collections.abc import Callable, Iterator
from itertools import batched
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from epiduck.common.messages import EpiduckError, format_list, notify
from epiduck.genomics.sex import SEX_LABELS
from epiduck.ingest.inputs import Input, make_read_error
from epiduck.ingest.options import Options
from epiduck.ingest.protocol import IngestRequest, ReaderOutput
from epiduck.ingest.tabular.cells import BOOLEAN, NUMBER, TEXT, fold_name
from epiduck.ingest.tabular.containers import make_text_table, open_table
from epiduck.ingest.tabular.delimited import TextTable, reject_repeated_rows
from epiduck.ingest.tabular.layouts import ColumnLayout, parse_aliases, read_layout
from epiduck.ingest.tabular.tables import Table
from epiduck.store.format.manifest import make_entry_key
from epiduck.store.format.transactions import Transaction
from epiduck.store.write.sources import LongSource

_PEDIGREE = ColumnLayout(
    "pedigree",
    "individual_id=iid|indiv_id|indiv|individual|person_id|id|subject_id|sample_id "
    "father_id=father|pat|paternal_id|dad_id|fath_id|dad|sire mother_id=mother|mat|maternal_id|mom_id|moth_id|mom|dam",
    "family_id=family|fid|fam_id|fam|pedigree|ped|pedigree_id|ped_id|kindred_id|kindred|family_name sex=gender "
    "affected=aff|affection|affection_status|affected_status|phenotype|pheno|pheno1 age "
    "twin_id=mz_twin",
    types={"affected": TEXT},
)
_PLINK = ("family_id", "individual_id", "father_id", "mother_id", "sex", "phenotype")
_PLINK_SUFFIX = re.compile(r"(?i)\.(ped|fam)(\.\w+)?$")
_BATCH_ROWS = 2**16
_SEXES = {
    **SEX_LABELS,
    **dict.fromkeys(("0", "-9", "3", "u", "unknown", "other", "?", "-"), None),
}
_AFFECTED_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "affected", "case"), True),
    **dict.fromkeys(("false", "f", "no", "n", "unaffected", "control"), False),
    **dict.fromkeys(("-9", "unknown", "?", "-"), None),
}
_CODES: dict[str, dict[str, bool | None]] = {"0/1": {"0": False, "1": True}, "1/2": {"0": None, "1": False, "2": True}}
# The ages at a first breast cancer in CanRisk's files and in BOADICEA's.
_BREAST_CANCER = ("bc1", "1stbrca")

type ErrorFactory = Callable[[int, str], EpiduckError]


def read_pedigrees(inputs: list[Input], request: IngestRequest) -> Iterator[ReaderOutput]:
    for input_file in inputs:
        table = _read_whitespace_rows(input_file, request.options) or open_table(
            input_file, request.options, _PEDIGREE.matches_header
        )
        is_plink = _name_plink_columns(table)
        source = read_layout(table, _PEDIGREE)
        if batches := list(source.batches):
            source.batches = [_normalise_pedigree(pa.concat_tables(batches), source, request.options, is_plink)]
        yield ReaderOutput("pedigree", source)


def _read_whitespace_rows(input_file: Input, options: Options) -> Table | None:
    """Split rows at any whitespace, as PLINK and CanRisk specify, if a file mixes tabs and spaces or has genotypes."""
    has_genotypes = re.match(rb"(\S+[ \t]+){6}(\w[ \t]+){500}", input_file.head)
    is_canrisk = re.match(rb"(?i)\W*(canrisk|boadicea)", input_file.head)
    is_mixed = b"\t" in input_file.head and re.search(rb"(?m)^[^\s#]+( +[^\s,;]+){5,} *\r?$", input_file.head)
    if not has_genotypes and not (is_mixed and (is_canrisk or _PLINK_SUFFIX.search(input_file.name))):
        return None

    def split_row(line: str) -> list[str]:
        if has_genotypes:
            return line.split(None, 6)[:6]
        return line.rstrip("\n").split("\t" if line.count("\t") > 3 else None)

    rows: list[list[str]] = []
    try:
        with io.TextIOWrapper(io.BufferedReader(input_file.open()), options.encoding or "utf-8-sig") as lines:
            for batch in batched(map(split_row, lines), _BATCH_ROWS, strict=False):
                if len(batch) == _BATCH_ROWS:
                    reject_repeated_rows(input_file.name, ["\t".join(row).encode() for row in batch])
                rows += batch
    except (OSError, UnicodeError, LookupError) as error:
        raise make_read_error(input_file.name, error) from None
    table = make_text_table(input_file, options, rows, _PEDIGREE.matches_header)
    table.rename_columns(input_file.header_by_column)
    return table


def _name_plink_columns(table: Table) -> bool:
    """Name the columns of a headerless file. Returns whether the phenotype uses PLINK's coding."""
    if _PEDIGREE.matches_header(table.names):
        if fold_name(table.names[4 % len(table.names)]).startswith("sex"):
            table.names[4 % len(table.names)] = "sex"
        _name_unrecognised_columns(table)
        return table.find_column("affected aff") is None
    if isinstance(table, TextTable) and len(table.names) < len(_PLINK):
        table.split_at_spaces()
    if (
        not isinstance(table, TextTable)
        or len(table.names) < 5
        or table.names[4].lower().removesuffix(".0") not in {*_SEXES, "na"}
    ):
        raise EpiduckError(
            f"{table.name} is not in PLINK's layout, and lacks one of the columns individual_id, father_id and "
            f"mother_id. Its columns are: {format_list(table.names, 20)}. Name them with --column NAME=HEADER."
        )
    table.treat_header_as_row(_PLINK)
    table.unnamed_columns = False
    return True


def _name_unrecognised_columns(table: Table) -> None:
    """In a .ped or .fam file whose people and parents are where PLINK has them, so are the family and phenotype."""
    aliases = parse_aliases(f"{_PEDIGREE.required} {_PEDIGREE.optional}")
    index_by_name = {name: table.find_column(names) for name, names in aliases.items()}
    is_plink = _PLINK_SUFFIX.search(table.name) and [index_by_name[name] for name in _PLINK[1:4]] == [1, 2, 3]
    unused = {index: name for index, name in enumerate(table.names) if index not in index_by_name.values()}
    if is_plink and index_by_name["family_id"] is None and 0 in unused:
        table.names[0] = "family_id"
    if index_by_name["affected"] is not None:
        return
    phenotypes = [index for index, name in unused.items() if re.search("(?i)affect|pheno|status|disease|trait", name)]
    if is_plink and 5 in phenotypes:
        table.names[5] = "phenotype"
    elif candidates := phenotypes or [index for index in unused if is_plink and index == 5]:
        name = unused[candidates[0]]
        notify(f"{table.name}: affected is NULL. If {name} is the phenotype, pass --column phenotype={name}.")


def _normalise_pedigree(rows: pa.Table, source: LongSource, options: Options, is_plink: bool) -> pa.Table:
    def make_error(row: int, reason: str) -> EpiduckError:
        return EpiduckError(f"{source.name}, {source.describe_row(row)}: {reason}.")

    columns = dict(zip(rows.column_names, rows.columns, strict=True))
    columns.setdefault("family_id", pa.repeat("1", len(rows)))
    # A data frame with numeric and missing parent ids writes them as floats, such as 1.0.
    for name in {*_PLINK[:5], "twin_id"} & columns.keys():
        columns[name] = pc.replace_substring_regex(columns[name], r"^(-?\d+)\.0$", r"\1")
    for name in {"father_id", "mother_id", "twin_id"} & columns.keys():
        columns[name] = pc.if_else(pc.is_in(columns[name], pa.array(["0", "-9", "-"])), None, columns[name])
    if "sex" in columns:
        columns["sex"] = pa.array(_decode_codes(columns["sex"].to_pylist(), _SEXES, "sex", make_error), TEXT)
    if "age" in columns:
        columns["age"] = pc.if_else(pc.equal(rows["age"], -9), None, rows["age"])
    if onset := next((name for name in columns if fold_name(name) in _BREAST_CANCER), None):
        columns |= _decode_breast_cancer(rows[onset].to_pylist(), rows["age"].to_pylist())
    elif "affected" in columns:
        codes = [code and code.removesuffix(".0").replace("−", "-") for code in rows["affected"].to_pylist()]
        if is_plink and any(_parse_number(code) is not None and code not in ("-9", "0", "1", "2") for code in codes):
            notify(f"{source.name}: the phenotype is quantitative, so it is stored as phenotype, and affected is NULL.")
            del columns["affected"]
            columns["phenotype"] = pa.array([None if code == "-9" else _parse_number(code) for code in codes], NUMBER)
        else:
            coding = _CODES[options.affected or _detect_affected_coding(set(codes), is_plink, source.name)]
            columns["affected"] = pa.array(
                _decode_codes(codes, {**_AFFECTED_WORDS, **coding}, "affected", make_error), BOOLEAN
            )
    return pa.table(columns)


def _parse_number(cell: object) -> float | None:
    try:
        return float(str(cell).replace(",", "."))
    except ValueError:
        return None


def _decode_codes(
    codes: list[str | None], meanings: dict[str, Any], column: str, make_error: ErrorFactory
) -> list[Any]:
    for row, code in enumerate(codes):
        if code is not None and code.lower() not in meanings:
            raise make_error(row, f"{column} is {code!r}. It must be one of: {format_list(meanings, 30)}")
    return [code and meanings[code.lower()] for code in codes]


def _detect_affected_coding(codes: set[str | None], is_plink: bool, name: str) -> str:
    if "2" in codes:
        return "1/2"
    if is_plink and {"0", "1"} <= codes:
        raise EpiduckError(
            f"{name}: every phenotype is 0 or 1, which PLINK defines as unknown and unaffected. "
            "Pass --affected 1/2 if that is intended, or --affected 0/1 if 1 means affected."
        )
    if not is_plink and "1" in codes and "0" not in codes:
        notify(f"{name}: affected is 1 for everyone, and was read as true. If 1 means unaffected, pass --affected 1/2.")
    return "1/2" if is_plink else "0/1"


def _decode_breast_cancer(onsets: list[Any], ages: list[float | None]) -> dict[str, pa.Array]:
    """0 means no cancer in `onsets` and unknown in `ages`. AU means a cancer at an unknown age."""
    affected = [None if onset is None else str(onset) != "0" for onset in onsets]
    at_onset = [_parse_number(onset) for onset in onsets]
    age = [
        (onset if is_affected else last) or None
        for is_affected, onset, last in zip(affected, at_onset, ages, strict=True)
    ]
    return {"affected": pa.array(affected, BOOLEAN), "age": pa.array(age, NUMBER), "last_age": pa.array(ages, NUMBER)}


def check_ancestry_cycles(change: Transaction, table: str, inputs: str) -> None:
    """Raise EpiduckError if anyone is their own ancestor in `table`, including rows from earlier ingests."""
    entry = change.get_entry(make_entry_key(table))
    ancestry: graphlib.TopologicalSorter[tuple[str, str]] = graphlib.TopologicalSorter()
    for part in entry.parts if entry else ():
        people = pq.read_table(change.locate_file(part.file), columns=list(_PLINK[:4])).to_pydict().values()
        for family, person, *parents in zip(*people, strict=True):
            ancestry.add((family, person), *((family, parent) for parent in parents if parent))
    try:
        ancestry.prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        raise EpiduckError(
            f"{inputs}: in family {cycle[0][0]}, {cycle[0][1]} would be their own ancestor "
            f"({' is a parent of '.join(person for _, person in cycle[:12])}). Check their parents."
        ) from None

"""Tables that describe samples, or the subjects that they came from."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Floats, to_floats
from epiduck.common.messages import EpiduckError, format_list, notify
from epiduck.genomics.outcomes import parse_events
from epiduck.ingest.checks import ROUNDED_ID, ROUNDED_ID_MESSAGE
from epiduck.ingest.protocol import ReaderOutput
from epiduck.ingest.tabular.cells import TEXT, find_first, fold_name, is_text
from epiduck.ingest.tabular.layouts import parse_aliases, select_other_columns
from epiduck.ingest.tabular.tables import Table
from epiduck.store.write.sources import LongSource

SAMPLE = parse_aliases("sample_id=samples.submitter_id|bcr_sample_barcode|tumor_sample_barcode")["sample_id"]
SUBJECT = (
    "subject_id subject patient_id patient patient_identifier cases.submitter_id case_submitter_id "
    "bcr_patient_barcode case_id individual_id participant_id donor_id"
)
# Names of a subject column that do not mark a header or a table of subjects by themselves.
_OTHER_SUBJECT_COLUMNS = " ".join(
    noun + suffix + geo_suffix
    for suffix in ("id", "barcode", "code", "number", "no", "nr", "num", "name", "")
    for noun in ("subject", "patient", "participant", "individual", "donor", "person", "usubj", "subj", "indiv")
    for geo_suffix in ("", "ch1")
)
# A column such as `patient` or `donor` that holds only these values is a group, not an id.
_GROUP_LABELS = re.compile(r"(?i)[01yn]?|yes|no|true|false|na|(case|control|patient|donor)s?|healthy|normal")
# Sample id column names that are used only if none of `SAMPLE` is present.
_FALLBACK_ID_COLUMNS = "geo_accession barcode basename id name"
_CHIP, _POSITION = "sentrix_id sentrix_barcode slide", "sentrix_position array"


def is_sheet_header(names: Sequence[str]) -> bool:
    known = set(map(fold_name, f"{SAMPLE} {SUBJECT} sentrix_id".split()))
    # A title may be "Sample,batch 3,,,": a header names most of its columns.
    return any(fold_name(name) in known for name in names) and 2 * sum(map(bool, names)) >= len(names)


def read_sheet(table: Table) -> Iterator[ReaderOutput]:
    subject, chip, position = map(table.find_column, (SUBJECT, _CHIP, _POSITION))
    sample = table.find_column(fold_name(table.options.id_column or "") or SAMPLE)
    if sample is None and not table.options.id_column:
        sample = table.find_column(
            _FALLBACK_ID_COLUMNS.removesuffix(" name") if subject is not None else _FALLBACK_ID_COLUMNS
        )
        # R's row names, unless they only number the rows.
        if sample is None and not table.names[0] and not any(row[0].isdigit() for row in table.first_rows[:1]):
            sample = 0
    has_chip_columns = chip is not None and position is not None
    text_columns = {sample, subject, chip, position}
    if subject is None and (subject := table.find_column(_OTHER_SUBJECT_COLUMNS)) == sample:
        subject = None
    if subject is not None and (sample is not None or has_chip_columns) and _is_group_column(table, subject):
        subject = None
    if sample is None and (table.options.id_column or (subject is None and not has_chip_columns)):
        raise EpiduckError(
            f"{table.name} has no column {table.options.id_column or 'sample_id'}. Its columns are: "
            f"{format_list(table.names, 20)}. Select the sample id column with --id-column."
        )
    ids = {
        name: column_index
        for name, column_index in (("sample_id", sample), ("subject_id", subject))
        if column_index is not None
    }
    # A column that serves as an id under another name is kept under its own too.
    renamed = {
        column_index
        for name, column_index in ids.items()
        if fold_name(table.names[column_index]) in (fold_name(name), "")
    }
    selection = {name: (column_index, TEXT) for name, column_index in ids.items()} | select_other_columns(
        table, renamed, list(ids)
    )
    selection = {
        name: (column_index, TEXT if column_index in text_columns else kind)
        for name, (column_index, kind) in selection.items()
    }
    rows = _add_survival_columns(table.read_all(selection), table)
    source = LongSource(name=table.name, batches=[], describe_row=table.describe_row)
    if chip is not None and position is not None and "chip_position" not in map(str.lower, selection):
        rows = _add_chip_positions(rows, table, rows[table.names[chip]], rows[table.names[position]])
    if "sample_id" in rows.column_names:
        yield ReaderOutput("samples", replace(source, batches=[rows]))
    else:
        rows = (
            _merge_case_rows(rows, table)
            if table.find_column("cases.submitter_id case_submitter_id") is not None
            else rows
        )
        yield ReaderOutput("subjects", replace(source, batches=[rows]))


def _is_group_column(table: Table, index: int) -> bool:
    if fold_name(table.names[index]).endswith("id"):
        return False
    labels = table.read_all({"label": (index, TEXT)})["label"].drop_null()
    return len(labels) > 4 and all(_GROUP_LABELS.fullmatch(label.strip()) for label in labels.unique().to_pylist())


def _add_survival_columns(rows: pa.Table, table: Table) -> pa.Table:
    """Add overall survival as `survival_time` (days) and `died`, where TCGA's clinical columns hold its parts."""

    def find_columns(pattern: str) -> list[pa.ChunkedArray]:
        return [rows[name] for name in rows.column_names if re.fullmatch(pattern, fold_name(name.rpartition(".")[2]))]

    def read_days(pattern: str) -> Floats:
        columns = [to_floats(column) for column in find_columns(pattern) if not is_text(column)]
        return np.asarray(np.fmax.reduce([np.full(len(rows), np.nan), *columns]))

    patterns = "vitalstatus", "daystodeath|deathdaysto", "daysto(last)?followup|daystolastknownalive|lastcontactdaysto"
    if not all(map(find_columns, patterns)) or {"survival_time", "died"} & set(map(str.lower, rows.column_names)):
        return rows
    labels = find_columns(patterns[0])[0].cast(TEXT)
    try:
        died = parse_events(labels, "vital_status")
    except EpiduckError as error:
        notify(f"{table.name}: survival_time and died were not derived. {error}")
        return rows
    days = np.select([died == 1, died == 0], [read_days(patterns[1]), read_days(patterns[2])], np.nan)
    negative_count = int((days < 0).sum())
    notify(
        f"{table.name}: survival_time (days) and died were derived from the vital status and the days to death or "
        f"last follow-up.{f' {negative_count:,} negative times are NULL.' * bool(negative_count)}"
    )
    rows = rows.append_column("survival_time", pa.array(days, mask=~(days >= 0)))
    return rows.append_column("died", pa.array(died == 1, mask=np.isnan(died)))


def _add_chip_positions(rows: pa.Table, table: Table, chips: pa.ChunkedArray, positions: pa.ChunkedArray) -> pa.Table:
    """Add `chip_position`, the stem of each array's file names, to an Illumina sample sheet."""
    if (row := find_first(pc.match_substring_regex(chips, ROUNDED_ID))) is not None:
        raise EpiduckError(f"{table.name}, {table.describe_row(row)}: the chip id {chips[row]} {ROUNDED_ID_MESSAGE}.")
    chip_positions = pc.binary_join_element_wise(pc.replace_substring_regex(chips, r"\.0$", ""), positions, "_")
    rows = rows.append_column("chip_position", chip_positions)
    if "sample_id" not in rows.column_names:
        return rows.append_column("sample_id", chip_positions)
    names = rows["sample_id"]
    counts = pc.value_counts(names)
    # One name on several arrays is a technical replicate, and each array is then identified by its chip position.
    repeated = pc.is_in(names, value_set=counts.field("values").filter(pc.greater(counts.field("counts"), 1)))
    rows = rows.set_column(
        0, "sample_id", pc.coalesce(pc.if_else(repeated, chip_positions, names), chip_positions, names)
    )
    if pc.any(pc.and_(repeated, names.is_valid())).as_py():
        rows = rows if "subject_id" in rows.column_names else rows.append_column("subject_id", names)
        return rows.append_column("canonical_id", names)
    return rows


def _merge_case_rows(rows: pa.Table, table: Table) -> pa.Table:
    """GDC lists a case once for each diagnosis and treatment. Keep the values on which its primary rows agree."""
    if primary := next((name for name in rows.column_names if fold_name(name).endswith("isprimarydisease")), None):
        is_primary = pc.equal(pc.utf8_lower(rows[primary].cast(TEXT)), "true").fill_null(False)
        has_primary = pc.is_in(rows["subject_id"], value_set=pc.unique(rows["subject_id"].filter(is_primary)))
        rows = rows.filter(pc.or_(is_primary, pc.invert(has_primary)))
    if "survival_time" in rows.column_names:
        # Each diagnosis has its own last follow-up, and the subject's is the latest.
        latest = rows.group_by("subject_id").aggregate([("survival_time", "max")])
        times = latest["survival_time_max"].take(pc.index_in(rows["subject_id"], latest["subject_id"]))
        rows = rows.set_column(rows.column_names.index("survival_time"), "survival_time", times)
    filled = [name for name in rows.column_names[1:] if rows[name].null_count < len(rows)]
    cases = rows.group_by("subject_id", use_threads=False).aggregate(
        [(name, aggregation) for name in filled for aggregation in ("first", "count_distinct")]
    )
    notify(f"{table.name}: rows were merged into one for each of {len(cases):,} cases.")
    columns = {"subject_id": cases["subject_id"], **dict.fromkeys(rows.column_names[1:], pa.nulls(len(cases)))}
    varies = {name: pc.greater(cases[f"{name}_count_distinct"], 1) for name in filled}
    columns |= {name: pc.if_else(varies[name], None, cases[f"{name}_first"]) for name in filled}
    if varying := [name for name in filled if pc.any(varies[name]).as_py()]:
        notify(
            f"{table.name}: a case with several values of {format_list(varying, 3)} has NULL in those columns. "
            "To query every row, also ingest the file as a table."
        )
    days = next((name for name in filled if re.search(r"(^|\.)age_at_diagnosis$", name.lower())), None)
    if days and "age" not in map(str.lower, columns):
        columns["age"] = pc.divide(columns[days].cast(pa.float64()), 365.25)
    return pa.table(columns)

"""Agilent Feature Extraction files. The last table of a file has one row per spot."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.messages import EpiduckError
from epiduck.ingest.tabular.cells import INTEGER, NUMBER, TEXT, fold_name
from epiduck.ingest.tabular.layouts import get_sample_id
from epiduck.ingest.tabular.tables import Table
from epiduck.store.write.sources import LongSource

# Median signals, as in limma's read.maimages(source = "agilent").
_SPOTS = {
    "spot": ("FeatureNum", INTEGER),
    "probe_id": ("ProbeName", TEXT),
    "gene": ("GeneName SystematicName ProbeName", TEXT),
    "red": ("rMedianSignal", NUMBER),
    "green": ("gMedianSignal", NUMBER),
    "red_background": ("rBGMedianSignal", NUMBER),
    "green_background": ("gBGMedianSignal", NUMBER),
    "is_control": ("ControlType", INTEGER),
}


def is_agilent_header(names: list[str]) -> bool:
    return [fold_name(name) for name in names[:2]] == ["features", "featurenum"]


def _read_columns(table: Table, columns: dict[str, tuple[str, pa.DataType]]) -> pa.Table:
    selection = {}
    for canonical_name, (source_names, kind) in columns.items():
        if (column_index := table.find_column(source_names)) is None:
            raise EpiduckError(
                f"{table.name} has no column {source_names.split()[0]}. Ingest one-colour arrays as expression."
            )
        selection[canonical_name] = (column_index, kind)
    return table.read_all(selection)


def _add_sample_id(table: Table, rows: pa.Table) -> LongSource:
    return LongSource(
        name=table.name,
        batches=[rows.append_column("sample_id", pa.repeat(get_sample_id(table.input_file), len(rows)))],
    )


def read_agilent_spots(table: Table) -> LongSource:
    rows = _read_columns(table, _SPOTS)
    rows = rows.drop_columns("is_control").append_column("is_control", pc.not_equal(rows["is_control"], 0))
    return replace(_add_sample_id(table, rows), describe_row=table.describe_row)


def read_agilent_expression(table: Table) -> LongSource:
    """The mean over each probe's spots, excluding controls: log2(red / green), or the one-colour signal."""
    column = table.options.value or ("gProcessedSignal" if table.find_column("LogRatio") is None else "LogRatio")
    rows = _read_columns(
        table, {"gene": _SPOTS["probe_id"], "value": (column, NUMBER), "control": _SPOTS["is_control"]}
    )
    means = rows.filter(pc.equal(rows["control"], 0)).group_by("gene", use_threads=False).aggregate([("value", "mean")])
    probe_spot_count = len(rows.filter(pc.equal(rows["control"], 0)))
    table.input_file.ledger.skip_rows("control spot", len(rows) - probe_spot_count)
    table.input_file.ledger.skip_rows("averaged with another spot of the probe", probe_spot_count - len(means))
    is_log10 = fold_name(column) == "logratio"
    values = pc.multiply(means["value_mean"], np.log2(10) if is_log10 else 1.0)
    source = _add_sample_id(table, pa.table({"gene": means["gene"], "value": values}))
    return replace(source, attributes={"scale": "log" if is_log10 else "linear"})

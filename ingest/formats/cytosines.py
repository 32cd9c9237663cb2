"""Methylation from sequencing: tables with one row per cytosine, which is stored as the probe chrom:pos."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Bools, to_floats
from epiduck.common.messages import EpiduckError
from epiduck.genomics.chromosomes import normalise_chromosome, normalise_chromosomes
from epiduck.ingest.checks import BETA_TOLERANCE
from epiduck.ingest.tabular.cells import INTEGER, NUMBER, TEXT, find_first, fold_name
from epiduck.ingest.tabular.delimited import TextTable
from epiduck.ingest.tabular.layouts import ColumnLayout, read_layout
from epiduck.ingest.tabular.rules import RowRule, filter_source
from epiduck.ingest.tabular.tables import Table
from epiduck.store.write.sources import LongSource

_PATTERNS = {
    "POS": r"(\d+(\.0|([,.']\d{3})*)|\d([.,]\d+)?[eE]\+\d+)",
    "NUM": r"([-+−]?[\d.,']+([eE][-+]?\d+)?|(?i:na|nan|null|#?n/a)|-)",
    "STRAND": r"([-+*.]|NA)",
}
# For each format without a header: the pattern of a row after its chromosome, and the column names. _ is not read.
_HEADERLESS = {
    "bedGraph": ("POS POS NUM", "cov_start cov_end fraction"),
    "Bismark coverage": ("POS POS NUM NUM NUM", "cov_start cov_end _ n_methylated n_unmethylated"),
    "Bismark cytosine report": (r"POS [-+] NUM NUM( [A-Za-z]+)*", "pos _ n_methylated n_unmethylated context"),
    "dnmtools": (r"POS [-+] C\w\wx? NUM NUM", "bed_start _ context beta depth"),
    "allc": (r"POS [-+] [ACGTNH]+ NUM NUM NUM", "pos _ context n_methylated depth"),
    "CGmap": (r"[CG] POS \S+ \S+ NUM NUM NUM", "_ pos context _ _ n_methylated depth"),
    "methylKit": ("POS POS STRAND POS POS POS", "start end _ coverage numCs numTs"),
    "methylKit's united samples": ("POS POS STRAND( NUM NUM NUM)+", "start end _"),
    "modbam2bed": (
        r"POS POS \d[a-z]+[ACGT] NUM STRAND \S+ \S+ \S+( NUM){2}(( NUM){3,5})?",
        "bed_start _ code called_per_mille strand _ _ _ spanning_depth percent n_unmethylated n_methylated _ _ n_other",
    ),
    "modkit": (r"POS POS \S+ \S+ STRAND( \S+){12,}", "bed_start _ code _ strand _ _ _ depth percent n_methylated"),
    "bedMethyl": (r"POS POS \S+ \S+ STRAND( \S+){5,}", "bed_start _ code _ strand _ _ _ depth percent"),
}
# The SAM specification's codes for modifications other than 5mC (m) and any at a cytosine (C), and their names.
_OTHER_MODIFICATIONS = r"^([hfcgebaonTUAGN]|\d{5,6}|5(hm|f|ca)[CU]|[46]m[AC]|8oxoG)(,|$)"
_FILE_CONTEXT = re.compile(r'[._](CH[GH])\.[^/]*$|(?:^|/)(CH[GH])_(?:context|O[TB]|CTO[TB])_|description=".* (CH[GH]) ')


def name_headerless_columns(table: TextTable) -> None:
    """Name the columns of `table` if its first line is a row of a known format, or a header in methylKit's comments."""
    rows = [
        " ".join(cell or "NA" for cell in _strip_empty_cells(row)).split() for row in [table.names, *table.first_rows]
    ]
    first, *others = rows
    chromosomes = {row[0] for row in others if row}
    if not table.names[0] or not (normalise_chromosome(first[0]).startswith("chr") or first[0] in chromosomes):
        return
    for format_name, (pattern, names) in _HEADERLESS.items():
        expression = re.compile(re.sub("|".join(_PATTERNS), lambda word: _PATTERNS[word[0]], pattern))
        matches = [bool(expression.fullmatch(" ".join(row[1:]))) for row in rows]
        if not matches[0] or 2 * sum(matches) <= len(matches):
            continue
        # Early releases of modkit put spaces between the last columns.
        if len(first) > len(table.names):
            table.split_at_spaces()
        columns = ["chrom", *(name.strip("_") for name in names.split())]
        if format_name == "methylKit's united samples":
            columns += [f"{name}{n + 1}" for n in range(len(first) // 3) for name in ("coverage", "numCs", "numTs")]
        table.allows_ragged_rows = False
        return table.treat_header_as_row(columns[: len(first)])
    if all(re.fullmatch(_PATTERNS["POS"], row[1]) for row in rows if len(row) > 1) and len(first) > 2:
        raise EpiduckError(
            f"{table.name} has no header, and its first row matches no known format: {' '.join(first)[:80]!r}. "
            "Add a header that names chrom, pos (from 1), and n_methylated and depth, or beta."
        )


def _strip_empty_cells(row: list[str]) -> list[str]:
    return row[: max((index + 1 for index, cell in enumerate(row) if cell), default=0)]


def build_site_ids(batch: pa.Table) -> pa.ChunkedArray:
    """Return chrom:pos, with the 1-based position of the first base of each row."""
    if "cov_start" in batch.column_names:
        # Bismark's start equals its end. Its zero-based files, and MethylDackel's, are BED.
        position = pc.add(batch["cov_start"], pc.greater(batch["cov_end"], batch["cov_start"]).cast(INTEGER))
    else:
        position = pc.add(batch["bed_start"], 1) if "bed_start" in batch.column_names else batch["pos"]
    return pc.binary_join_element_wise(normalise_chromosomes(batch["chrom"]), position.cast(TEXT), ":")


def _convert_counts(batch: pa.Table) -> pa.Table:
    """Compute β and depth from the layout's count columns."""
    columns = dict(zip(batch.column_names, batch.columns, strict=True))
    if "n_unmethylated" in columns:
        columns["depth"] = pc.add(columns["n_methylated"], columns["n_unmethylated"])
        if "n_other" in columns:
            columns["depth"] = pc.add(columns["depth"], columns["n_other"])
    elif "spanning_depth" in columns:
        # modbam2bed's coverage includes reads without a call, and its score is the share of the others.
        called = pc.multiply(columns["spanning_depth"], pc.divide(columns["called_per_mille"], 1000.0))
        columns["depth"] = pc.round(called).cast(INTEGER)
    if "n_methylated" in columns:
        columns["beta"] = pc.divide(columns["n_methylated"].cast(NUMBER), columns["depth"].cast(NUMBER))
    elif "percent" in columns:
        columns["beta"] = pc.divide(columns["percent"], 100.0)
    elif "fraction" in columns:
        columns["beta"] = columns["fraction"]
    if "depth" in columns:
        columns["beta"] = pc.if_else(pc.equal(columns["depth"], 0).fill_null(False), None, columns["beta"])
    columns["probe_id"] = build_site_ids(batch)
    names = ("probe_id", "sample_id", "beta", "depth", "build", "strand")
    return pa.table({name: columns[name] for name in names if name in columns})


_TYPES = {
    **dict.fromkeys(("pos", "end_pos", "bed_start", "cov_start", "cov_end"), INTEGER),
    **dict.fromkeys(("n_methylated", "n_unmethylated", "n_other", "spanning_depth"), INTEGER),
    **dict.fromkeys(("percent", "fraction", "called_per_mille"), NUMBER),
}
_METHYLATED = "n_methylated=methylated|count_methylated|meth_count|numCs|count_modified|C_count"
_UNMETHYLATED = "n_unmethylated=unmethylated|count_unmethylated|unmeth_count|numTs"
_INTERVAL = "chrom cov_start=start cov_end=end"
_DEPTH = "depth=coverage|total|valid_coverage|CT_count"
_BEDGRAPH = "chrom cov_start cov_end fraction"
LAYOUTS = [
    ColumnLayout(
        "methylation",
        required,
        f"{optional} context" + " strand" * ("code" in required),
        marker,
        types=_TYPES,
        postprocess=_convert_counts,
    )
    for required, optional, marker in (
        ("chrom bed_start code spanning_depth called_per_mille percent", "n_methylated n_unmethylated n_other", ""),
        (f"chrom bed_start=chromStart code=name {_DEPTH} percent=percent_modified", _METHYLATED, ""),
        (f"chrom pos {_METHYLATED} {_UNMETHYLATED}", "", ""),
        # methylKit's start counts from 1.
        ("chrom pos=start n_methylated=numCs n_unmethylated=numTs", "end_pos", "numCs numTs"),
        (f"chrom pos {_METHYLATED}|X {_DEPTH}|N", "", ""),
        (f"chrom pos=base|start {_DEPTH} percent=freqC", "", "freqC"),
        (f"chrom pos {_DEPTH} percent", "", ""),
        (f"{_INTERVAL} {_METHYLATED} {_UNMETHYLATED}", "", ""),
        (f"{_INTERVAL} {_METHYLATED} {_DEPTH}", "", ""),
        (f"{_INTERVAL} beta", _DEPTH, ""),
        (_BEDGRAPH, "", ""),
        ("chrom bed_start beta depth", "", ""),
        ("chrom pos beta", _DEPTH, ""),
        ("chrom pos=start n_methylated=numCs1 n_unmethylated=numTs1", "end_pos", "numCs1 numTs1"),
    )
]


def is_bedgraph(layout: ColumnLayout | None) -> bool:
    """Whether the layout's values may be fractions, or percentages as Bismark writes them."""
    return layout is not None and layout.required == _BEDGRAPH


def has_percentages(table: Table) -> bool:
    """Whether a bedGraph's first batch has a value that is too large for a fraction."""
    for batch in table.read_batches({"fraction": (table.names.index("fraction"), NUMBER)}):
        return bool((pc.max(batch["fraction"]).as_py() or 0) > 1 + BETA_TOLERANCE)
    return False


def classify_context(bases: str) -> str:
    """Return CG, CHG or CHH for a context name, or for the bases around a cytosine. Otherwise return `bases`."""
    name = bases.upper().replace("CPG", "CG").removesuffix("X")
    if len(name) == 5 and name[2] == "G":
        name = name[::-1].translate(str.maketrans("ACGT", "TGCA"))
    # Four or five bases start one or two bases upstream of the cytosine.
    name = name[-3:]
    if name.startswith("CG"):
        return "CG"
    return f"CH{'G' if name[2] == 'G' else 'H'}" if re.fullmatch("C[ACTHX][ACGTH]", name) else bases


def _build_rules(table: Table, layout: ColumnLayout) -> list[RowRule]:
    context, code = (table.options.context or "CG").upper(), table.options.value
    declared = _FILE_CONTEXT.search(table.name) or _FILE_CONTEXT.search("\n".join(table.preamble))
    file_context = declared and declared[declared.lastindex or 0]

    def match_other_modification(batch: pa.Table) -> pa.ChunkedArray:
        if code:
            return pc.invert(pc.match_substring_regex(batch["code"], f"^{re.escape(code)}(,|$)"))
        return pc.match_substring_regex(batch["code"], _OTHER_MODIFICATIONS)

    def match_other_context(batch: pa.Table) -> pa.ChunkedArray | None:
        if "context" in batch.column_names:
            column, contexts = batch["context"], pc.unique(batch["context"]).drop_null().to_pylist()
            others = [name for name in contexts if classify_context(name) != context]
        elif "code" in batch.column_names and any(other for other in table.first_rows if "," in "".join(other[3:4])):
            # modkit names a motif after the code, as in m,CHH,0.
            column, codes = batch["code"], pc.unique(batch["code"]).drop_null().to_pylist()
            others = [name for name in codes if "," in name and classify_context(name.split(",")[1]) != context]
        else:
            return pa.repeat(True, len(batch)) if file_context not in (None, context) else None
        return pc.is_in(column, pa.array(others, TEXT)) if others else None

    rules = [RowRule("another modification", match_other_modification)] if "code" in layout.required else []
    return [*rules, RowRule(f"not in {context} context (see --context)", match_other_context)]


def _is_merged_cpg_file(table: Table) -> bool:
    """Whether Bismark merged the strands, which gives the 1-based positions of C and G, and six decimals."""
    rows = [row for row in table.first_rows if len(row) > 3]
    if "cov_start" not in table.names or not all(row[1].isdigit() and row[2].isdigit() for row in rows):
        return "merged_CpG_evidence" in table.name and "cov_start" in table.names
    return all(int(row[2]) == int(row[1]) + 1 for row in rows) and (
        "merged_CpG_evidence" in table.name
        or ("n_methylated" in table.names and all(re.fullmatch(r"\d+\.\d{6}", row[3]) for row in rows))
    )


def read_cytosines(table: Table, layout: ColumnLayout) -> Iterator[LongSource]:
    """Yield one source, or one for each sample of methylKit's united table."""
    is_merged = _is_merged_cpg_file(table)

    def convert_batch(batch: pa.Table, sample: str | None = None) -> pa.Table:
        if is_merged:
            batch = batch.drop_columns("cov_end").rename_columns({"cov_start": "pos"})
        if "end_pos" in batch.column_names:
            is_region = pc.greater(pc.subtract(batch["end_pos"], batch["pos"]), 1)
            if (row := find_first(is_region)) is not None:
                raise EpiduckError(
                    f"{table.name} has regions, such as {batch['pos'][row]}-{batch['end_pos'][row]}, not cytosines. "
                    "Ingest it as regions, or give each a probe_id."
                )
        if sample:
            batch = batch.drop_columns("sample_id").append_column("sample_id", pa.repeat(sample, len(batch)))
        return _convert_counts(batch)

    layout = replace(layout, rules=_build_rules(table, layout), postprocess=convert_batch)
    if "numCs1" not in layout.required:
        source = read_layout(table, layout)
        if "code" in layout.required and table.find_column("strand") is not None:
            source = replace(source, batches=_align_batches_to_sites(source.batches))
            source = filter_source(source, [RowRule("the shallower strand at a position", _match_shallower_strand)])
        yield source
        return
    for number, sample in enumerate(_list_united_samples(table), 1):
        required = layout.required.replace("1", str(number))
        yield read_layout(table, replace(layout, required=required, postprocess=partial(convert_batch, sample=sample)))


def _align_batches_to_sites(batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Move batch boundaries so that two adjacent rows of one site are in the same batch."""
    carried: list[pa.Table] = []
    for batch in batches:
        rows = pa.concat_tables([*carried, batch])
        end = len(rows) - 1 - (len(rows) > 1 and rows["probe_id"][-1] == rows["probe_id"][-2])
        carried = [rows.slice(end)]
        if end:
            yield rows.slice(0, end)
    yield from carried


def _match_shallower_strand(batch: pa.Table) -> Bools | None:
    """A pileup lists both strands of a position where some reads differ from the reference. The deeper is retained."""
    left, right = batch.slice(0, len(batch) - 1), batch.slice(1)
    is_pair = pc.and_(pc.equal(left["probe_id"], right["probe_id"]), pc.not_equal(left["strand"], right["strand"]))
    if not pc.any(is_pair).as_py():
        return None
    rows, depth = np.flatnonzero(is_pair.fill_null(False)), to_floats(batch["depth"])
    mask = np.zeros(len(batch), bool)
    mask[rows + ~(depth[rows + 1] > depth[rows])] = True
    return mask


def _list_united_samples(table: Table) -> list[str]:
    count = sum(bool(re.fullmatch(r"numcs\d+", fold_name(name))) for name in table.names)
    declared = re.search(r"(?m)^#SI:(.*)", "\n".join(table.preamble))
    names = table.options.sample or (declared[1].replace(";", ",") if declared else "")
    if len(samples := [name.strip() for name in names.split(",") if name.strip()]) != count or len({*samples}) < count:
        raise EpiduckError(
            f"{table.name} has methylKit's counts for {count} samples, but no ids for them. "
            f"Name all {count} in order, as in --sample A,B."
        )
    return samples

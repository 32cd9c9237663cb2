"""Genes, transcripts and their parts, from GTF, GFF3, BED and plain tables."""

import re
from collections.abc import Iterator
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.messages import EpiduckError, format_list, notify
from epiduck.genomics.builds import detect_build
from epiduck.ingest.formats.bed import BedFile, open_intervals
from epiduck.ingest.inputs import Input
from epiduck.ingest.protocol import IngestRequest, ReaderOutput
from epiduck.ingest.tabular.cells import INTEGER, TEXT, find_first
from epiduck.ingest.tabular.containers import open_table
from epiduck.ingest.tabular.delimited import TextTable
from epiduck.ingest.tabular.rules import RowRule
from epiduck.store.engine import open_duckdb
from epiduck.store.write.sources import LongSource

_FEATURE_LINE = re.compile(rb"(?m)^[^#\t\r\n]*\t[^\t\r\n]*\t[^\t\r\n]+\t\d+\t\d+\t[^\t\r\n]*\t[-+.?]\t[012.]\t")
_COLUMNS = {"chrom": 0, "feature": 2, "start_pos": 3, "end_pos": 4, "strand": 6, "attributes": 8}
_GTF = {
    "gene_id": "gene_id",
    "gene": "gene_name|gene",
    "biotype": "gene_type|gene_biotype",
    "transcript_id": "transcript_id",
}
_GFF3 = _GTF | {"gene": "gene_name", "own_type": "biotype", "id": "ID", "parents": "Parent", "name": "Name"}
_LOCATION = "chrom, start_pos, end_pos, strand"

# A GFF3 row references only its parents, so gene and transcript ids are propagated recursively.
_LINEAGE = f"""
WITH RECURSIVE listed AS (
    SELECT *, unnest(coalesce(string_split(parents, ','), [NULL])) AS parent,
        regexp_replace(url_decode(id), '^(gene|transcript|rna)[:-]', '') AS plain_id,
        regexp_matches(feature, '(?i)rna$|transcript$|gene_segment$') AS is_transcript
    FROM input_rows
),
lineage AS (
    SELECT id, {_LOCATION}, line, 0 AS depth,
        CASE WHEN is_transcript THEN 'transcript' WHEN feature ILIKE '%gene' THEN 'gene' ELSE feature END AS feature,
        coalesce(gene, name) AS gene, coalesce(gene_id, plain_id) AS gene_id, coalesce(biotype, own_type) AS biotype,
        CASE WHEN is_transcript THEN coalesce(transcript_id, plain_id) END AS transcript_id
    FROM listed WHERE parent IS NULL AND (is_transcript OR feature ILIKE '%gene')
    UNION
    SELECT c.id, c.chrom, c.start_pos, c.end_pos, c.strand, c.line, p.depth + 1,
        CASE WHEN c.is_transcript THEN 'transcript' ELSE c.feature END, p.gene, p.gene_id, p.biotype,
        CASE WHEN c.is_transcript THEN coalesce(c.transcript_id, c.plain_id) ELSE p.transcript_id END
    FROM listed c JOIN lineage p ON c.parent = p.id AND c.chrom = p.chrom
    WHERE p.depth < 8
)
SELECT DISTINCT * EXCLUDE (id, depth) FROM lineage"""

# A BED12 line is a transcript, whose blocks are its exons. LNCipedia names one by its gene, a colon and a number.
_BLOCKS = r"""
WITH transcripts AS (
    SELECT *, name AS transcript_id, regexp_replace(name, ':\d+$', '') AS gene, gene AS gene_id,
        NULL::VARCHAR AS biotype
    FROM input_rows
),
blocks AS (
    SELECT *, unnest(regexp_extract_all(sizes, '\d+'))::BIGINT AS size,
        unnest(regexp_extract_all(starts, '\d+'))::BIGINT AS skip
    FROM transcripts
)
FROM transcripts
UNION ALL BY NAME
SELECT * REPLACE (start_pos + skip AS start_pos, start_pos + skip + size - 1 AS end_pos, 'exon' AS feature)
FROM blocks"""

# Every row gets its gene's name and biotype, and a gene without a gene row gets one that spans its features.
_COMPLETED = f"""
WITH gene_spans AS (
    SELECT gene_id, chrom, strand, min(start_pos) AS start_pos, max(end_pos) AS end_pos, min(line) AS line,
        coalesce(min(gene), gene_id) AS gene, min(biotype) AS biotype, bool_or(feature = 'gene') AS has_row
    FROM features GROUP BY gene_id, chrom, strand
)
FROM (
    SELECT w.gene, f.gene_id, feature, f.chrom, f.start_pos, f.end_pos, f.strand, w.biotype,
        CASE WHEN feature <> 'gene' THEN transcript_id END AS transcript_id, f.line
    FROM features f
    JOIN gene_spans w ON (f.gene_id, f.chrom, f.strand) IS NOT DISTINCT FROM (w.gene_id, w.chrom, w.strand)
    UNION ALL
    SELECT gene, gene_id, 'gene', {_LOCATION}, biotype, NULL, line FROM gene_spans WHERE NOT has_row
)
ORDER BY line, feature <> 'gene', feature <> 'transcript', start_pos, transcript_id"""


def read_genes(inputs: list[Input], request: IngestRequest) -> Iterator[ReaderOutput]:
    for input_file in inputs:
        if _FEATURE_LINE.search(input_file.head) or re.search(r"(?i)\.(gtf|gff3?)(\.\w+)?$", input_file.name):
            source = _read_gff(input_file, request)
        elif isinstance(opened := open_intervals(input_file, "genes", request.options), BedFile):
            source = _read_bed_genes(opened)
        else:
            source = opened
        source.batches = (_fill_biotype(batch, request.options.biotype) for batch in source.batches)
        yield ReaderOutput("genes", source)


def _fill_biotype(batch: pa.Table, biotype: str | None) -> pa.Table:
    if "biotype" not in batch.column_names:
        batch = batch.append_column("biotype", pa.nulls(len(batch), TEXT))
    column_index = batch.column_names.index("biotype")
    return batch.set_column(column_index, "biotype", batch["biotype"].fill_null(biotype)) if biotype else batch


def _complete_genes(table: TextTable, rows: pa.Table, features: str, build: str | None) -> LongSource:
    """Run the query `features` on `rows` and add missing gene rows. Input row numbers are kept for error messages."""
    with open_duckdb() as db:
        db.register("input_rows", rows.append_column("line", pa.arange(0, len(rows))))
        db.execute(f"CREATE TABLE features AS {features}")
        orphans = db.sql(
            "SELECT feature, count(*) FROM input_rows ANTI JOIN features USING (line) GROUP BY 1 ORDER BY 1"
        ).fetchall()
        completed = db.sql(_COMPLETED).to_arrow_table()
    if orphans:
        table.input_file.ledger.skip_rows("feature of no gene", sum(count for _, count in orphans))
        notify(
            f"{table.name}: skipped features that belong to no gene: "
            f"{format_list(f'{count:,} {kind}' for kind, count in orphans)}."
        )
    return LongSource(
        name=table.name,
        batches=[completed.drop_columns("line")],
        describe_row=lambda row: table.describe_row(completed["line"][row].as_py()),
        attributes={"build": build},
    )


def _read_bed_genes(bed: BedFile) -> LongSource:
    if bed.width < 4:
        raise EpiduckError(f"{bed.table.name} has no fourth column to name the genes. Ingest it as regions.")
    columns = {"name": (3, TEXT)}
    if all(row[5:6] in ([], [""], ["."], ["+"], ["-"]) for row in bed.table.first_rows):
        columns["strand"] = (5, TEXT)
    if bed.width >= 12 and all(re.fullmatch(r"0(,\d+)*,?", "".join(row[11:12])) for row in bed.table.first_rows):
        rows = pa.concat_tables(bed.read_batches(columns | {"sizes": (10, TEXT), "starts": (11, TEXT)}))
        return _complete_genes(
            bed.table, rows.append_column("feature", pa.repeat("transcript", len(rows))), _BLOCKS, bed.build
        )
    batches = (
        batch.rename_columns({"name": "gene"}).append_column("feature", pa.repeat("gene", len(batch)))
        for batch in bed.read_batches(columns)
    )
    return LongSource(
        name=bed.table.name, batches=batches, describe_row=bed.table.describe_row, attributes={"build": bed.build}
    )


def _read_gff(input_file: Input, request: IngestRequest) -> LongSource:
    table = open_table(input_file, request.options, lambda cells: len(cells) >= 9 and not cells[0].startswith("#"))
    if not isinstance(table, TextTable) or len(table.names) < 9:
        raise EpiduckError(f"{input_file.name} does not have the nine columns of GTF and GFF3, with tabs between them.")
    is_gff3 = bool(re.match(r"[^\s=;]+=", table.names[8]) or re.search(rb"##gff-version\s+3", input_file.head))
    table.treat_header_as_row(["seqid"])

    def is_feature(batch: pa.Table) -> pa.Array:
        """Exclude the FASTA section that may end a GFF3 file."""
        return pc.or_(
            batch["feature"].is_valid(), pc.invert(pc.match_substring_regex(batch["chrom"], "^>|^[A-Za-z*-]+$"))
        )

    def parse_attributes(batch: pa.Table) -> pa.Table:
        attributes = {
            canonical_name: _extract_attribute(batch["attributes"], key, is_gff3)
            for canonical_name, key in (_GFF3 if is_gff3 else _GTF).items()
        }
        strand = pc.if_else(pc.equal(batch["strand"], "?"), None, batch["strand"])
        return pa.table({name: batch[name] for name in list(_COLUMNS)[:4]} | {"strand": strand} | attributes)

    selection = {
        name: (parent_index, INTEGER if name.endswith("_pos") else TEXT) for name, parent_index in _COLUMNS.items()
    }
    rows = pa.concat_tables(
        table.map_batches(
            parse_attributes, selection, [RowRule("FASTA section", lambda batch: pc.invert(is_feature(batch)))]
        )
    )
    for name in ("feature", "start_pos", "end_pos", *(() if is_gff3 else ("gene_id",))):
        if (row := find_first(rows[name].is_null())) is not None:
            raise EpiduckError(
                f"{input_file.name}, {table.describe_row(row)}: {name} is missing. Correct or remove that line."
            )
    if is_gff3:
        parents = pc.split_pattern(rows["parents"], ",")
        if (parent_index := find_first(pc.invert(pc.is_in(pc.list_flatten(parents), rows["id"])))) is not None:
            location = table.describe_row(pc.list_parent_indices(parents)[parent_index].as_py())
            raise EpiduckError(
                f"{input_file.name}, {location}: no line has the ID that Parent refers to. The file may be truncated."
            )
    build = detect_build(" ".join(line for line in table.preamble if re.search("(?i)genome|description", line)))
    return _complete_genes(table, rows, _LINEAGE if is_gff3 else "FROM input_rows", build)


def _extract_attribute(text: pa.ChunkedArray, keys: str, is_gff3: bool) -> pa.ChunkedArray:
    """GTF writes `key "value";` or `key value;`. GFF3 writes `key=value;` with percent-encoding."""
    value = r"=(?P<value>[^;]*)" if is_gff3 else r' +(?P<value>"[^"]*|[^\s;]+)'
    values = pc.ascii_trim(pc.struct_field(pc.extract_regex(text, rf"(?:^|;) *(?:{keys}){value}"), "value"), '" ')
    if is_gff3 and keys not in ("ID", "Parent") and pc.any(pc.match_substring(values, "%")).as_py():
        values = pa.chunked_array([[escaped and unquote(escaped) for escaped in values.to_pylist()]], TEXT)
    return pc.if_else(pc.equal(values, ""), None, values)

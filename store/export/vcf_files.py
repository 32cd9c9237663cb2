"""Writing variants, genotypes or allele counts as VCF: one record per allele, and one column per sample."""

from pathlib import Path

import duckdb
lazy import pysam

from epiduck.common.messages import EpiduckError, format_list
from epiduck.common.quoting import quote_literal
from epiduck.genomics.chromosomes import sort_chromosomes
from epiduck.store.export.projections import select_column

# The header definition of each FORMAT key, the column that it requires, and the SQL of its value.
_FORMAT_FIELDS = {
    'DS,Number=A,Type=Float,Description="Dosage of ALT"': ("dosage", "dosage::VARCHAR"),
    'AD,Number=R,Type=Integer,Description="Reads of each allele"': (
        "alt_count",
        "coalesce({ref_count}::VARCHAR, '.') || ',' || alt_count",
    ),
    'AF,Number=A,Type=Float,Description="Fraction of reads with ALT"': ("vaf", "vaf::VARCHAR"),
    'SS,Number=1,Type=Integer,Description="1 germline, 2 somatic"': ("somatic", "(somatic::INTEGER + 1)::VARCHAR"),
    'FT,Number=1,Type=String,Description="Filters that the call failed, or PASS"': ("filter", "{filter}"),
}
_ALLELES = r"[ACGTN]+ ([ACGTN]+|<[^\s<>,]+>|[^\s,]*[.\[\]][^\s,]*)"


def write_vcf(rows: duckdb.DuckDBPyRelation, path: Path) -> int:
    """Write BGZF if `path` ends in .gz, and return the number of records."""
    available = {name.lower() for name in rows.columns}
    chrom, pos, ref, alt = (select_column(rows, name) for name in ("chrom", "pos", "ref", "alt"))
    sample, end, build, ref_count = (
        select_column(rows, name, default="NULL") for name in ("sample_id", "end_pos", "build", "ref_count")
    )
    filters, identifier = (
        f"""regexp_replace({select_column(rows, name, default="NULL").replace("filter", '"filter"')}::VARCHAR,
            '[\\s:,]+', ';', 'g')"""
        for name in ("filter", "id")
    )
    is_calls = "dosage" not in available and "sites" not in available
    # A call says that the sample has the allele, but not how many copies.
    genotype = (
        "CASE dosage WHEN 0 THEN '0/0' WHEN 1 THEN '0/1' WHEN 2 THEN '1/1' END" if "dosage" in available else "NULL"
    )
    fields = {'GT,Number=1,Type=String,Description="Genotype"': "'./1'" if is_calls else f"coalesce({genotype}, './.')"}
    for definition, (column, value) in _FORMAT_FIELDS.items():
        if column in available:
            fields[definition] = f"coalesce({value.format(ref_count=ref_count, filter=filters)}, '.')"
    # A MAF's indel has no padding base, so N stands for it.
    calls = rows.project(
        f"""{sample}::VARCHAR AS sample_id, {chrom}::VARCHAR AS chrom, {pos} - ({alt} = '-')::INTEGER AS pos,
        if('-' IN ({ref}, {alt}), 'N' || trim({ref}, '-'), {ref}) AS ref,
        if('-' IN ({ref}, {alt}), 'N' || trim({alt}, '-'), {alt}) AS alt, {end}::BIGINT AS end_pos,
        {build}::VARCHAR AS build, {identifier} AS id, {filters} AS filters,
        concat_ws(':', {", ".join(fields.values())}) AS cell"""
    )
    _validate_calls(calls, has_samples=sample != "NULL")
    samples, builds, filter_names = (
        [name for (name,) in calls.project(f"{column} AS name").filter("name NOTNULL").distinct().order("1").fetchall()]
        for column in ("sample_id", "build", "unnest(string_split(filters, ';'))")
    )
    if len(builds) > 1:
        raise EpiduckError(f"A VCF has one build, but the result has {format_list(builds)}.")
    contigs = sort_chromosomes(name for (name,) in calls.project("chrom").distinct().fetchall())
    header = [
        "##fileformat=VCFv4.2",
        "##source=epiduck",
        *(f"##reference={name}" for name in builds),
        *(f"##contig=<ID={name}>" for name in contigs),
        *(f'##FILTER=<ID={name},Description="Set by the caller">' for name in filter_names if name != "PASS"),
        '##INFO=<ID=END,Number=1,Type=Integer,Description="Last position of a symbolic allele">',
        *(f"##FORMAT=<ID={definition}>" for definition in fields if samples),
        *(f"##tumor_sample={name}" for name in samples if is_calls),
        "\t".join(["#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO", *(["FORMAT", *samples] if samples else [])]),
    ]
    cells = f""", '{":".join(definition[:2] for definition in fields)}', array_to_string(
        [coalesce(cells[name], './.') FOR name IN {quote_literal(samples)}], chr(9))"""
    records = calls.query(
        "_calls",
        f"""SELECT concat_ws(chr(9), chrom, pos, coalesce(id, '.'), ref, alt, '.', coalesce(filters, '.'),
            coalesce('END=' || end_pos, '.') {cells if samples else ""})
        FROM (
            SELECT chrom, pos, ref, alt, end_pos, min(id) AS id,
                if(bool_or(filters = 'PASS'), 'PASS', min(filters)) AS filters
                {", map(list(sample_id), list(cell)) AS cells" if samples else ""}
            FROM _calls GROUP BY chrom, pos, ref, alt, end_pos)
        ORDER BY list_position({quote_literal(contigs)}::VARCHAR[], chrom), pos, ref, alt, end_pos""",
    )
    assert records is not None
    record_count = 0
    with pysam.BGZFile(str(path), "wb", None) if path.suffix == ".gz" else path.open("wb") as file:
        file.write("".join(f"{line}\n" for line in header).encode())
        for lines in records.to_arrow_reader(2048):
            file.write("".join(f"{line}\n" for line in lines.column(0).to_pylist()).encode())
            record_count += len(lines)
    return record_count


def _validate_calls(calls: duckdb.DuckDBPyRelation, has_samples: bool) -> None:
    is_valid = f"""pos >= 0 AND regexp_full_match(chrom, '[^\\s,<>]+')
        AND regexp_full_match(ref || ' ' || alt, {quote_literal(_ALLELES)})
        AND (regexp_full_match(sample_id, '[^\\t\\r\\n]+') OR NOT {has_samples})"""
    key = "concat_ws(':', sample_id, chrom, pos, ref, alt, end_pos)"
    if invalid := calls.filter(f"({is_valid}) IS NOT TRUE").project(key).limit(1).fetchall():
        raise EpiduckError(f"{invalid[0][0]!r} is not a valid VCF sample, site and alleles. Exclude it with WHERE.")
    counts = calls.aggregate(f"{key} AS call, count(*) AS row_count")
    if has_samples and (repeated := counts.filter("row_count > 1").limit(1).fetchall()):
        raise EpiduckError(f"{repeated[0][0]} has several rows, but a VCF has one cell for each sample and allele.")

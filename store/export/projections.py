"""Projecting a result onto the columns of the IGV .seg, BED, PED and MAF formats."""

import duckdb

from epiduck.common.messages import EpiduckError, format_list
from epiduck.common.quoting import quote_identifier

Relation = duckdb.DuckDBPyRelation


def select_column(rows: Relation, *candidates: str, default: str | None = None) -> str:
    """Return the first of `candidates` that is a column of `rows`, otherwise `default`. Raise if there is neither."""
    available = {name.lower() for name in rows.columns}
    column = next((name for name in candidates if name in available), default)
    if column is None:
        raise EpiduckError(
            f"This format requires a column {' or '.join(candidates)}. The result has: {format_list(rows.columns, 20)}."
        )
    return column


def project_seg(rows: Relation) -> Relation:
    names = {"ID": "sample_id", "chrom": "chrom", "loc.start": "start_pos", "loc.end": "end_pos"}
    columns = {name: select_column(rows, column) for name, column in names.items()}
    # IGV reads the last column as the value, so the marker count is optional.
    if markers := select_column(rows, "n_markers", default=""):
        columns["num.mark"] = f"coalesce({markers}::VARCHAR, 'NA')"
    columns["seg.mean"] = f"coalesce({select_column(rows, 'seg_mean')}::VARCHAR, 'NA')"
    return rows.project(", ".join(f"{value} AS {quote_identifier(name)}" for name, value in columns.items()))


def project_bed(rows: Relation) -> Relation:
    """Convert to BED's zero-based, half-open coordinates."""
    coordinates = [
        select_column(rows, "chrom"),
        select_column(rows, "start_pos", "pos"),
        select_column(rows, "end_pos", "pos"),
    ]
    if (
        rows.filter(f"({coordinates[0]} NOTNULL AND {coordinates[1]} >= 1 AND {coordinates[2]} NOTNULL) IS NOT TRUE")
        .limit(1)
        .fetchall()
    ):
        raise EpiduckError("BED requires a chromosome and a position of at least 1. Exclude other rows with WHERE.")
    name = select_column(rows, "name", "probe_id", "gene", "sample_id", default="NULL")
    score, strand = select_column(rows, "score", default="0"), select_column(rows, "strand", default="NULL")
    return rows.project(
        f"""{coordinates[0]} AS chrom, {coordinates[1]} - 1 AS start, {coordinates[2]} AS stop,
        coalesce(regexp_replace({name}::VARCHAR, '[\\t\\r\\n]', ' ', 'g'), '.') AS name,
        coalesce({score}::VARCHAR, '.') AS score, coalesce({strand}::VARCHAR, '.') AS strand"""
    )


def project_ped(rows: Relation) -> Relation:
    family, individual, father, mother = (
        select_column(rows, f"{name}_id") for name in ("family", "individual", "father", "mother")
    )
    for (invalid_id,) in (
        rows.project(f"unnest([{family}, {individual}]) AS id")
        .filter("regexp_matches(id, '\\s|^0$')")
        .limit(1)
        .fetchall()
    ):
        raise EpiduckError(
            f"The id {invalid_id!r} is invalid in PED, where whitespace is the delimiter and 0 means unknown."
        )
    sex, affected = (select_column(rows, name, default="NULL") for name in ("sex", "affected"))
    return rows.project(
        f"""{family}, {individual}, coalesce({father}, '0') AS father, coalesce({mother}, '0') AS mother,
        CASE {sex}::VARCHAR WHEN 'male' THEN 1 WHEN 'female' THEN 2 ELSE 0 END AS sex,
        coalesce({affected}::INTEGER + 1, 0) AS phenotype"""
    )


def project_maf(rows: Relation) -> Relation:
    """MAF's standard columns, then all others. Indels lose their padding base, and an empty allele is a dash."""
    sample, chrom, pos, ref, alt = (select_column(rows, name) for name in ("sample_id", "chrom", "pos", "ref", "alt"))

    def select_optional(*candidates: str) -> str:
        return select_column(rows, *candidates, default="NULL")

    is_sequence = f"regexp_full_match({ref} || {alt}, '[A-Z-]+')"
    is_padded = f"({is_sequence} AND len({ref}) <> len({alt}) AND {ref}[1] = {alt}[1])"
    maf_ref, maf_alt = (f"if({is_padded}, coalesce(nullif({allele}[2:], ''), '-'), {allele})" for allele in (ref, alt))
    start = f"({pos} + ({is_padded} AND len({ref}) > 1)::INTEGER)"
    ref_length, alt_length = (f"len(trim({allele}, '-'))" for allele in (maf_ref, maf_alt))
    columns = {
        "Hugo_Symbol": f"coalesce({select_optional('hugo_symbol', 'gene')}, 'Unknown')",
        "NCBI_Build": select_optional("build"),
        "Chromosome": chrom,
        "Start_Position": start,
        "End_Position": f"coalesce({select_optional('end_pos')}, {start} + if({ref_length} = 0, 1, {ref_length} - 1))",
        "Strand": "'+'",
        "Variant_Classification": select_optional("variant_classification"),
        "Variant_Type": f"""CASE WHEN NOT {is_sequence} THEN NULL WHEN {ref_length} < {alt_length} THEN 'INS'
            WHEN {ref_length} > {alt_length} THEN 'DEL'
            ELSE coalesce(['SNP', 'DNP', 'TNP'][{ref_length}], 'ONP') END""",
        "Reference_Allele": maf_ref,
        "Tumor_Seq_Allele1": maf_ref,
        "Tumor_Seq_Allele2": maf_alt,
        "Tumor_Sample_Barcode": sample,
        "Mutation_Status": f"CASE {select_optional('somatic')} WHEN true THEN 'Somatic' WHEN false THEN 'Germline' END",
        "t_depth": select_optional("depth"),
        "t_ref_count": select_optional("ref_count"),
        "t_alt_count": select_optional("alt_count"),
        "t_vaf": select_optional("vaf"),
    }
    if "allele_1" in rows.columns:
        columns["Tumor_Seq_Allele1"] = f"if({is_padded}, {maf_ref}, coalesce(allele_1, {ref}))"
    renamed = "sample_id chrom pos end_pos ref alt allele_1 build somatic depth ref_count alt_count vaf vaf_percent"
    used = {*renamed.split(), *map(str.lower, columns)}
    columns |= {name: quote_identifier(name) for name in rows.columns if name.lower() not in used}
    return rows.project(", ".join(f"{value} AS {quote_identifier(name)}" for name, value in columns.items()))

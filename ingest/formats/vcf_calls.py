"""A VCF's records as variant calls, labelled by the matched normal where there is one."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.common.messages import EpiduckError, format_list, notify
from epiduck.ingest.formats import annotations
from epiduck.ingest.formats.vcf import VcfFile
from epiduck.ingest.formats.vcf_records import NumberLists, VcfCells, VcfRecords
from epiduck.ingest.formats.vcf_samples import match_normals, resolve_sample_names
from epiduck.ingest.tabular.cells import BOOLEAN, INTEGER, NUMBER, TEXT

# Thresholds on the matched normal's allele fraction and reads, for labelling a variant germline or somatic.
GERMLINE_VAF, GERMLINE_READS = 0.2, 2
CLEAN_VAF, CLEAN_DEPTH, CLEAN_RATIO = 0.05, 8, 5
_COUNTS = ("ref_count", "alt_count")
_STRANDS = ("ref_forward", "ref_reverse", "alt_forward", "alt_reverse")
_NORMAL_COUNTS = ("normal_ref_count", "normal_alt_count")
SCHEMA = pa.schema(
    {"sample_id": TEXT, "chrom": TEXT, "pos": INTEGER, "ref": TEXT, "alt": TEXT}
    | dict.fromkeys(_COUNTS, INTEGER)
    | {"vaf": NUMBER, "somatic": BOOLEAN, "id": TEXT, "qual": NUMBER, "filter": TEXT, "dbsnp": BOOLEAN}
    | dict.fromkeys((*_NORMAL_COUNTS, *_STRANDS), INTEGER)
    | {"fisher_strand": NUMBER, "end_pos": INTEGER, "info": TEXT}
)


class VcfCallConverter:
    """Converts batches on several threads. Call `list_sequenced_samples` after the last one."""

    def __init__(self, vcf: VcfFile) -> None:
        normal_by_column = match_normals(vcf)
        columns = range(max(len(vcf.samples), 1))
        self._vcf, self._flags_somatic = vcf, vcf.flags_somatic
        self._samples = resolve_sample_names(vcf, {*columns} - {*normal_by_column})
        self._is_tumour = np.array([column in normal_by_column for column in columns])
        # Each column's matched normal, or -1.
        self._normal = np.array(
            [-1 if (index := normal_by_column.get(column)) is None else index for column in columns]
        )
        # Whether the absence of an rs number means anything in this file.
        self._lists_dbsnp = vcf.has_definition("INFO", "DB") or vcf.has_rs_numbers()
        self._annotate = annotations.find_annotator(vcf)
        self._per_allele_keys = dict(re.findall(r"(?m)^##INFO=<ID=([^,>]+),.*?\bNumber=([AR])\b", vcf.meta))
        self._uses_genotypes = self._has_called_genotypes()
        self.schema = pa.schema([*SCHEMA, *((name, TEXT) for name in annotations.COLUMNS if self._annotate)])
        # Whether any batch had an ALT allele, and for each column a call or evidence that it has none.
        self._has_alleles, self._is_observed = False, np.zeros(len(columns), bool)

    def _has_called_genotypes(self) -> bool:
        """False if the caller leaves every GT missing, as SAGE does."""
        cells = self._vcf.first_line.split()[9:]
        if not cells or any(
            is_tumour and cell[0] != "." for cell, is_tumour in zip(cells, self._is_tumour, strict=False)
        ):
            return True
        records = self._vcf.read_first_records()
        return not records or bool((np.isfinite(records.dosage) | records.find_carriers()[0])[:, self._is_tumour].any())

    def list_sequenced_samples(self) -> list[str]:
        """The tumours, except those of which the file's records say nothing."""
        if not (self._vcf.samples or self._vcf.first_line or self._vcf.input_file.has_explicit_sample):
            return []
        is_unobserved = self._is_tumour & ~self._is_observed & self._has_alleles
        unobserved = format_list(np.array(self._samples)[is_unobserved].tolist())
        if (is_unobserved == self._is_tumour).all():
            raise EpiduckError(
                f"{self._vcf.name} has records, but no GT or read count calls an ALT allele in {unobserved}. "
                "Check which sample is the normal (--normal), or ingest the sites as regions."
            )
        if is_unobserved.any():
            notify(f"{self._vcf.name} has no genotype or read count for {unobserved}, so these are not stored.")
        return np.array(self._samples)[self._is_tumour & ~is_unobserved].tolist()  # type: ignore[no-any-return]

    def __call__(self, records: VcfRecords) -> tuple[pa.Table, Ints]:
        cells, (ref, alt, depth) = self._select_calls(records)
        allele, record = cells.allele, cells.record
        vaf = np.divide(alt, depth, out=np.full(len(alt), np.nan), where=depth > 0)
        for key, scale in (("AF", 1), ("FA", 1), ("VAF", 1), ("FREQ", 100)):
            if np.isnan(depth + alt).any() and (declared := cells.read_numbers(key, NUMBER)):
                # Some callers list the reference's fraction first.
                index = cells.number - (declared.lengths != records.n_alts[record] + 1)
                vaf = np.where(np.isnan(depth + alt) & np.isnan(vaf), declared.get_element(index) / scale, vaf)
        numbers = {"ref_count": ref, "alt_count": alt, "vaf": vaf, "end_pos": records.compute_symbolic_ends()[allele]}
        normal = None
        if (self._normal >= 0).any():
            column = self._normal[cells.sample]
            reads = np.array(VcfCells(records, allele, np.maximum(column, 0)).count_reads())
            normal = np.where(column >= 0, [*reads, records.dosage[allele, column]], np.nan)
            numbers |= zip(_NORMAL_COUNTS, normal[:2], strict=True)
        if (strands := cells.count_strand_reads()) is not None:
            numbers |= zip(_STRANDS, strands, strict=True)
        numbers["somatic"] = self._compute_labels(cells, vaf, normal)
        columns = {name: pa.array(values, mask=np.isnan(values)) for name, values in numbers.items()}
        known = pc.or_(
            records.get_info("DB").is_valid(), pc.match_substring_regex(records.fixed["id"].fill_null(""), r"(^|;)rs\d")
        )
        record_columns = {name: records.fixed[name] for name in ("id", "filter")}
        record_columns["dbsnp"] = known if self._lists_dbsnp else pc.if_else(known, True, None)
        for name, text in (("qual", records.fixed["qual"]), ("fisher_strand", records.get_info("FS"))):
            record_columns[name] = pa.array(NumberLists.from_text(text, name, NUMBER).get_element(0), from_pandas=True)
        columns |= {
            name: column.take(record) for name, column in record_columns.items() if column.null_count < len(column)
        }
        allele_columns = dict(zip(records.alleles.column_names, records.alleles.columns, strict=True))
        allele_columns |= {"info": self._split_info(records), **(self._annotate(records) if self._annotate else {})}
        columns |= {name: column.take(allele) for name, column in allele_columns.items()}
        columns["sample_id"] = pa.array(self._samples).take(cells.sample)
        filled = (columns.get(field.name) or pa.nulls(len(allele), field.type) for field in self.schema)
        return pa.table(list(filled), self.schema.names).cast(self.schema), record

    def _split_info(self, records: VcfRecords) -> pa.Array:
        """Each allele's INFO, without the values of the record's other ALT alleles."""
        info = records.fixed["info"].take(records.record)
        is_split = (records.n_alts[records.record] > 1) & np.asarray(info.is_valid())
        if not self._per_allele_keys or not is_split.any():
            return info

        def select_values(field: str, number: int, alt_count: int) -> str:
            key, _, text = field.partition("=")
            if key not in self._per_allele_keys:
                return field
            values, ref_count = text.split(","), self._per_allele_keys[key] == "R"
            if len(values) != alt_count + ref_count:
                return field
            return f"{key}={','.join([*values[:ref_count], values[number - 1 + ref_count]])}"

        rows = zip(
            info.filter(is_split).to_pylist(),
            records.number[is_split].tolist(),
            records.n_alts[records.record[is_split]].tolist(),
            strict=True,
        )
        texts = [";".join(select_values(field, *counts) for field in text.split(";")) for text, *counts in rows]
        return pc.replace_with_mask(info, is_split, pa.array(texts))

    def _select_calls(self, records: VcfRecords) -> tuple[VcfCells, Floats]:
        """The (allele, sample) pairs called by GT or, without GT, supported by a read; and their read counts."""
        if records.n_samples:
            carries, has_genotype = records.find_carriers()
            has_genotype = has_genotype & self._uses_genotypes
        else:
            carries = has_genotype = np.ones((len(records.record), 1), bool)
        candidates = carries | ~has_genotype
        if self._flags_somatic:
            # Pindel and others give 0/0 to a tumour with few reads of a variant that they call somatic.
            is_carried = np.bincount(records.record, carries[:, self._is_tumour].any(axis=1), records.size) > 0
            allele, sample = np.nonzero(~is_carried[records.record, None] & self._is_tumour)
            candidates[allele, sample] |= _read_status(VcfCells(records, allele, sample))[0]
        allele, sample = np.nonzero(candidates & self._is_tumour)
        reads = np.array(VcfCells(records, allele, sample).count_reads())
        is_only_tumour = self._is_tumour.sum() == 1
        # With no GT field and no counts, a record can only be about the file's single tumour.
        is_implied = np.isnan(reads[1]) & (is_only_tumour and records.find_format_indices("GT") is None)
        is_called = carries[allele, sample] | (reads[1] > 0) | is_implied
        if len(records.record):
            self._has_alleles = True
        self._is_observed[sample[is_called]] = True
        # A somatic caller writes only records that it attributes to a tumour, so reference calls alone are suspect.
        if not (is_only_tumour and (self._normal >= 0).any()):
            self._is_observed[sample[np.isfinite(reads[1])]] = True
            self._is_observed[np.flatnonzero(np.isfinite(records.dosage).any(axis=0))] = True
        return VcfCells(records, allele[is_called], sample[is_called]), reads[:, is_called]

    def _compute_labels(self, cells: VcfCells, vaf: Floats, normal: Floats | None) -> Floats:
        """1 for somatic, 0 for germline, NaN where the caller rejected the variant or the evidence is weak."""
        records, record = cells.records, cells.record
        somatic, germline = _read_status(cells)
        if normal is not None:
            _, alt, depth, dosage = normal
            genotype = np.where(np.isnan(alt), dosage, np.nan)
            in_normal = (genotype > 0) | ((alt >= GERMLINE_READS) & (alt >= GERMLINE_VAF * depth))
            germline |= in_normal
            # A record's flag refers to those of its alleles that the normal lacks.
            somatic &= ~(in_normal & (records.n_alts[record] > 1))
            if not self._flags_somatic:
                clean = (depth >= CLEAN_DEPTH) & (alt <= np.fmin(CLEAN_VAF, vaf / CLEAN_RATIO) * depth)
                somatic |= clean | (genotype == 0)
        somatic &= np.asarray(pc.equal(pc.ascii_upper(records.fixed["filter"]), "PASS").fill_null(True), bool)[record]
        return np.where(somatic == germline, np.nan, somatic)


def _read_status(cells: VcfCells) -> tuple[Bools, Bools]:
    """Whether the caller marks each cell as somatic, and as germline."""
    records, record = cells.records, cells.record
    # TCGA's status: 1 germline, 2 somatic, 3 loss of heterozygosity.
    declared = cells.read_numbers("SS")
    status = (
        declared.get_element(0)
        if declared
        else NumberLists.from_text(records.get_info("SS"), "SS").get_element(0)[record]
    )
    return np.asarray(records.get_info("SOMATIC").is_valid(), bool)[record] | (status == 2), (status == 1) | (
        status == 3
    )

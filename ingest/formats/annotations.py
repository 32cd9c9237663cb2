"""The annotations of VEP, SnpEff and ANNOVAR, under the column names of a MAF."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Bools, Ints, flatten_lists, make_contiguous
from epiduck.genomics.consequences import CLASSES, SEVERITY_RANKS
from epiduck.ingest.formats.vcf import VcfFile
from epiduck.ingest.formats.vcf_records import VcfRecords
from epiduck.ingest.tabular.cells import TEXT
from epiduck.udfs.intervals.index import expand_ranges

COLUMNS = ("Hugo_Symbol", "Variant_Classification", "Consequence", "HGVSp", "HGVSp_Short")
# Returns the `COLUMNS` for each allele of a batch.
type Annotator = Callable[[VcfRecords], Mapping[str, pa.Array]]

_AMINO_ACIDS = dict(
    zip(
        re.findall("...", "AlaArgAsnAspCysGlnGluGlyHisIleLeuLysMetPheProSerThrTrpTyrValSecPylXaaTer"),
        "ARNDCQEGHILKMFPSTWYVUOX*",
        strict=True,
    )
)
_THREE_LETTER_CODE = re.compile("|".join(_AMINO_ACIDS))
# The specification of ANN fixes the order of its fields.
_ANN_FIELDS = "Allele|Annotation|Impact|Gene_Name|Gene_ID|Feature_Type|Feature_ID|BioType|Rank|HGVS.c|HGVS.p"


def find_annotator(vcf: VcfFile) -> Annotator | None:
    """The reader of the first annotation that the header declares or the first record has."""
    for key in ("CSQ", "vep", "ANN"):
        declared = re.search(rf"""(?m)^##INFO=<ID={key},.*?(?:Format|annotations): *'?([^"']*\|[^"']*)""", vcf.meta)
        if declared or (key == "ANN" and re.search(r"[\t;]ANN=[^\t;]*\|", vcf.first_line)):
            names = (declared[1] if declared else _ANN_FIELDS).lower().split("|")
            return _TranscriptAnnotator(key, [name.strip() for name in names])
    if match := re.search(r"(?:ID=|[\t;])ExonicFunc([._]\w+)[,=]", vcf.meta + vcf.first_line):
        return lambda records: _read_annovar_info(records, match[1])
    return None


@dataclass(frozen=True)
class _TranscriptAnnotator:
    """Reads an INFO field with one entry per allele and transcript, and selects one entry for each allele."""

    key: str
    field_names: list[str]

    def __call__(self, records: VcfRecords) -> dict[str, pa.Array]:
        offsets, entries = flatten_lists(pc.split_pattern(records.get_info(self.key), ","))
        starts, fields = flatten_lists(pc.split_pattern(entries, "|"))

        def get_field(*names: str) -> pa.Array:
            index = next((self.field_names.index(name) for name in names if name in self.field_names), None)
            if index is None:
                return pa.nulls(len(entries), TEXT)
            return _replace_empty(fields.take(pa.array(starts[:-1] + index, mask=np.diff(starts) <= index)))

        # Pair each allele with every entry of its record.
        counts = np.diff(offsets)[records.record]
        allele, entry = expand_ranges(offsets[records.record], counts)
        matches = _match_alleles(records, allele, *(get_field(name).take(entry) for name in ("allele", "allele_num")))
        allele, entry = allele[matches], entry[matches]
        consequence = get_field("consequence", "annotation")
        is_unpicked, is_noncanonical = (
            np.asarray(get_field(*names).is_null())[entry] for names in (["pick"], ["canonical", "mane_select", "mane"])
        )
        order = np.lexsort((_rank_terms(consequence)[entry], is_noncanonical, is_unpicked, allele))
        annotated, first = np.unique(allele[order], return_index=True)
        selected = np.full(len(counts), -1)
        selected[annotated] = entry[order[first]]
        gene = pc.coalesce(get_field("symbol", "gene_name", "hgnc"), get_field("gene", "gene_id"))
        gene, consequence, protein, amino_acids, position = (
            field.take(pa.array(selected, mask=selected < 0))
            for field in (
                gene,
                consequence,
                *(get_field(*names) for names in (["hgvsp", "hgvs.p"], ["amino_acids"], ["protein_position"])),
            )
        )
        # Without --hgvs, VEP gives only the residues and their position.
        substitution = pc.extract_regex(
            pc.binary_join_element_wise(amino_acids, position, " "), r"^(?P<ref>[A-Z*])/(?P<alt>[A-Z*]) (?P<pos>\d+)"
        )
        ref, alt, pos = substitution.flatten()
        protein = pc.coalesce(protein, pc.binary_join_element_wise("p.", ref, pos, alt, ""))
        return build_annotation(records.alleles, gene, consequence, protein)


def _match_alleles(records: VcfRecords, allele: Ints, entry_allele: pa.Array, entry_number: pa.Array) -> Bools:
    """Whether each entry describes its paired allele."""
    record = records.record[allele]
    matches: Bools = records.n_alts[record] == 1
    if matches.all():
        return matches
    # If a record has an indel and all its alleles share their first base, VEP omits that base.
    alts, refs = records.untrimmed_alts, records.fixed["ref"].take(records.record)
    is_indel = np.asarray(pc.not_equal(pc.binary_length(alts), pc.binary_length(refs)))
    is_unpadded = np.asarray(pc.not_equal(*(pc.utf8_slice_codeunits(bases, 0, 1) for bases in (alts, refs))))
    shortened = _replace_empty(pc.utf8_slice_codeunits(alts, 1)).fill_null("-")

    def is_equal(spellings: pa.Array, values: pa.Array) -> Bools:
        return np.asarray(pc.equal(spellings.take(allele), values).fill_null(False))

    def count_by_record(flags: Bools, indices: Ints) -> Ints:
        return np.bincount(indices[flags], minlength=records.size)

    is_full, is_short = is_equal(alts, entry_allele), is_equal(shortened, entry_allele)
    can_shorten = (count_by_record(is_indel, records.record) > 0) & (count_by_record(is_unpadded, records.record) == 0)
    # SnpEff never shortens. The spelling that accounts for more of a record's entries is the writer's.
    uses_short = can_shorten & (count_by_record(is_short, record) > count_by_record(is_full, record))
    by_number = is_equal(pa.array(records.number).cast(TEXT), entry_number)
    by_spelling = np.where(uses_short[record], is_short, is_full)
    return matches | np.where(np.asarray(entry_number.is_valid()), by_number, by_spelling)


def _read_annovar_info(records: VcfRecords, suffix: str) -> dict[str, pa.Array]:
    """ANNOVAR repeats its keys for each ALT allele, and ends each block with ALLELE_END."""
    starts, blocks = flatten_lists(pc.split_pattern(records.fixed["info"], "ALLELE_END"))
    index = starts[records.record] + records.number - 1
    blocks = blocks.take(pa.array(index, mask=index >= starts[records.record + 1]))

    def get_field(name: str) -> pa.Array:
        text = pc.struct_field(pc.extract_regex(blocks, rf"(?:^|;){name}{re.escape(suffix)}=(?P<v>[^;]*)"), "v")
        return _replace_empty(pc.replace_substring(text, r"\x3b", ";"))

    return convert_annovar_fields(records.alleles, get_field)


def convert_annovar_fields(alleles: pa.Table, get_field: Callable[[str], pa.Array]) -> dict[str, pa.Array]:
    """The `COLUMNS` from ANNOVAR's Gene, Func, ExonicFunc and AAChange, for the first gene and transcript."""
    gene = pc.replace_substring_regex(get_field("Gene"), "[;,].*", "")
    protein = pc.struct_field(pc.extract_regex(get_field("AAChange"), r"(?P<v>p\.[^,;:]+)"), "v")
    return build_annotation(alleles, gene, pc.coalesce(get_field("ExonicFunc"), get_field("Func")), protein)


def build_annotation(
    alleles: pa.Table, gene: pa.Array, consequence: pa.Array, protein: pa.Array
) -> dict[str, pa.Array]:
    """The `COLUMNS`. `alleles` has the `ref` and `alt` that tell an insertion from a deletion."""
    ref_length, alt_length = (
        np.asarray(pc.binary_length(pc.utf8_trim(alleles[side], "-")).fill_null(0)) for side in ("ref", "alt")
    )
    ranks = _rank_terms(consequence)
    # An in-frame change of equal length is a substitution of several bases.
    ranks[(ranks == CLASSES.index("In_Frame_")) & (ref_length == alt_length)] = CLASSES.index("Missense_Mutation")
    names = [name + suffix * name.endswith("_") for name in CLASSES for suffix in ("Del", "Ins")]
    classes = pa.array([*names, None, None], TEXT).take(2 * ranks + (alt_length > ref_length))
    # For an intergenic variant, annotators name the neighbouring genes.
    gene = pc.if_else(ranks == CLASSES.index("IGR"), None, gene)
    coded = make_contiguous(protein).dictionary_encode()
    changes = [change.rpartition(":")[2].replace("%3D", "=") for change in coded.dictionary.to_pylist()]
    short_changes = [_THREE_LETTER_CODE.sub(lambda code: _AMINO_ACIDS[code[0]], change) for change in changes]
    long_changes = [change if change != short else None for change, short in zip(changes, short_changes, strict=True)]
    proteins = (pa.array(texts, TEXT).take(coded.indices) for texts in (long_changes, short_changes))
    return dict(zip(COLUMNS, (gene, classes, pc.replace_substring(consequence, "&", ","), *proteins), strict=True))


def _rank_terms(consequence: pa.Array) -> Ints:
    """The rank of each row's most severe term, or `len(CLASSES)` if none is known."""
    coded = make_contiguous(consequence.fill_null("")).dictionary_encode()
    ranks = [
        min(SEVERITY_RANKS.get(term, len(CLASSES)) for term in re.split("[&,;+]", terms.lower().replace(" ", "_")))
        for terms in coded.dictionary.to_pylist()
    ]
    return np.array(ranks, np.int64)[np.asarray(coded.indices)]


def _replace_empty(text: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(text, pa.array(["", "."])), None, text)

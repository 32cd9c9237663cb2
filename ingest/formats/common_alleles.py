"""Harmonisation of the ref and alt alleles of each position across files.

CollectAllelicCounts and pileups report each sample's most frequent non-reference base as alt, or N if there is none.
Without harmonisation, a SNP's homozygotes and heterozygotes would be stored at different sites.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Ints, to_floats
from epiduck.common.messages import notify
from epiduck.genomics.chromosomes import normalise_chromosomes
from epiduck.ingest.protocol import IngestRequest
from epiduck.ingest.tabular.cells import INTEGER, TEXT
from epiduck.store.format import parts
from epiduck.store.format.manifest import make_entry_key
from epiduck.store.write.numbering import FeatureEncoder

BASES = "ACGTN"
UNKNOWN = BASES.index("N")
COUNTS = [f"{base}_count" for base in "acgt"]
_LETTERS = pa.array(list(BASES))


def read_stored_sites(request: IngestRequest) -> pa.Table | None:
    entry = request.change.get_entry(make_entry_key(request.table or "allele_counts"))
    if entry and entry.kind == "allele_counts" and entry.features:
        return parts.read_table(request.change.locate_file(entry.features))
    return None


def find_commonest_base(totals: Ints, excluded: Ints | None = None) -> Ints:
    """The index of the base with most reads in each row, other than the excluded one; UNKNOWN if there are no reads."""
    if excluded is not None:
        totals = np.where(np.arange(UNKNOWN) == excluded[:, None], 0, totals)
    return np.where(totals.any(axis=1), totals.argmax(axis=1), UNKNOWN)


class CommonAlleles:
    """Each position's stored alleles, or else those with most reads over `batches`, which need the `COUNTS` columns."""

    def __init__(self, batches: Iterable[pa.Table], request: IngestRequest) -> None:
        self._positions = FeatureEncoder(pa.schema({"chrom": TEXT, "pos": INTEGER}).empty_table())
        self._chooses_ref = request.options.ref_allele == "commonest"
        totals, ref = np.zeros((0, UNKNOWN), np.int64), np.zeros(0, np.int64)
        for batch in batches:
            position_index = self._index_positions(batch)
            if len(self._positions) > len(ref):
                padding = 2 * len(self._positions) - len(ref)
                totals, ref = np.pad(totals, ((0, padding), (0, 0))), np.pad(ref, (0, padding))
            ref[position_index] = _encode_bases(batch["ref"])
            for base, name in enumerate(COUNTS):
                np.add.at(totals[:, base], position_index, np.nan_to_num(to_floats(batch[name])).astype(np.int64))
        totals, ref = totals[: len(self._positions)], ref[: len(self._positions)]
        self._ref = find_commonest_base(totals) if self._chooses_ref else ref
        self._alt = find_commonest_base(totals, excluded=self._ref)
        if stored := read_stored_sites(request):
            self._adopt_stored_alleles(stored, totals)

    def _adopt_stored_alleles(self, stored: pa.Table, totals: Ints) -> None:
        stored = stored.filter(pc.field("ref").isin(list("ACGT")) & pc.field("alt").isin(list(BASES)))
        position_index, ref, alt = (
            self._index_positions(stored),
            _encode_bases(stored["ref"]),
            _encode_bases(stored["alt"]),
        )
        # If a position has several stored sites, use the first with a known alt.
        order = np.argsort(alt == UNKNOWN, kind="stable")
        rows = order[np.unique(position_index[order], return_index=True)[1]]
        rows = rows[position_index[rows] < len(totals)]
        rows = rows[self._chooses_ref | (ref[rows] == self._ref[position_index[rows]])]
        position_index, ref, alt = position_index[rows], ref[rows], alt[rows]
        self._ref[position_index], self._alt[position_index] = (
            ref,
            np.where(alt == UNKNOWN, find_commonest_base(totals[position_index], excluded=ref), alt),
        )
        if split_count := np.count_nonzero(self._alt[position_index] != alt):
            notify(
                f"{split_count:,} sites were stored with alt = 'N', and now have a known alt allele. Earlier samples "
                "remain at separate sites until all files are ingested together with --replace."
            )

    def _index_positions(self, rows: pa.Table) -> Ints:
        # Rows without a position get a placeholder key here; the checks reject them later.
        keys = {"chrom": normalise_chromosomes(rows["chrom"].fill_null("")), "pos": rows["pos"].fill_null(0)}
        return self._positions.encode_keys(pa.table(keys))

    def __call__(self, batch: pa.Table) -> pa.Table:
        """`batch` with the harmonised alleles. Reads of other bases remain in the `COUNTS` columns."""
        position_index, columns = (
            self._index_positions(batch),
            dict(zip(batch.column_names, batch.columns, strict=True)),
        )
        for side, bases in {"alt": self._alt, **({"ref": self._ref} if self._chooses_ref else {})}.items():
            columns[side] = _LETTERS.take(bases[position_index])
            columns[f"{side}_count"] = pc.choose(bases[position_index], *(batch[name] for name in COUNTS), 0)
        return pa.table(columns)


def _encode_bases(bases: pa.ChunkedArray) -> Ints:
    return np.asarray(pc.index_in(pc.ascii_upper(bases), _LETTERS).fill_null(UNKNOWN), np.int64)

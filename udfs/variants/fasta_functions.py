"""Reference bases from an indexed FASTA file."""

import threading
from pathlib import Path

import pyarrow as pa
lazy import pysam

from epiduck.common.messages import EpiduckError
from epiduck.udfs.core import Integers, Labels, scalar

# Each fetch releases the GIL, so concurrent fetches are dominated by GIL contention.
_FETCH_LOCK = threading.Lock()


@scalar("variants", "VARCHAR")
def reference_bases(fasta: str | None, chrom: Labels, start_pos: Integers, end_pos: Integers) -> pa.Array:
    """The bases of a range in a FASTA file, in upper case. NULL if the range is not entirely in the file.

    Arguments:
        fasta: the path of a plain or bgzipped FASTA file that `samtools faidx` has indexed, or NULL for none
        chrom: the chromosome, with or without `chr`
        start_pos: the first position
        end_pos: the last position, inclusive

    Example:
        SELECT reference_bases(NULL, chrom, pos - 1, pos + 1) FROM variants LIMIT 1;
    """
    if fasta is None:
        return pa.nulls(len(chrom), pa.string())
    path = Path(fasta).expanduser()
    if not path.is_file():
        raise EpiduckError(f"FASTA file {fasta} does not exist.")
    if not Path(f"{path}.fai").is_file():
        raise EpiduckError(f"{fasta} has no .fai index. Create it with: samtools faidx {fasta}")

    def normalise_name(name: str) -> str:
        return "M" if (suffix := name.upper().removeprefix("CHR")) == "MT" else suffix

    with _FETCH_LOCK, pysam.FastaFile(str(path)) as genome:
        contig_by_normalised_name = {normalise_name(name): name for name in genome.references}
        contig_by_chrom = {
            name: contig_by_normalised_name.get(normalise_name(name)) for name in chrom.unique().drop_null().to_pylist()
        }

        def fetch_bases(name: str, start: int | None, end: int | None) -> str | None:
            if not (contig := contig_by_chrom.get(name)) or start is None or end is None or not 1 <= start <= end:
                return None
            bases = genome.fetch(contig, start - 1, end)
            return bases.upper() if len(bases) == end - start + 1 else None

        sequences = map(fetch_bases, chrom.to_pylist(), start_pos.to_pylist(), end_pos.to_pylist(), strict=True)
        return pa.array(sequences, pa.string())

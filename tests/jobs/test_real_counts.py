"""A scheduled imprinting analysis of real allele counts."""

import json

import pandas as pd
import pytest

import epiduck

KNOWN_LOCI = [76, 77, 172, 173, 184, 185, 186]
JOB_TOML = """
store = "study"
settle_seconds = 0
sql = ["CREATE OR REPLACE VIEW loci AS FROM imprinting('group', 'control')"]
materialize = ["loci"]

[[ingest]]
kind = "samples"
folder = "sheets"

[[ingest]]
kind = "allele-counts"
folder = "counts"

[[export]]
query = "loci"
path = "out/loci.parquet"
"""


@pytest.mark.slow
def test_two_batches_of_real_counts_yield_the_known_loci(shared, command, tmp_path):
    counts = pd.read_csv(shared / "reference/imprinting/real_counts.tsv.gz", sep="\t")
    sheet = pd.read_csv(shared / "reference/imprinting/real_samples.tsv", sep="\t")
    job_path, export_path = tmp_path / "nightly.toml", tmp_path / "out/loci.parquet"
    job_path.write_text(JOB_TOML)
    (tmp_path / "sheets").mkdir()
    (tmp_path / "counts").mkdir()
    exports = []
    for batch_index in range(2):
        batch = sheet.iloc[batch_index::2]
        paths = [tmp_path / f"sheets/{batch_index}.csv", tmp_path / f"counts/{batch_index}.tsv.gz"]
        batch.to_csv(paths[0], index=False)
        counts[counts.sample_id.isin(batch.sample_id)].to_csv(paths[1], sep="\t", index=False)
        record = json.loads(command("run", job_path).stdout)
        assert record["ingested"] == [str(path) for path in paths]
        assert "loci" in record["refreshed"]
        assert record["exported"] == [str(export_path)]
        exports.append(pd.read_parquet(export_path).sort_values("pos", ignore_index=True))

    first_export, loci = exports
    assert loci.pos[loci.imprinted].tolist() == KNOWN_LOCI
    assert not first_export.equals(loci)
    with epiduck.connect(tmp_path / "single_batch") as store:
        store.ingest("samples", sheet)
        store.ingest("allele-counts", counts)
        store.export("FROM imprinting('group', 'control') ORDER BY pos", tmp_path / "expected.parquet")
    pd.testing.assert_frame_equal(loci, pd.read_parquet(tmp_path / "expected.parquet"))
    idle_record = json.loads(command("run", job_path).stdout)
    assert (idle_record["ingested"], idle_record["refreshed"], idle_record["exported"]) == ([], [], [])

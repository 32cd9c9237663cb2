"""Writing reader output to assay tables and row tables."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epiduck
from epiduck.common.messages import EpiduckError
from epiduck.genomics.assays import ASSAYS
from epiduck.store.format.matrices import open_stored_matrix
from epiduck.store.format.schemas import ROW_KINDS
from epiduck.store.format.transactions import begin_transaction
from epiduck.store.write import assay_staging, assay_writer
from epiduck.store.write.row_writer import write_rows
from epiduck.store.write.sources import LongSource, WideSource


def make_wide_source(probes, samples, values, value="beta", name="matrix.tsv"):
    block = (pa.table({"probe_id": probes}), {value: np.array(values, float).reshape(len(probes), -1)})
    return WideSource(name=name, samples=list(samples), blocks=[block])


def make_long_source(name="long.tsv", attributes=None, **columns):
    return LongSource(name=name, batches=[pa.table(columns)], attributes=attributes or {})


def write_sources(store, kind, *sources, overwrite=False, table=None):
    with begin_transaction(store.root, "ingest") as transaction:
        if kind in ASSAYS:
            return assay_writer.write_assay(transaction, table or kind, ASSAYS[kind], sources, overwrite)
        return write_rows(transaction, table or kind, ROW_KINDS[kind], sources, overwrite)


def read_matrix_cells(store, table, value):
    store.refresh()
    matrix = open_stored_matrix(store.manifest.get_relation(table), (store.root / "data").joinpath)
    assert matrix.samples == sorted(matrix.samples)
    keys, values = list(zip(*matrix.features.to_pydict().values(), strict=True)), matrix.load(value)
    return {(*keys[i], matrix.samples[j]): values[i, j] for i, j in np.argwhere(~np.isnan(values))}


@pytest.mark.slow
@settings(max_examples=12, deadline=None, derandomize=True)
@given(seed=st.integers(0, 10**6), kind=st.sampled_from(["methylation", "genotypes"]))
def test_batches_of_any_shape_and_order_read_back(tmp_path_factory, seed, kind):
    rng = np.random.default_rng(seed)
    value = {"methylation": "beta", "genotypes": "dosage"}[kind]
    features = pa.table({"probe_id": [f"cg{i}" for i in range(30)]})
    if kind == "genotypes":
        features = pa.table({"chrom": ["chr1", "chr2"] * 15, "pos": np.arange(30) // 4, "ref": ["A"] * 30})
        features = features.append_column("alt", pa.array(list("CCGG" * 8)[:30]))
    keys, truth = list(zip(*features.to_pydict().values(), strict=True)), {}
    with pytest.MonkeyPatch.context() as patch, epiduck.connect(tmp_path_factory.mktemp("store")) as store:
        for module, name in (
            (assay_staging, "LONG_RUN_CELLS"),
            (assay_staging, "WIDE_RUN_CELLS"),
            (assay_writer, "MERGE_CELLS"),
        ):
            patch.setattr(module, name, 25)
        for _ in range(12):
            sources = []
            for samples in np.array_split(rng.choice(40, rng.integers(2, 6), replace=False), rng.integers(1, 3)):
                samples, rows = [f"s{i}" for i in samples], rng.permutation(30)[: rng.integers(2, 31)]
                values = rng.integers(0, 64, (len(rows), len(samples))) / 64
                values[1:][rng.random(values[1:].shape) < 0.2] = np.nan
                truth = {cell: x for cell, x in truth.items() if cell[-1] not in samples}
                truth |= {(*keys[rows[i]], samples[j]): values[i, j] for i, j in np.argwhere(~np.isnan(values))}
                if rng.random() < 0.5:
                    sources.append(
                        WideSource(name="w", samples=samples, blocks=[(features.take(rows), {value: values})])
                    )
                else:
                    cells = features.take(np.repeat(rows, len(samples)))
                    cells = cells.append_column("sample_id", pa.array(samples * len(rows)))
                    cells = cells.append_column(value, pa.array(values.ravel(), from_pandas=True))
                    sources.append(LongSource(name="l", batches=[cells.take(rng.permutation(len(cells)))]))
            write_sources(store, kind, *sources, overwrite=True)
        listed = store.sql(f"SELECT {', '.join(features.column_names)}, sample_id, {value} FROM {kind}").fetchall()
        assert len(listed) == len(truth)
        assert {row[:-1]: row[-1] for row in listed} == truth == read_matrix_cells(store, kind, value)


def test_small_batches_are_compacted(store):
    for batch in range(70):
        write_sources(store, "methylation", make_wide_source(["a", "b"], [f"s{batch}"], [0.25, batch / 128]))
    assert store.sql("SELECT count(*), sum(beta) FROM methylation").fetchall() == [(140, 17.5 + 69 * 35 / 128)]
    assert len(store.manifest.get_relation("methylation").parts) == 7


def test_the_same_values_change_nothing_and_others_need_replace(store):
    write_sources(store, "methylation", make_wide_source(["a", "b"], ["s1"], [0.1, 0.2]))
    repeated = write_sources(store, "methylation", make_wide_source(["b", "a"], ["s1"], [0.2, 0.1]))
    assert (repeated.unchanged, repeated.rows_stored) == (["s1"], 0)
    extended = write_sources(store, "methylation", make_wide_source(["a", "b"], ["s1", "s2"], [0.1, 0.5, 0.2, np.nan]))
    assert (extended.added, extended.rows_read, extended.rows_missing, extended.rows_stored) == (["s2"], 4, 1, 1)
    with pytest.raises(EpiduckError, match=r"matrix.tsv.*different values for s1.*--replace"):
        write_sources(store, "methylation", make_wide_source(["a", "b"], ["s1"], [0.1, 0.75]))
    assert store.sql("SELECT max(commit) FROM history").fetchall() == [(2,)]
    write_sources(store, "methylation", make_wide_source(["b"], ["s1"], [0.75], name="corrected.tsv"), overwrite=True)
    assert store.sql("SELECT probe_id, beta FROM methylation WHERE sample_id = 's1'").fetchall() == [("b", 0.75)]
    provenance = store.sql("SELECT sample_id, input, commit FROM provenance ORDER BY 1").fetchall()
    assert provenance == [("s1", "corrected.tsv", 3), ("s2", "matrix.tsv", 2)]


def test_beta_and_m_batches_share_a_table(store):
    write_sources(store, "methylation", make_wide_source(["a", "b"], ["s1"], [0.0, 0.75]))
    write_sources(store, "methylation", make_wide_source(["a", "b"], ["s2"], [-25.0, 2.0], "m_value"))
    rows = store.sql("SELECT probe_id, sample_id, beta, m_value FROM methylation").fetchall()
    for index, value in ((2, "beta"), (3, "m_value")):
        assert {row[:2]: row[index] for row in rows} == pytest.approx(read_matrix_cells(store, "methylation", value))
    assert sorted(row[3] for row in rows) == pytest.approx([-25, -19.931567, np.log2(3), 2])


def test_duplicates_name_their_rows(store):
    with pytest.raises(EpiduckError, match=r"matrix.tsv, row 3: a is also in row 1"):
        write_sources(store, "methylation", make_wide_source(["a", "b", "a"], ["s1"], [0.1, 0.2, 0.3]))
    with pytest.raises(EpiduckError, match=r"long.tsv, row 2: duplicate of long.tsv, row 1, for sample s at a"):
        write_sources(
            store, "methylation", make_long_source(probe_id=["a", "a"], sample_id=["s", "s"], beta=[0.1, 0.2])
        )
    with pytest.raises(EpiduckError, match=r"one.tsv, two.tsv.*sample s two values at a"):
        write_sources(
            store,
            "methylation",
            make_wide_source(["a"], ["s"], [0.1], name="one.tsv"),
            make_wide_source(["a"], ["s"], [0.2], name="two.tsv"),
        )
    with pytest.raises(EpiduckError, match=r"long.tsv, row 3: s is a duplicate of long.tsv, row 1"):
        write_sources(store, "samples", make_long_source(sample_id=["s", "t", "s"], age=[1, 2, 3]))
    assert not store.refresh()
    assert not list((store.root / "staging").iterdir())


def test_a_table_rejects_a_second_build(store):
    def make_genotypes(sample, build):
        return make_long_source(
            "x", {"build": build}, sample_id=[sample], chrom=["chr1"], pos=[1], ref=["A"], alt=["C"], dosage=[1]
        )

    write_sources(store, "genotypes", make_genotypes("s1", "GRCh37"))
    with pytest.raises(EpiduckError, match="cannot mix build GRCh37 with GRCh38"):
        write_sources(store, "genotypes", make_genotypes("s2", "GRCh38"))


def test_sheets_add_rows_and_columns_in_any_order(store):
    write_sources(store, "methylation", make_wide_source(["a"], ["s1", "s3"], [0.5, 0.5]))
    assert store.sql("FROM samples").fetchall() == [("s1", "s1"), ("s3", "s3")]
    write_sources(store, "samples", make_long_source(sample_id=["s1", "s2"], subject_id=["p", None], age=[40, None]))
    write_sources(
        store, "samples", make_long_source(sample_id=["s2", "s1"], Age=[50.5, 40.0], tissue=["tumour", "normal"])
    )
    expected = [("s1", "p", 40, "normal"), ("s2", "s2", 50.5, "tumour"), ("s3", "s3", None, None)]
    assert store.sql("FROM samples").fetchall() == expected
    assert write_sources(store, "samples", make_long_source(sample_id=["s1"], tissue=["normal"])).unchanged == ["s1"]
    with pytest.raises(EpiduckError, match=r"row 1: s1 would have two values of tissue.*--replace"):
        write_sources(store, "samples", make_long_source(sample_id=["s1"], tissue=["adjacent"]))
    write_sources(store, "samples", make_long_source(sample_id=["s1", "s2"], tissue=["adjacent", None]), overwrite=True)
    assert store.sql("FROM samples").fetchall()[:2] == [("s1", "p", 40, "adjacent"), ("s2", "s2", 50.5, None)]


def test_rows_are_replaced_sample_by_sample(store):
    def make_segments(samples, mean):
        n = len(samples)
        return make_long_source(
            sample_id=samples, chrom=["chr1"] * n, start_pos=[1] * n, end_pos=[9] * n, seg_mean=[mean] * n
        )

    write_sources(store, "segments", make_segments(["a", "b"], 0.5))
    assert write_sources(store, "segments", make_segments(["b", "c"], 0.5)).added == ["c"]
    with pytest.raises(EpiduckError, match="different values for a"):
        write_sources(store, "segments", make_segments(["a"], 1.0))
    write_sources(store, "segments", make_segments(["a"], 1.0), overwrite=True)
    for number in range(16):
        write_sources(store, "segments", make_segments([f"s{number}"], 0.0))
    rows = store.sql("SELECT sample_id, seg_mean FROM segments WHERE seg_mean > 0 ORDER BY 1").fetchall()
    assert rows == [("a", 1.0), ("b", 0.5), ("c", 0.5)]
    assert store.sql("SELECT count(*) FROM samples").fetchall() == [(19,)]
    assert len(store.manifest.get_relation("segments").parts) < 8


def test_a_plain_table_is_replaced_whole(store):
    write_sources(store, "table", make_long_source(x=[1, 1]), table="My Table")
    assert write_sources(store, "table", make_long_source(x=[1, 1]), table="my table").rows_stored == 0
    with pytest.raises(EpiduckError, match="--replace"):
        write_sources(store, "table", make_long_source(x=[1]), table="My Table")
    write_sources(store, "table", make_long_source(y=["a"]), table="My Table", overwrite=True)
    assert store.sql('FROM "My Table"').fetchall() == [("a",)]
    with pytest.raises(EpiduckError, match="built-in"):
        write_sources(store, "table", make_long_source(x=[1]), table="samples")

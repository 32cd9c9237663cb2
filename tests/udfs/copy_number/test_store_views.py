"""Copy number on a store, and beside methylation."""


def test_results_can_be_ingested_and_the_views_then_use_their_states(demo_store):
    def ingest_query(kind, query, **options):
        demo_store.ingest(kind, demo_store.sql(query).to_arrow_table(), **options)

    ingest_query("log-ratios", "FROM copy_number_bins()", table="bins")
    demo_store.sql("CREATE TEMP TABLE cut AS FROM segment_cbs(source := 'bins')")
    cte_query = "WITH bins AS (FROM copy_number_bins()) FROM segment_cbs(source := 'bins')"
    assert demo_store.sql(cte_query).fetchall() == demo_store.sql("FROM cut").fetchall()
    amplified = "SELECT count(*) FROM gene_states() WHERE state = 'amplification' AND seg_mean < 1"
    assert demo_store.sql(amplified).fetchall() == [(0,)]
    ingest_query("segments", "FROM segment_states(source := 'cut', bins := 'bins', method := 'paper')", replace=True)
    assert demo_store.sql(amplified).fetchall()[0][0] > 0
    planted = "SELECT count(*) FROM copy_number_field_defects WHERE n_gained > 15 AND chrom = 'chr1'"
    # Of the 25 planted genes, those beyond the middle of the outermost bins lie under no segment.
    assert 22 <= demo_store.sql(planted).fetchall()[0][0] <= 25


def test_methylation_and_copy_number_are_compared_on_the_same_samples(demo_store):
    demo_store.sql("CREATE TEMP TABLE kept AS FROM segments WHERE sample_id > 'D010-N'")
    demo_store.sql("CREATE TEMP TABLE segments AS FROM kept")
    actual = demo_store.sql("SELECT data_type, n_samples, auc > 0.7, p_value < 0.001 FROM methylation_vs_copy_number")
    assert actual.fetchall() == [("methylation", 98, True, True), ("copy number", 98, True, True)]


def test_defects_that_lie_in_a_deletion_are_counted(demo_store):
    query = "SELECT sample_id, n_called, n_in_deletion FROM defects_in_deletions ORDER BY n_called DESC, sample_id"
    before = demo_store.sql(query).fetchall()
    assert len(before) == 48
    assert not any(row[2] for row in before)
    sample, called, _ = before[0]
    deleted = f"if(sample_id = '{sample}', -2, seg_mean) AS seg_mean"
    demo_store.sql(f"CREATE TEMP TABLE kept AS SELECT * REPLACE ({deleted}) FROM segments")
    demo_store.sql("CREATE TEMP TABLE segments AS FROM kept")
    assert called > 0
    assert demo_store.sql(query).fetchall() == [(sample, called, called), *before[1:]]

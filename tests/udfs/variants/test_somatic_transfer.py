"""A somatic model on calls that differ from its training data: RNA, and recurrent drivers."""

import duckdb
import numpy as np
import pytest
from support.variants import simulate_cohort_calls

import epiduck

EXOME_START, LINCRNA_START = 1, 200_000_000


@pytest.fixture(scope="module")
def trained():
    """A connection with `model`, trained on 80 exomes. A driver at position 50 is somatic in 15 of them."""
    with epiduck.register(duckdb.connect()) as db:
        db.register("exomes", simulate_cohort_calls(np.random.default_rng(1), "E", 80, EXOME_START))
        db.execute("""
            CREATE TABLE variants AS SELECT *, truth = 'somatic' AS somatic FROM exomes UNION ALL
            SELECT 'E' || range, 'chr1', 50, 'C', 'T', 0.48, true, 'somatic', true FROM range(15);
            CREATE TABLE model AS FROM fit_somatic()""")
        yield db


def score_calls(db, calls, options="", model="model"):
    db.register("calls", calls)
    return db.sql(f"FROM score_somatic('{model}', source := 'calls' {options})").df()


def compute_precision_and_recall(scored):
    is_called, is_somatic = scored.status == "somatic", scored.truth == "somatic"
    return is_somatic[is_called].mean(), is_called[is_somatic].mean()


@pytest.mark.parametrize(
    ("n_samples", "first_pos", "n_somatic", "n_edited", "imbalance", "min_recall"),
    [
        (60, LINCRNA_START, 6, 1500, 0, 0.5),
        (60, LINCRNA_START, 10, 1500, 0.05, 0.15),
        (60, LINCRNA_START, 10, 30, 0.02, 0.3),
        (60, EXOME_START, 20, 1500, 0.02, 0.3),
        (3, LINCRNA_START, 40, 1500, 0.02, 0.15),
    ],
)
def test_confident_rna_calls_are_somatic(trained, n_samples, first_pos, n_somatic, n_edited, imbalance, min_recall):
    calls = simulate_cohort_calls(np.random.default_rng(2), "R", n_samples, first_pos, n_somatic, n_edited, imbalance)
    scored = score_calls(trained, calls)
    precision, recall = compute_precision_and_recall(scored)
    assert len(scored) == len(calls) and scored.from_rna.all()
    assert precision >= 0.95 and recall >= min_recall
    assert set(scored.note[scored.truth == "edit"]) == {"not scored: likely RNA edit"}
    assert set(scored.status[scored.truth == "edit"]) == {"uncertain"}
    assert (scored.status[scored.truth == "germline"] == "germline").mean() > 0.7


def test_the_papers_thresholds_alone_call_edits_somatic_and_a_model_without_site_labels_scores(trained):
    calls = simulate_cohort_calls(np.random.default_rng(3), "R", 60, LINCRNA_START, 6, 1500, 0.02)
    assert (
        compute_precision_and_recall(score_calls(trained, calls, ", method := 'paper', frequencies := 'model'"))[0]
        < 0.2
    )
    trained.execute("""CREATE OR REPLACE TABLE unlabelled_model AS
        SELECT * REPLACE (if(part = 'carriers', NULL, name) AS name) FROM model WHERE part <> 'germline_vaf_sd'""")
    precision, recall = compute_precision_and_recall(score_calls(trained, calls, model="unlabelled_model"))
    assert precision >= 0.95 and recall > 0.25


def test_dna_is_not_treated_as_rna_unless_declared(trained):
    calls = simulate_cohort_calls(np.random.default_rng(4), "D", 30, EXOME_START)
    scored = score_calls(trained, calls)
    assert not scored.from_rna.any()
    precision, recall = compute_precision_and_recall(scored)
    assert precision >= 0.97 and recall > 0.7
    assert compute_precision_and_recall(scored[scored.ref + scored.alt == "AG"])[1] == pytest.approx(recall, abs=0.1)
    assert (scored.status[scored.truth == "germline"] == "germline").mean() > 0.9
    declared = score_calls(trained, calls, ", molecule := 'RNA'")
    assert (
        declared.from_rna.all()
        and not (declared.status[(declared.ref + declared.alt == "AG") & ~declared.dbsnp] == "somatic").any()
    )
    with pytest.raises(duckdb.Error, match="molecule must be"):
        score_calls(trained, calls, ", molecule := 'protein'")


def test_a_driver_of_the_training_cohort_is_not_germline_in_a_single_sample(trained):
    calls = trained.sql("SELECT * EXCLUDE (somatic) REPLACE ('new' AS sample_id) FROM variants WHERE pos = 50 LIMIT 1")
    assert score_calls(trained, calls.to_arrow_table()).status[0] != "germline"


@pytest.mark.parametrize("cohort", ["KIRC", "UCEC"])
def test_leukaemia_hotspots_are_not_called_germline(db, shared, cohort):
    directory = shared / "reference/variants"
    db.execute(f"""
        CREATE TABLE ready AS FROM '{directory}/labelled_variants.tsv.gz' WHERE cohort = '{cohort}';
        CREATE TABLE model AS FROM fit_somatic(source := 'ready');
        CREATE TABLE variants AS
        SELECT Hugo_Symbol AS gene, Tumor_Sample_Barcode AS sample_id, Chromosome AS chrom, Start_Position AS pos,
            Reference_Allele AS ref, Tumor_Seq_Allele2 AS alt, i_TumorVAF_WU::DOUBLE / 100 AS vaf
        FROM read_csv('{directory}/tcga_laml_somatic.tsv.gz', nullstr = 'NA', sample_size = -1);
        CREATE TABLE leukaemias AS
        SELECT * REPLACE (in_dbsnp AS dbsnp) FROM somatic_features(), (VALUES (true), (false)) t(in_dbsnp)""")
    query = """SELECT dbsnp, count(*), count_if(status = 'germline')
        FROM score_somatic('model', source := 'leukaemias' {})
        WHERE frequency * 193 > 4.5 GROUP BY dbsnp ORDER BY dbsnp"""
    default, paper = (db.sql(query.format(options)).fetchall() for options in ("", ", method := 'paper'"))
    assert default[0][1] >= 74 and [row[2] for row in default] == [0, 0]
    assert paper[1][2] >= 60

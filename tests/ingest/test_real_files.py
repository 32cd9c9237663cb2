"""Real files from many tools, each with a fact that was checked on the file itself."""

import pytest

from epiduck.common.messages import EpiduckError
from epiduck.ingest.formats import gdc
from epiduck.ingest.inputs import gather_inputs
from epiduck.ingest.options import Options
from epiduck.ingest.tabular.containers import open_table

ROWS, SAMPLES, PROBES, GENES = "count(*)", *(f"count(DISTINCT {key})" for key in ("sample_id", "probe_id", "gene"))
FIRST = "arg_min(seg_mean, start_pos) FILTER (chrom = '{}')"


def select_where(column, condition):
    return f"any_value({column}) FILTER ({condition})"


def count_where(condition):
    return f"count(*) FILTER ({condition})"


def select_beta(probe, sample=None):
    return select_where("beta", f"probe_id = '{probe}'" + f" AND sample_id = '{sample}'" * bool(sample))


def select_value(gene, sample=None):
    return select_where("value", f"gene = '{gene}'" + f" AND sample_id = '{sample}'" * bool(sample))


def select_counts(chrom, pos):
    return select_where("[ref_count, alt_count]", f"chrom = '{chrom}' AND pos = {pos}")


FACTS = {
    "allele_counts": {
        "asereadcounter.table": {ROWS: 4, select_counts("chr20", 2451361): [247, 195], "min(sites)": "heterozygous"},
        "asereadcounter_HG00187.csv": {
            ROWS: 99,
            "[sum(ref_count), sum(alt_count)]": [2869, 2708],
            count_where("least(ref_count, alt_count) = 0"): 21,
            "min(sample_id)": "HG00187--HG00187.1.M_120209_2",
        },
        "gatk_allelic_counts.hets.tsv": {
            ROWS: 300,
            "sum(ref_count)": 17004,
            select_counts("chr20", 138125): [85, 42],
            "[min(sample_id), min(build), min(sites)]": ["SM-74P4M-1", "GRCh37", "heterozygous"],
        },
    },
    "methylation": {
        "GSE158089_series_matrix.txt": {SAMPLES: 14, PROBES: 6, select_beta("cg00000029", "GSM4790703"): 0.799643689},
        "geo_supp_beta_pval_spaces.txt": {
            SAMPLES: 5,
            PROBES: 37,
            count_where("detection_p = 1e-16::FLOAT"): 175,
            select_beta("cg00000029", "Test1"): 0.4549308,
        },
        "GSE72120_signals_detection_pval.txt": {
            SAMPLES: 12,
            PROBES: 200,
            select_beta("cg13869341", "2963"): 5432 / 6460,
        },
        "GSE36369_signalA_signalB.txt": {
            SAMPLES: 3,
            PROBES: 300,
            select_beta("cg00000108", "997348"): 4965.418 / (4965.418 + 274.5268 + 100),
            "(SELECT unmethylated FROM intensities WHERE probe_id = 'cg00000108' AND sample_id = '997348')": 274.5268,
        },
        "genomestudio_final_report.txt": {
            SAMPLES: 3,
            PROBES: 21,
            select_beta("cg00000029", "200144450018_R04C01"): 0.47092,
        },
        "firehose_GBM_methylation27.data.txt": {
            SAMPLES: 10,
            ROWS: 22 * 10 - 40,
            select_beta("cg00000292", "TCGA-02-0001-01C-01D-0186-05"): 0.734019502,
        },
        "gdc_legacy_TCGA-13-1510-01A-02D-0475-05.gdc_hg38.txt": {
            ROWS: 14,
            select_beta("cg00000292", "TCGA-13-1510-01A-02D-0475-05"): 0.930908590439207,
        },
        "r_write_table_blood_reference.txt": {
            SAMPLES: 6,
            PROBES: 300,
            select_beta("cg05398700", "GR"): 0.109135173727103,
        },
        "bismark.cov.gz": {
            ROWS: 400,
            "sum(round(beta * depth))": 275,
            "sum(round((1 - beta) * depth))": 126,
            select_beta("chr1:910856"): 1,
        },
        "modkit_5mC_5hmC.bedmethyl.txt": {
            ROWS: 25,
            select_where("[beta, depth]", "probe_id = 'chr1:3000827'"): [2 / 28, 28],
        },
        "modkit_HG002_combined.bed": {
            ROWS: 300,
            select_where("[beta, depth]", "probe_id = 'chr21:5217431'"): [47 / 97, 97],
        },
    },
    "segments": {
        "r_warning_first_line.seg": {ROWS: 11, FIRST.format("chr1"): 0.261269921083404},
        "firehose_READ_hg18.seg.txt": {
            count_where("sample_id = 'TCGA-AF-2687-10A-01D-1732-01'"): 407,
            "[max(chrom), min(build)]": ["chrY", "NCBI36"],
            "(SELECT [subject_id, tissue] FROM samples)": ["TCGA-AF-2687", "blood"],
        },
        "gdc_segments.seg.txt": {
            ROWS: 73,
            select_where("[n_markers, seg_mean]", "start_pos = 3301765"): [28262, 0.0033],
        },
        "cnvkit_tr95t.cns": {ROWS: 124, select_where("seg_mean", "chrom = 'chr1' AND start_pos = 10501"): 0.134253},
        "cnvkit_p2-9_2.call.cns": {
            ROWS: 313,
            count_where("cn = 2"): 207,
            count_where("cn = 3"): 62,
            count_where("cn = 1"): 21,
        },
        "gatk_called.seg": {
            count_where("sample_id = 'SM-74NF5' AND build = 'GRCh37'"): 300,
            **{count_where(f"call = '{call}'"): n for call, n in (("+", 96), ("-", 66), ("0", 138))},
        },
        "gatk_modelFinal.seg": {ROWS: 8, FIRST.format("chr20"): 0.661499},
        "methylmaster_sesame_segments.csv": {
            ROWS: 41,
            SAMPLES: 5,
            select_where(
                "seg_mean", "sample_id = '6042324113_R05C02' AND chrom = 'chr3' AND start_pos = 155000"
            ): -0.3177,
        },
    },
    "pedigree": {
        "plink_trio.fam": {
            ROWS: 3,
            select_where("[father_id, mother_id]", "individual_id = 'Sample_3'"): ["Sample_1", "Sample_2"],
            "count(affected)": 0,
        },
        "plink_toy.ped": {"list(affected ORDER BY individual_id)": [False, True], "min(individual_id)": "1000000000"},
        "ceph1463.ped": {
            ROWS: 17,
            count_where("father_id ISNULL AND mother_id ISNULL"): 4,
            count_where("father_id = 'NA12877' AND mother_id = 'NA12878'"): 11,
        },
        "ceph1463_swapped.ped": {
            ROWS: 4,
            select_where("[sex, old]", "individual_id = 'NA12880'"): ["male", "was-NA12877"],
        },
        "gatk_trio_comment.ped": {
            ROWS: 3,
            select_where("[individual_id, sex]", "father_id NOTNULL"): ["NA12882", "male"],
            "count(affected)": 0,
        },
        "multi_family.canrisk4": {
            ROWS: 18,
            "count(DISTINCT family_id)": 3,
            select_where("[affected::INT, age]", "family_id = 'MULTI1' AND individual_id = 'f21'"): [1, 49],
        },
        "boadicea_v4.bwa": {ROWS: 3, select_where('[age, "1stBrCa", "2ndBrCa"]', "individual_id = '2'"): [43, 43, 55]},
    },
    "expression": {
        "gdc.rna_seq.augmented_star_gene_counts.tsv": {
            ROWS: 309,
            select_value("TSPAN6"): 791,
            select_value("CD99"): 1979,
            select_value("CD99_PAR_Y"): 0,
            "min(scale)": "counts",
        },
        "featureCounts.txt": {
            GENES: 150,
            "list(value ORDER BY sample_id) FILTER (gene = 'IL17RA')": [53, 60, 54, 94, 68, 79],
            "min(sample_id)": "HBR_1",
        },
        "htseq_counts.tsv": {ROWS: 300, select_value("ENSG00000000003"): 1456, count_where("value = 991550"): 0},
        "tcga_unc.rsem.genes.results": {
            ROWS: 306,
            select_value("ORC6L"): 401,
            select_value("SLC35E2|9906"): 107.74,
            count_where("gene LIKE '?|%'"): 29,
            "min(scale)": "counts",
        },
        "firehose_READ_mirna.data.txt": {
            GENES: 300,
            SAMPLES: 6,
            select_value("hsa-let-7a-1", "TCGA-AF-2689-01A-01T-0822-13"): 3440,
        },
        "cbioportal_data_expression_median.txt": {
            GENES: 6,
            SAMPLES: 526,
            select_value("CREB3L1", "TCGA-A1-A0SD-01"): 1.4345,
            "min(scale)": "log",
        },
        "agilent_two_colour_GSM361301.txt": {ROWS: 28, select_value("A_23_P80353") + " * log10(2)": 0.09472928},
    },
    "spots": {
        "agilent_two_colour_GSM361301.txt": {
            ROWS: 36,
            count_where("NOT is_control"): 28,
            select_where("[red, green, red_background, green_background]", "spot = 1"): [65, 1077.5, 58, 41],
        }
    },
    "samples": {
        "illumina_SampleSheet.csv": {
            ROWS: 3,
            select_where("chip_position", "sample_id = 'NA12878.1'"): "200144450018_R04C01",
        },
        "cbioportal_data_clinical_samples.txt": {
            ROWS: 300,
            **{
                count_where(f"subtype = '{s}'"): n
                for s, n in (("Luminal A", 145), ("basal-like", 80), ("Her2 enriched", 58))
            },
            count_where("subtype ISNULL"): 17,
        },
        "cbioportal_data_clinical_patients.txt": {
            "(SELECT count(*) FROM subjects)": 100,
            count_where("os_status = '0:LIVING'"): 87,
            count_where("os_status = '1:DECEASED'"): 12,
            "min(typeof(dfs_months))": "DOUBLE",
        },
        "gdc_sample_sheet_methylation.tsv": {
            ROWS: 127,
            "count(DISTINCT subject_id)": 83,
            count_where("tissue = 'tumour'"): 83,
            count_where("tissue = 'adjacent'"): 44,
        },
        "gdc_sample_sheet_paired.tsv": {
            select_where("sample_type", "sample_id = 'TCGA-CC-5258-10A'"): "Blood Derived Normal",
            count_where("(tissue = 'tumour') <> (sample_type LIKE '%Tumor')"): 0,
        },
        "gdc_clinical.tsv": {
            ROWS: 2,
            select_where('["diagnoses.age_at_diagnosis", age]', "subject_id = 'TCGA-DD-AAVP'"): [17833, 17833 / 365.25],
        },
        "gdc_manifest.txt": {"(SELECT [count(*), count(*) FILTER (size = 14199)] FROM gdc_manifest)": [100, 1]},
    },
}


def find_real_file(shared, name):
    [path] = (shared / "formats").glob(f"*/{name}")
    return path


def assert_facts(store, table, facts):
    [row] = store.sql(f"SELECT {', '.join(facts)}, count(*) FROM {table}").fetchall()
    for (fact, expected), actual in zip(facts.items(), row[:-1], strict=True):
        assert actual == expected or actual == pytest.approx(expected, rel=1e-6), fact


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind, files in FACTS.items() for name in files])
def test_real_file_has_expected_values(store, shared, kind, name):
    store.ingest(kind, find_real_file(shared, name))
    assert_facts(store, kind, FACTS[kind][name])


def test_log10_segments_require_the_scale_option(store, shared):
    path = find_real_file(shared, "dnacopy_log10.seg")
    with pytest.raises(EpiduckError, match="--scale log10"):
        store.ingest("segments", path)
    store.ingest("segments", path, scale="log10")
    first = select_where("seg_mean * log10(2)", "sample_id = 'TR_28_T' AND start_pos = 88986")
    assert_facts(store, "segments", {count_where("sample_id = 'TR_28_T'"): 117, ROWS: 400, first: 0.0016})


def test_a_gct_with_a_wrong_row_count_requires_the_rows_option(store, shared):
    path = find_real_file(shared, "affy_human.gct")
    with pytest.raises(EpiduckError, match=r"declares 75 rows but has 72.*--rows 72"):
        store.ingest("expression", path)
    store.ingest("expression", path, rows=72)
    facts = {GENES: 72, SAMPLES: 7, select_value("1002_f_at", "ALL_20414_B-cell"): 1388, "min(scale)": "linear"}
    assert_facts(store, "expression", facts)


def test_paired_files_belong_to_their_tumour_whichever_comes_first(shared):
    path = find_real_file(shared, "gdc_sample_sheet_paired.tsv")
    files = gdc.read_file_list(open_table(gather_inputs(path)[0], Options()))
    written = [line.split("\t")[6].split(", ")[0] for line in path.read_text().splitlines()[1:]]
    assert [file.samples[0]["tissue"] for file in files] == ["tumour"] * 200
    assert sum(first != file.samples[0]["sample_id"] for first, file in zip(written, files, strict=True)) == 88


def test_every_row_of_gdcs_clinical_table_can_be_kept(store, shared):
    store.ingest("table", find_real_file(shared, "gdc_clinical.tsv"), table="clinical")
    assert len(store.sql("FROM clinical").columns) == 210
    assert_facts(store, "clinical", {ROWS: 30, count_where("\"cases.submitter_id\" = 'TCGA-DD-AAVP'"): 19})


def test_a_report_joins_its_sheet_by_chip_position(store, shared):
    store.ingest("methylation", find_real_file(shared, "genomestudio_final_report.txt"))
    store.ingest("samples", find_real_file(shared, "illumina_SampleSheet.csv"))
    joined = "(FROM methylation JOIN samples USING (sample_id))"
    first = select_where("beta", "probe_id = 'cg00000029' AND sample_name = 'NA12878.1'")
    assert_facts(store, joined, {"count(sample_group)": 63, first: 0.47092, "(SELECT count(*) FROM samples)": 3})


def test_a_series_matrix_fills_the_sheet_too(store, shared):
    store.ingest("methylation", find_real_file(shared, "GSE158089_series_matrix.txt"))
    assert_facts(
        store, "samples", {count_where("gender = 'Female'"): 14, count_where("developmental_stage = 'iPSC'"): 2}
    )


def test_cbioportals_three_files_join_without_multiplying_rows(store, shared):
    store.ingest("expression", find_real_file(shared, "cbioportal_data_expression_median.txt"))
    store.ingest("samples", shared / "formats/sample-sheets/cbioportal_*")
    joined = "(FROM expression JOIN samples USING (sample_id))"
    assert_facts(store, joined, {ROWS: 6 * 526, select_where("os_months", "sample_id = 'TCGA-A1-A0SK-01'"): 31.77})

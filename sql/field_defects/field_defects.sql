-- Topic: field defects

-- The probes that are more variable in adjacent than in normal tissue, beyond chance and cell mix. One row per probe.
--
-- The table `cell_reference` gives the cell fractions, if the store has one. `find_field_defects()` also lists the
-- probes that iEVORA selects and that are not claimed.
--
-- Paper: Gao et al. 2018
--
-- Example:
--     FROM field_defects ORDER BY rank LIMIT 5;
CREATE VIEW field_defects AS
WITH _fractions AS MATERIALIZED (FROM _known_cell_fractions())
SELECT
    probe_id, rank, t, p_t, p_variance, q_variance, log2_var_ratio,
    mean_control AS mean_normal, mean_case AS mean_adjacent, q_value
FROM find_field_defects('tissue', 'adjacent', 'normal', fractions := '_fractions')
WHERE is_defect
ORDER BY rank;

-- The number of field defects beside the number expected under shuffled labels. One row per step of iEVORA.
--
-- Example:
--     FROM field_defect_counts;
CREATE VIEW field_defect_counts AS
SELECT step, observed, expected, expected_low, expected_high, estimated_fdr, p_value
FROM ievora_shuffled('tissue', 'adjacent', 'normal');

-- Every field defect with its range in normal tissue, at the paper's threshold of 0.001. One row per probe.
--
-- Paper: Gao et al. 2018
--
-- Example:
--     SELECT probe_id, mean, sd FROM field_defect_model ORDER BY rank LIMIT 5;
CREATE VIEW field_defect_model AS
WITH _defects AS MATERIALIZED (SELECT probe_id FROM field_defects)
SELECT
    probe_id, rank, mean, sd, n_normal, p_threshold, cutoff, factor, control_level,
    normal_hashes, case_hashes, hashed_probes, anchors
FROM fit_field_defects('tissue', 'adjacent', 'normal', n_top := 1e9, p_threshold := 0.001, features := '_defects');

-- The fraction of all field defects that each sample carries. One row per sample with a tissue.
--
-- This describes the cohort. Adjacent and normal samples chose the probes, so test the difference between them
-- with `field_defect_cv()`.
--
-- Paper: Gao et al. 2018
--
-- Example:
--     SELECT tissue, median(defect_fraction) FROM field_defect_fractions GROUP BY tissue ORDER BY tissue;
CREATE VIEW field_defect_fractions AS
SELECT
    scores.sample_id, samples.subject_id, samples.tissue,
    scores.defect_fraction, scores.n_defects, scores.n_present, scores.n_features, scores.note
FROM score_field_defects('field_defect_model') AS scores
JOIN samples ON samples.sample_id = scores.sample_id
WHERE samples.tissue IS NOT NULL;

-- Whether the defects of adjacent tissue go further in the matched tumour. One row for the cohort.
--
-- `p_value` is a signed-rank test of progressed against reversed defects, and `p_own_tumour` one of the fraction found
-- again in a subject's own tumour against that in others'. Both count subjects. `p_fisher` is the paper's
-- test, which counts every defect as independent. All three are one-sided.
--
-- Paper: Gao et al. 2018
--
-- Example:
--     FROM field_defect_progression_test;
CREATE VIEW field_defect_progression_test AS
WITH _subjects AS (
    SELECT
        sum(n_hyper_up) AS hyper_up, sum(n_hyper_down) AS hyper_down,
        sum(n_hypo_up) AS hypo_up, sum(n_hypo_down) AS hypo_down,
        avg(share_in_own_tumour) AS own, avg(share_in_other_tumours) AS others
    FROM field_defect_progression('field_defect_model')
    GROUP BY subject_id
)
SELECT
    count(*) AS n_subjects,
    sum(hyper_up + hypo_down)::BIGINT AS n_progressed,
    sum(hyper_down + hypo_up)::BIGINT AS n_reversed,
    signed_rank_test(hyper_up + hypo_down, hyper_down + hypo_up, alternative := 'greater').p_value AS p_value,
    avg(own) AS share_in_own_tumour,
    avg(others) AS share_in_other_tumours,
    signed_rank_test(own, others, alternative := 'greater').p_value AS p_own_tumour,
    fisher_2x2(
        sum(hyper_up), sum(hyper_down), sum(hypo_up), sum(hypo_down), alternative := 'greater'
    ).p_value AS p_fisher
FROM _subjects;

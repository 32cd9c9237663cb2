-- Topic: copy number

-- Binned log2 ratios of methylation arrays to normal samples, as in conumee. One row per sample and bin.
--
-- A bin's `log2_ratio` is the median of its probes minus the sample's `shift`, which puts the commonest level at
-- 0. `pos` is the bin's middle, so the result can be the `source` of `segment_cbs`. No sample is part of its own
-- reference. A bin with no value in a sample has no row.
--
-- Arguments:
--     factor: the column of the sheet that marks the normal samples
--     level: its value for them
--     probes: the array's manifest, with probe_id, chrom and pos
--     gaps: the assembly's gaps, with chrom, start_pos and end_pos, which no bin crosses
--     exclude: other regions to exclude, such as common copy-number polymorphisms
--     method: 'regression' fits each sample to the normals, as conumee does; 'paper' divides by their mean
--     sex_chromosomes: add X, and Y in males, each against normals of the sex that the sheet gives the sample
--     bin_bp: the width of the tiles that bins are merged from
--     min_probes: the minimum number of probes in a bin
--     max_bin_bp: wider bins are dropped
--     features: a table of the probes to use
--
-- Paper: Gao et al. 2018
--
-- Example:
--     FROM copy_number_bins() WHERE sample_id = 'P001-T' ORDER BY log2_ratio DESC LIMIT 5;
CREATE MACRO copy_number_bins(
    factor := 'tissue', level := 'normal', sheet := 'samples', source := 'intensities', probes := 'probes',
    gaps := NULL, exclude := NULL, method := 'regression', sex_chromosomes := false, bin_bp := 50000,
    min_probes := 15, max_bin_bp := 5000000, features := NULL
) AS TABLE
WITH _lists AS MATERIALIZED (
    FROM _bin_lists(
        factor, level, method, sex_chromosomes, bin_bp, min_probes, max_bin_bp, sheet, probes, gaps, exclude, source,
        features := features
    )
), _cells AS (
    SELECT unnest(_ids.samples) AS sample_id, _lists.chrom, unnest(_lists.ratios) AS log2_ratio, _lists.start_pos,
           _lists.end_pos, _lists.n_probes, unnest(_ids.shifts) AS shift, _lists.build
    FROM _lists, (SELECT any_value(samples) AS samples, any_value(shifts) AS shifts FROM _lists) _ids
)
SELECT sample_id, chrom, (start_pos + end_pos) // 2 AS pos, log2_ratio, start_pos, end_pos, n_probes, shift, build
FROM _cells
WHERE log2_ratio IS NOT NULL
UNION ALL BY NAME FROM _expect_rows();

-- Log2 ratios of each probe's total intensity to normal samples, before binning. One row per sample and probe.
--
-- The ratios are those that `copy_number_bins` summarises, and are not shifted.
--
-- Arguments:
--     factor: the column of the sheet that marks the normal samples
--     level: its value for them
--     probes: the array's manifest, with probe_id, chrom and pos
--     method: 'regression' fits each sample to the normals, as conumee does; 'paper' divides by their mean
--     sex_chromosomes: add X, and Y in males, each against normals of the sex that the sheet gives the sample
--     features: a table of the probes to return; each sample is still fitted on all
--
-- Paper: Gao et al. 2018
--
-- Example:
--     FROM probe_log_ratios() WHERE sample_id = 'P001-T' ORDER BY log2_ratio DESC LIMIT 5;
CREATE MACRO probe_log_ratios(
    factor := 'tissue', level := 'normal', sheet := 'samples', source := 'intensities', probes := 'probes',
    method := 'regression', sex_chromosomes := false, features := NULL
) AS TABLE
WITH _plan AS MATERIALIZED (
    FROM _probe_ratio_plan(factor, level, method, sex_chromosomes, sheet, probes, source)
), _cells AS (
    SELECT unnest(_ids.samples) AS sample_id, _plan.probe_id, _plan.chrom, _plan.pos,
           unnest(_probe_ratios(_plan.token, _plan.feature)) AS log2_ratio, _plan.build
    FROM _plan, (SELECT any_value(samples) AS samples FROM _plan) _ids
)
SELECT sample_id, probe_id, chrom, pos, log2_ratio, build
FROM _cells
WHERE log2_ratio IS NOT NULL AND (features IS NULL OR probe_id IN (FROM _feature_ids(features, 'probe_id')))
UNION ALL BY NAME FROM _expect_rows();

-- The copy-number state of genes. One row per sample and gene.
--
-- A gene takes the most extreme state among the segments that overlap it, with ties going to the longest
-- overlap, and is NULL if none overlaps it.
--
-- Arguments:
--     source: segments, which are called as `segment_states` does by default, or a saved result of it
--     log_ratios: the markers that give the noise of samples whose segments have no `noise_sd`
--     genes: a table with gene, chrom, start_pos and end_pos
--
-- Paper: Gao et al. 2018
--
-- Example:
--     SELECT gene, avg((state_code > 0)::INT) AS gained FROM gene_states() GROUP BY gene ORDER BY gained DESC LIMIT 5;
CREATE MACRO gene_states(source := 'segments', genes := 'genes', log_ratios := 'log_ratios') AS TABLE
WITH _plan AS MATERIALIZED (
    FROM _gene_state_plan(source, genes, log_ratios)
), _lists AS (
    SELECT gene, chrom, start_pos, end_pos, unnest([_gene_states(token, feature)]) AS found FROM _plan
), _cells AS (
    SELECT unnest(_ids.samples) AS sample_id, _lists.gene, _lists.chrom, _lists.start_pos, _lists.end_pos,
           unnest(found.means) AS seg_mean, unnest(found.codes) AS state_code, unnest(found.broken) AS spans_breakpoint
    FROM _lists, (SELECT any_value(samples) AS samples FROM _plan) _ids
)
SELECT
    sample_id, gene, chrom, start_pos, end_pos, seg_mean,
    ['deletion', 'loss', 'neutral', 'gain', 'amplification'][state_code + 3] AS state, state_code, spans_breakpoint
FROM _cells
UNION ALL BY NAME FROM _expect_rows();

-- Whether the genomic instability index correlates with cell composition. One row per tissue and cell type.
--
-- Calls that adjust well for purity leave no correlation with the epithelial fraction.
--
-- Arguments:
--     fractions: a result of `cell_fractions`
--     source: segments, which are called as `segment_states` does by default, or a saved result of it
--     log_ratios: the markers that give the noise of samples whose segments have no `noise_sd`
--
-- Paper: Gao et al. 2018
--
-- Example:
--     WITH fractions AS (FROM cell_fractions('cell_reference'))
--     FROM instability_by_fraction('fractions') WHERE cell_type = 'epithelial';
CREATE MACRO instability_by_fraction(fractions, source := 'segments', sheet := 'samples', log_ratios := 'log_ratios')
AS TABLE
WITH _tests AS (
    SELECT _sheet.tissue, _cells.cell_type, pearson_test(_cells.fraction, _index.gii) AS test
    FROM genomic_instability(source := source, log_ratios := log_ratios) AS _index
    JOIN query_table(fractions) AS _cells ON _cells.sample_id = _index.sample_id
    JOIN (SELECT sample_id, COLUMNS('(?i)^tissue$') AS tissue FROM query_table(sheet)) AS _sheet
        ON _sheet.sample_id = _index.sample_id
    GROUP BY _sheet.tissue, _cells.cell_type
)
SELECT tissue, cell_type, test.n AS n_samples, test.correlation, test.p_value, test.note
FROM _tests
ORDER BY tissue, cell_type;

-- How often each gene is gained and lost. One row per tissue and gene.
--
-- On X, unless it was called with `sex_chromosomes := true`, `gained` counts amplifications and `lost` is NULL.
--
-- Example:
--     FROM copy_number_frequencies WHERE tissue = 'tumour' ORDER BY gained DESC, gene LIMIT 5;
CREATE VIEW copy_number_frequencies AS
SELECT
    samples.tissue, states.gene, states.chrom, states.start_pos, states.end_pos,
    if(
        states.chrom = 'chrX' AND count(states.state_code) > 0,
        count(coalesce(states.state_code, states.seg_mean)), count(states.state_code)
    ) AS n_samples,
    count(*) FILTER (states.state_code > 0) / nullif(n_samples, 0) AS gained,
    if(n_samples = count(states.state_code), avg((states.state_code < 0)::INTEGER), NULL) AS lost
FROM gene_states() AS states
JOIN samples ON samples.sample_id = states.sample_id
GROUP BY samples.tissue, states.gene, states.chrom, states.start_pos, states.end_pos;

-- The genes that are gained or lost in some adjacent tissue and in no normal tissue. One row per gene.
--
-- Paper: Gao et al. 2018
--
-- Example:
--     FROM copy_number_field_defects ORDER BY n_altered DESC, gene LIMIT 5;
CREATE VIEW copy_number_field_defects AS
SELECT
    feature AS gene, chrom, start_pos, end_pos,
    altered_cases AS n_altered, gained_cases AS n_gained, lost_cases AS n_lost, n_cases AS n_adjacent
FROM copy_number_defects('tissue', 'adjacent', 'normal')
WHERE pattern = 'defect';

-- The state of every copy-number field defect in every sample. One row per sample and gene.
CREATE VIEW _copy_number_defect_states AS
WITH _defects AS MATERIALIZED (
    SELECT gene FROM copy_number_field_defects
), _genes AS (
    -- One more gene, since gene_states() rejects an empty table.
    FROM genes WHERE gene IN (FROM _defects UNION SELECT min(gene) FROM genes)
)
SELECT
    states.sample_id, samples.subject_id, if(is_tumour(samples.tissue), 'tumour', lower(trim(samples.tissue))) AS tissue,
    states.gene, states.chrom, states.start_pos, states.end_pos, states.seg_mean, states.state_code,
    states.seg_mean - baselines.baseline AS centred_mean
FROM gene_states(genes := '_genes') AS states
JOIN (SELECT DISTINCT sample_id, baseline FROM segment_states(log_ratios := NULL)) AS baselines
    ON baselines.sample_id = states.sample_id
SEMI JOIN _defects ON _defects.gene = states.gene
JOIN samples ON samples.sample_id = states.sample_id;

-- The fraction of all copy-number field defects that each sample carries. One row per sample.
--
-- This describes the cohort. Adjacent and normal samples chose the genes, so test the difference between them
-- with `copy_number_risk_cv()`.
--
-- Paper: Gao et al. 2018
--
-- Example:
--     SELECT tissue, avg(defect_fraction) FROM copy_number_defect_fractions GROUP BY tissue ORDER BY tissue;
CREATE VIEW copy_number_defect_fractions AS
SELECT
    sample_id, subject_id, tissue,
    avg((state_code <> 0)::INTEGER) AS defect_fraction,
    count(*) FILTER (state_code <> 0) AS n_defects,
    count(state_code) AS n_present
FROM _copy_number_defect_states
GROUP BY sample_id, subject_id, tissue;

-- Each copy-number defect of adjacent tissue beside the matched tumour. One row per pair of overlapping segments.
--
-- `change` is 'progressed' where the tumour goes over 0.1 further the same way, 'reversed' where it goes over 0.1
-- back, and otherwise 'kept'. Each mean is measured from its sample's baseline.
--
-- Paper: Gao et al. 2018
--
-- Example:
--     SELECT direction, change, count(*) FROM copy_number_progression GROUP BY direction, change;
CREATE VIEW copy_number_progression AS
WITH _states AS MATERIALIZED (FROM _copy_number_defect_states)
SELECT
    adjacent.subject_id, adjacent.sample_id AS adjacent_id, tumour.sample_id AS tumour_id,
    adjacent.chrom, min(adjacent.start_pos) AS start_pos, max(adjacent.end_pos) AS end_pos, count(*) AS n_genes,
    if(adjacent.state_code > 0, 'gain', 'loss') AS direction,
    adjacent.seg_mean AS adjacent_mean, tumour.seg_mean AS tumour_mean,
    CASE
        WHEN abs(tumour.centred_mean - adjacent.centred_mean) <= 0.1 THEN 'kept'
        WHEN (tumour.centred_mean > adjacent.centred_mean) = (adjacent.state_code > 0) THEN 'progressed'
        ELSE 'reversed'
    END AS change
FROM _states AS adjacent
JOIN _states AS tumour ON tumour.subject_id = adjacent.subject_id AND tumour.gene = adjacent.gene
WHERE adjacent.tissue = 'adjacent' AND adjacent.state_code <> 0
    AND tumour.tissue = 'tumour' AND tumour.seg_mean IS NOT NULL
GROUP BY
    adjacent.subject_id, adjacent.sample_id, tumour.sample_id, adjacent.chrom,
    adjacent.state_code, adjacent.seg_mean, tumour.seg_mean, adjacent.centred_mean, tumour.centred_mean;

-- Whether the copy-number defects of adjacent tissue go further in the matched tumour. One row for the cohort.
--
-- `p_value` is a one-sided signed-rank test of each subject's progressed against reversed segments. `p_fisher` is
-- the paper's one-sided test, which counts every segment as independent.
--
-- Paper: Gao et al. 2018
--
-- Example:
--     FROM copy_number_progression_test;
CREATE VIEW copy_number_progression_test AS
WITH _subjects AS (
    SELECT
        count(*) FILTER (direction = 'gain' AND change = 'progressed') AS gain_up,
        count(*) FILTER (direction = 'gain' AND change = 'reversed') AS gain_down,
        count(*) FILTER (direction = 'loss' AND change = 'reversed') AS loss_up,
        count(*) FILTER (direction = 'loss' AND change = 'progressed') AS loss_down
    FROM copy_number_progression
    GROUP BY subject_id
)
SELECT
    count(*) AS n_subjects,
    sum(gain_up + loss_down)::BIGINT AS n_progressed,
    sum(gain_down + loss_up)::BIGINT AS n_reversed,
    signed_rank_test(gain_up + loss_down, gain_down + loss_up, alternative := 'greater').p_value AS p_value,
    fisher_2x2(sum(gain_up), sum(gain_down), sum(loss_up), sum(loss_down), alternative := 'greater').p_value AS p_fisher
FROM _subjects;

-- How well each kind of change separates adjacent from normal tissue, out of fold. One row per data type.
--
-- Both scores use the same folds of the samples that have both kinds of data. `p_value` is the paper's one-sided
-- rank-sum test of the scores.
--
-- Paper: Gao et al. 2018
--
-- Example:
--     FROM methylation_vs_copy_number;
CREATE VIEW methylation_vs_copy_number AS
WITH _segmented AS (
    FROM samples SEMI JOIN segments USING (sample_id)
), _by_methylation AS MATERIALIZED (
    FROM field_defect_cv('tissue', 'adjacent', 'normal', sheet := '_segmented')
), _both AS (
    FROM samples SEMI JOIN _by_methylation USING (sample_id)
), _scores AS (
    SELECT 'methylation' AS data_type, score, is_case FROM _by_methylation
    UNION ALL
    SELECT 'copy number', score, is_case FROM copy_number_risk_cv('tissue', 'adjacent', 'normal', sheet := '_both')
), _tests AS (
    SELECT
        data_type, count(score) AS n_samples, auc(score, is_case) AS area,
        rank_sum_test(score, is_case, alternative := 'greater').p_value AS p_value
    FROM _scores
    GROUP BY data_type
)
SELECT data_type, n_samples, area.auc, area.ci_low, area.ci_high, p_value FROM _tests ORDER BY data_type DESC;

-- The methylation defects of each adjacent sample that lie in its losses and deletions. One row per sample.
--
-- A deleted probe reads near β = 0.5, which would be misclassified as a defect. The sample's fractions of methylation and of
-- copy-number defects are given beside the counts.
--
-- Paper: Gao et al. 2018
--
-- Example:
--     SELECT sum(n_in_deletion), max(share_in_loss), corr(methylation_fraction, copy_number_fraction)
--     FROM defects_in_deletions;
CREATE VIEW defects_in_deletions AS
WITH _adjacent AS (
    FROM samples WHERE lower(trim(tissue)) = 'adjacent'
), _defects AS MATERIALIZED (
    SELECT z.sample_id, z.is_defect, probes.chrom, probes.pos, probes.build
    FROM field_defect_z_scores('field_defect_model', sheet := '_adjacent') AS z
    LEFT JOIN probes ON probes.probe_id = if(z.is_defect, z.probe_id, NULL)
), _counts AS (
    SELECT
        _defects.sample_id,
        count(*) FILTER (is_defect) AS n_defects,
        count(state) FILTER (is_defect) AS n_called,
        count(*) FILTER (is_defect AND state = 'loss') AS n_in_loss,
        count(*) FILTER (is_defect AND state = 'deletion') AS n_in_deletion,
        avg(is_defect::INTEGER) AS methylation_fraction
    FROM _defects
    LEFT JOIN position_states('_defects') AS states USING (sample_id, chrom, pos)
    GROUP BY _defects.sample_id
)
SELECT
    _counts.sample_id, _counts.n_defects, n_called, n_in_loss, n_in_deletion,
    n_in_loss / nullif(n_called, 0) AS share_in_loss,
    methylation_fraction, fractions.defect_fraction AS copy_number_fraction
FROM _counts
LEFT JOIN copy_number_defect_fractions AS fractions ON fractions.sample_id = _counts.sample_id;

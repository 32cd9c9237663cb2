-- Topic: imprinting

-- Allelic ratios and calls, from the deepest of a subject's tumours and the deepest of their controls.
CREATE VIEW _subject_ratios AS
SELECT c.*, s.subject_id, CASE WHEN is_case THEN 'tumour' ELSE 'control' END AS tissue
FROM loi_calls c JOIN samples s USING (sample_id)
QUALIFY row_number() OVER (
    PARTITION BY c.chrom, c.pos, s.subject_id, c.is_case ORDER BY c.ref_count + c.alt_count DESC, sample_id
) = 1;

-- Expression of imprinted genes against copy number in tumours, adjusted for subtype. One row per gene and state.
--
-- Both rows of a gene come from one linear model. `log2_fold_change` compares a 'gain' or a 'loss' with no change.
--
-- Paper: Goovaerts et al. 2018
--
-- Example:
--     SELECT gene, state, n_in_state, log2_fold_change, q_value FROM imprinted_expression_by_copy_number LIMIT 5;
CREATE VIEW imprinted_expression_by_copy_number AS
WITH _hosts AS MATERIALIZED (SELECT gene, gene_id, chrom, start_pos, end_pos, build FROM imprinted_genes),
_sheet AS MATERIALIZED (
    SELECT sample_id, subject_id, coalesce(subtype::VARCHAR, '') AS subtype FROM _imprinting_samples WHERE _is_tumour
),
_tumours AS (
    SELECT gene, value, sign(state_code) AS change, subtype
    FROM gene_states(genes := '_hosts')
    JOIN _gene_levels('_hosts') USING (gene, sample_id)
    JOIN _sheet USING (sample_id)
    WHERE state_code IS NOT NULL
    QUALIFY row_number() OVER (PARTITION BY gene, subject_id ORDER BY sample_id, chrom) = 1
),
_fitted AS (
    SELECT gene, state, count_if(change = tested)::BIGINT AS n_in_state,
        count(DISTINCT change) + count(DISTINCT subtype) - 2 AS n_terms,
        unnest(linear_regression(
            value, change = tested, covariates := [(change = -tested)::INT] || [(subtype = s)::INT FOR s IN subtypes]
        ))
    FROM _tumours, (VALUES ('gain', 1), ('loss', -1)) AS _states(state, tested),
        (SELECT list(DISTINCT subtype ORDER BY subtype) AS subtypes FROM _sheet)
    GROUP BY gene, state
),
_noted AS (
    SELECT * REPLACE (CASE
        WHEN n IS NULL THEN 'no tumour has both expression and copy number'
        WHEN n_in_state = 0 THEN 'no tumour has this state'
        -- The regression drops a collinear term, which would leave the effect unadjusted.
        WHEN list_count(coefficients) < n_terms THEN 'copy number is confounded with subtype, or never unchanged'
        ELSE note
    END AS note)
    FROM (SELECT DISTINCT gene, unnest(['gain', 'loss']) AS state FROM _hosts) LEFT JOIN _fitted USING (gene, state)
),
_tested AS (
    SELECT gene, state, n, n_in_state, note,
        if(note IS NULL, COLUMNS(['estimate', 'ci_low', 'ci_high', 'p_value']), NULL)
    FROM _noted
)
SELECT gene, state, n, n_in_state, estimate AS log2_fold_change, ci_low, ci_high, p_value, q_value, note
FROM adjust_p('_tested')
ORDER BY p_value, gene, state;

-- Copy number beside each call, since a gain or loss of one allele also shifts the ratio. One row per SNP and tumour.
--
-- Paper: Goovaerts et al. 2018
--
-- Example:
--     SELECT state, count(*) FROM loi_copy_number WHERE loi GROUP BY state ORDER BY state;
CREATE VIEW loi_copy_number AS
WITH _calls AS MATERIALIZED (FROM loi_calls WHERE is_case)
SELECT sample_id, chrom, pos, ref_count, alt_count, allelic_ratio, loi, seg_mean, state, state_code, build
FROM _calls LEFT JOIN position_states('_calls') USING (sample_id, chrom, pos);

-- Whether loss of imprinting is associated with copy number (loss, none or gain), by χ² test. One row per imprinted SNP.
--
-- Paper: Goovaerts et al. 2018
--
-- Example:
--     SELECT chrom, pos, n_loi, n_loi_gained, q_value, note FROM loi_copy_number_tests LIMIT 5;
CREATE VIEW loi_copy_number_tests AS
WITH _tumours AS (
    SELECT c.chrom, c.pos, c.loi, sign(c.state_code) AS change
    FROM loi_copy_number c JOIN samples s USING (sample_id)
    QUALIFY row_number() OVER (
        PARTITION BY c.chrom, c.pos, s.subject_id ORDER BY change IS NULL, c.ref_count + c.alt_count DESC, sample_id
    ) = 1
),
_tested AS (
    SELECT chrom, pos, count(change) FILTER (loi) AS n_loi, count(*) FILTER (loi AND change > 0) AS n_loi_gained,
        count(*) FILTER (loi AND change < 0) AS n_loi_lost, unnest(chi_square_test(loi, change))
    FROM _tumours
    GROUP BY chrom, pos
)
SELECT chrom, pos, n, n_loi, n_loi_gained, n_loi_lost, statistic, df, p_value, q_value, note
FROM adjust_p('_tested')
ORDER BY p_value, chrom, pos;

-- Survival against the tumour's allelic ratio, by Cox regression adjusted for age. One row per SNP and `among`.
--
-- `among` is 'all' or 'likely heterozygous'. `hazard_ratio` compares a ratio of 1 with one of 0, and `p_value` comes
-- from permuting the ratios. It reads the sheet's `survival_time`, `died` and `age`.
--
-- Paper: Goovaerts et al. 2018
--
-- Example:
--     SELECT chrom, pos, among, hazard_ratio, p_value, q_value FROM imprinting_survival LIMIT 5;
CREATE VIEW imprinting_survival AS
WITH _tumours AS (
    SELECT r.chrom, r.pos, r.allelic_ratio, s.survival_time, s.died, s.age, r.likely_heterozygous,
        unnest(['all', 'likely heterozygous']) AS among
    FROM _subject_ratios r JOIN samples s USING (sample_id)
    WHERE r.is_case
),
_tested AS (
    SELECT chrom, pos, among, unnest(cox_regression(
        survival_time, died, CASE WHEN among = 'all' OR likely_heterozygous THEN allelic_ratio END,
        covariates := [age], permutations := 10000
    ))
    FROM _tumours
    GROUP BY chrom, pos, among
)
SELECT chrom, pos, among, n, events, hazard_ratio, ci_low, ci_high, p_permutation AS p_value, q_value, note
FROM adjust_p('_tested', p := 'p_permutation', per := 'among')
ORDER BY p_permutation, chrom, pos, among;

-- The allelic ratio of likely heterozygotes against age, by Spearman's test. One row per SNP and tissue.
--
-- Paper: Goovaerts et al. 2018
--
-- Example:
--     SELECT chrom, pos, tissue, correlation, q_value FROM imprinting_age LIMIT 5;
CREATE VIEW imprinting_age AS
WITH _tested AS (
    SELECT r.chrom, r.pos, r.tissue, unnest(spearman_test(CASE WHEN likely_heterozygous THEN allelic_ratio END, s.age))
    FROM _subject_ratios r JOIN samples s USING (sample_id)
    GROUP BY r.chrom, r.pos, r.tissue
)
SELECT chrom, pos, tissue, n, correlation, p_value, q_value, note
FROM adjust_p('_tested', per := 'tissue')
ORDER BY p_value, chrom, pos, tissue;

-- The allelic ratio of likely heterozygotes against infiltration, by Spearman's test. One row per SNP and tissue.
--
-- Lymphocytes that express both alleles would mimic loss of imprinting. Their share is that of the cell types in
-- a table `cell_reference` (see `cell_fractions`) named immune, IC, lymphocyte, B, T, NK, CD4… or CD8….
--
-- Paper: Goovaerts et al. 2018
--
-- Example:
--     SELECT chrom, pos, correlation, q_value FROM imprinting_lymphocytes WHERE tissue = 'tumour' LIMIT 5;
CREATE VIEW imprinting_lymphocytes AS
WITH _cells AS (
    SELECT *, regexp_matches(cell_type, '(?i)^(immune|ic$|lympho|[bt]$|[bt].?(cell|mem|nv|reg)|nk|cd[48])') AS counted
    FROM cell_fractions('cell_reference')
),
_infiltration AS (
    SELECT sample_id, CASE WHEN bool_or(counted) THEN list_sum(list(fraction ORDER BY cell_type) FILTER (counted))
        ELSE error('cell_reference has no lymphocytes. Name that cell type immune.') END AS fraction
    FROM _cells
    GROUP BY sample_id
),
_tested AS (
    SELECT chrom, pos, tissue, unnest(spearman_test(CASE WHEN likely_heterozygous THEN allelic_ratio END, fraction))
    FROM _subject_ratios LEFT JOIN _infiltration USING (sample_id)
    GROUP BY chrom, pos, tissue
)
SELECT chrom, pos, tissue, n, correlation, p_value, q_value, note
FROM adjust_p('_tested', per := 'tissue')
ORDER BY p_value, chrom, pos, tissue;

-- The rows of `_subject_ratios` with the subject's dosage of the alternative allele in `genotypes`, or NULL.
CREATE VIEW _genotyped_ratios AS
WITH _calls AS MATERIALIZED (FROM _subject_ratios),
_dna AS (
    SELECT chrom, pos, s.subject_id, round(CASE WHEN g.ref = c.ref THEN g.dosage ELSE 2 - g.dosage END) AS dosage
    FROM genotypes g
    JOIN (SELECT DISTINCT chrom, pos, ref, alt, build FROM _calls) c USING (chrom, pos)
    JOIN (SELECT sample_id, subject_id, tissue FROM samples) s USING (sample_id)
    WHERE list_sort([g.ref, g.alt]) = list_sort([c.ref, c.alt])
        AND _builds_agree('allele_counts', c.build, 'genotypes', g.build)
    QUALIFY row_number() OVER (
        PARTITION BY chrom, pos, s.subject_id ORDER BY is_tumour(s.tissue) IS TRUE, sample_id, g.ref
    ) = 1
)
FROM _calls LEFT JOIN _dna USING (chrom, pos, subject_id);

-- RNA against the subjects' DNA in `genotypes`. One row per imprinted SNP and tissue.
--
-- Imprinting is confirmed by heterozygotes that express one allele (`n_heterozygous` less `n_loi_confirmed`), and a
-- loss by a heterozygous genotype. `concordance` is the share of homozygotes whose RNA has just their allele. DNA
-- from any sample of the subject is used, and a tumour's only if there is no other.
--
-- Paper: Goovaerts et al. 2018
--
-- Example:
--     FROM imprinting_concordance WHERE n_loi > 0;
CREATE VIEW imprinting_concordance AS
SELECT chrom, pos, tissue, count(dosage) AS n_genotyped, count(*) FILTER (dosage = 1) AS n_heterozygous,
    count(dosage) FILTER (loi) AS n_loi, count(*) FILTER (loi AND dosage = 1) AS n_loi_confirmed,
    avg((NOT loi AND (alt_count > ref_count) = (dosage = 2))::INTEGER) FILTER (dosage <> 1) AS concordance
FROM _genotyped_ratios
GROUP BY chrom, pos, tissue
ORDER BY chrom, pos, tissue;

-- Expression in biallelic tumours against monoallelic tumours, and against monoallelic controls, by rank sum test.
-- One row per imprinted SNP and `reference`.
--
-- Only subjects who are heterozygous in `genotypes` count, since a homozygote cannot show both alleles. A sample needs
-- 10 reads, because biallelic expression is easier to call with more, and is monoallelic if its `probability` in
-- `loi_calls` is at most 0.1. `log2_fold_change` compares mean counts per million at the SNP.
--
-- Paper: Goovaerts et al. 2018
--
-- Example:
--     SELECT chrom, pos, reference, n_biallelic, log2_fold_change, q_value FROM biallelic_expression_changes LIMIT 5;
CREATE VIEW biallelic_expression_changes AS
WITH _compared AS (
    SELECT chrom, pos, reference, (ref_count + alt_count) / nullif(library_size, 0) AS level,
        CASE WHEN dosage = 1 AND ref_count + alt_count >= 10 AND level IS NOT NULL THEN
            CASE WHEN loi AND is_case THEN true WHEN probability <= 0.1 AND tissue = reference THEN false END
        END AS is_biallelic
    FROM _genotyped_ratios LEFT JOIN library_sizes USING (sample_id), (VALUES ('tumour'), ('control')) _r(reference)
),
_tested AS (
    SELECT chrom, pos, reference, count(*) FILTER (is_biallelic) AS n_biallelic,
        count(*) FILTER (NOT is_biallelic) AS n_monoallelic,
        log2(avg(level) FILTER (is_biallelic) / avg(level) FILTER (NOT is_biallelic)) AS log2_fold_change,
        unnest(rank_sum_test(level, is_biallelic))
    FROM _compared
    GROUP BY chrom, pos, reference
)
SELECT chrom, pos, reference, n_biallelic, n_monoallelic, log2_fold_change, p_value, q_value, note
FROM adjust_p('_tested', per := 'reference')
ORDER BY p_value, chrom, pos, reference;

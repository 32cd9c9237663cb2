-- Topic: imprinting

-- The tumours and the controls of the imprinting views.
CREATE VIEW _imprinting_samples AS
SELECT *, is_tumour(tissue) IS TRUE AS _is_tumour
FROM samples
WHERE _is_tumour OR lower(trim(tissue)) = (FROM imprinting_controls());

-- Each sample's TMM-normalised library size, from the counts in `expression`. One row per sample.
--
-- Example:
--     FROM library_sizes ORDER BY sample_id LIMIT 5;
CREATE VIEW library_sizes AS
SELECT sample_id, lib_size * tmm_factor AS library_size FROM tmm_factors();

-- The genes that imprinted SNPs lie in. One row per SNP and gene, with a NULL gene for a SNP in none.
--
-- Where `n_genes` is above 1 the genes overlap, and the reads do not identify the imprinted one.
--
-- Paper: Goovaerts et al. 2018
--
-- Example:
--     SELECT chrom, pos, gene, in_exon FROM imprinted_snp_genes LIMIT 5;
CREATE VIEW imprinted_snp_genes AS
WITH _snps AS MATERIALIZED (SELECT chrom, pos, ref, alt, i_hat, q_value, build FROM imprinted_snps),
_parts AS (SELECT gene, feature, chrom, start_pos, end_pos, build FROM genes WHERE feature IN ('gene', 'exon')),
_hits AS (
    SELECT chrom, pos, gene, bool_or(feature = 'exon') AS in_exon
    FROM interval_overlaps('_parts', '_snps')
    GROUP BY chrom, pos, gene
)
SELECT chrom, pos, ref, alt, gene, coalesce(in_exon, false) AS in_exon,
    count(gene) OVER (PARTITION BY chrom, pos) AS n_genes, i_hat, q_value, build
FROM _snps LEFT JOIN _hits USING (chrom, pos)
ORDER BY chrom, pos, gene;

-- The genes that contain an imprinted SNP. One row per gene.
--
-- Paper: Goovaerts et al. 2018
--
-- Example:
--     SELECT gene, n_snps, median_i_hat FROM imprinted_genes;
CREATE VIEW imprinted_genes AS
WITH _found AS (
    SELECT gene, chrom, count(*) AS n_snps, median(i_hat) AS median_i_hat, min(q_value) AS min_q_value,
        min(pos) AS first_snp, max(pos) AS last_snp
    FROM imprinted_snp_genes
    GROUP BY gene, chrom
)
SELECT gene, min(gene_id) AS gene_id, chrom, min(start_pos) AS start_pos, max(end_pos) AS end_pos, n_snps,
    median_i_hat, min_q_value, min(build) AS build
FROM _found JOIN genes USING (gene, chrom)
-- A name such as Y_RNA recurs along a chromosome, so only the copies with the SNPs count.
WHERE feature = 'gene' AND start_pos <= last_snp AND end_pos >= first_snp
GROUP BY gene, chrom, n_snps, median_i_hat, min_q_value
ORDER BY chrom, start_pos, gene;

-- Counts per million at imprinted SNPs, and each gene's mean over its SNPs. One row per SNP or gene, and sample.
--
-- `kind` is 'snp' or 'gene', and `feature` is chrom:pos or the gene. Library sizes come from `expression`.
--
-- Paper: Goovaerts et al. 2018
--
-- Example:
--     FROM imprinted_expression WHERE kind = 'gene' ORDER BY feature, sample_id LIMIT 5;
CREATE VIEW imprinted_expression AS
WITH _hosts AS MATERIALIZED (FROM imprinted_snp_genes),
_snps AS (
    SELECT chrom, pos, ref, alt, build, string_agg(gene, ',' ORDER BY gene) AS gene
    FROM _hosts
    GROUP BY chrom, pos, ref, alt, build
),
_levels AS MATERIALIZED (
    SELECT chrom, pos, sample_id, 1e6 * depth / library_size AS cpm
    FROM snp_depths(imprinted := '_snps') JOIN library_sizes USING (sample_id)
    WHERE library_size > 0
)
SELECT 'snp' AS kind, chrom || ':' || pos AS feature, gene, sample_id, cpm
FROM _levels JOIN _snps USING (chrom, pos)
UNION ALL
SELECT 'gene', gene, gene, sample_id, list_avg(list(cpm ORDER BY chrom, pos))
FROM _levels JOIN _hosts USING (chrom, pos)
WHERE gene IS NOT NULL
GROUP BY gene, sample_id;

-- The exons of imprinted genes in the table `exon_expression`, with the columns of `imprinted_expression`.
CREATE VIEW _imprinted_exons AS
WITH _hosts AS MATERIALIZED (SELECT gene, chrom, start_pos, end_pos FROM imprinted_genes),
_named AS (
    SELECT gene AS feature, regexp_extract(gene, '^([^:]+):(\d+)-(\d+)', ['chrom', 'first', 'last']) AS place
    FROM (SELECT DISTINCT gene FROM exon_expression)
),
_exons AS (
    SELECT feature, place.chrom, place.first::BIGINT AS start_pos, place.last::BIGINT AS end_pos
    FROM _named
    WHERE CASE WHEN place.chrom <> '' THEN true
        ELSE error('exon_expression has the exon ' || feature || '. Name exons by position, as in chr20:1000-1200.')
    END
),
_inside AS (
    SELECT feature, string_agg(gene, ',' ORDER BY gene) AS gene
    FROM interval_overlaps('_exons', '_hosts')
    GROUP BY feature
)
SELECT 'exon' AS kind, i.feature, i.gene, sample_id,
    CASE e.scale WHEN 'counts' THEN 1e6 * e.value / nullif(library_size, 0) WHEN 'log' THEN 2 ** e.value
        ELSE e.value END AS cpm
FROM exon_expression e JOIN _inside i ON i.feature = e.gene LEFT JOIN library_sizes USING (sample_id);

-- Tumours against controls in a relation like `imprinted_expression`. Replicates of a subject are averaged.
CREATE MACRO _tumour_expression_tests(_levels, _sheet) AS TABLE
WITH _subjects AS (
    SELECT kind, feature, _l.gene, _is_tumour, list_avg(list(cpm ORDER BY sample_id)) AS cpm
    FROM query_table(_levels) _l
    JOIN (SELECT sample_id, subject_id, _is_tumour FROM query_table(_sheet)) USING (sample_id)
    GROUP BY kind, feature, _l.gene, subject_id, _is_tumour
)
SELECT kind, feature, gene,
    log2(nullif(avg(cpm) FILTER (_is_tumour), 0) / nullif(avg(cpm) FILTER (NOT _is_tumour), 0)) AS log2_fold_change,
    unnest(rank_sum_test(cpm, _is_tumour))
FROM _subjects
GROUP BY kind, feature, gene;

-- Each subtype against controls in a relation like `imprinted_expression`. Controls take the empty label.
CREATE MACRO _subtype_expression_tests(_levels, _sheet) AS TABLE
WITH _labels AS (
    SELECT sample_id, subject_id, CASE WHEN _is_tumour THEN nullif(subtype::VARCHAR, '') ELSE '' END AS subtype
    FROM query_table(_sheet)
),
_subjects AS MATERIALIZED (
    SELECT kind, feature, gene, subtype, list_avg(list(cpm ORDER BY sample_id)) AS cpm
    FROM query_table(_levels) JOIN _labels USING (sample_id)
    WHERE subtype IS NOT NULL
    GROUP BY kind, feature, gene, subject_id, subtype
),
_means AS (
    SELECT kind, feature, gene, subtype, count(cpm) AS n_cases,
        nullif(avg(cpm), 0) / nullif(max(avg(cpm) FILTER (subtype = '')) OVER (PARTITION BY kind, feature), 0) AS fold
    FROM _subjects
    GROUP BY kind, feature, gene, subtype
),
_pairs AS (
    SELECT kind, feature, kruskal_test(cpm, subtype).p_value AS p_kruskal, unnest(dunn_test(cpm, subtype)) AS dunn
    FROM _subjects
    GROUP BY kind, feature
)
SELECT _m.kind, _m.feature, gene, subtype, log2(fold) AS log2_fold_change, -dunn.z AS z, dunn.p_value, p_kruskal,
    n_cases, CASE WHEN dunn IS NULL THEN 'no values in this subtype or in controls' ELSE dunn.note END AS note
FROM _means _m
LEFT JOIN _pairs _p ON _m.kind = _p.kind AND _m.feature = _p.feature AND dunn.group1 = '' AND dunn.group2 = subtype
WHERE subtype <> '';

-- Expression of imprinted SNPs and genes in tumours against controls, by rank sum test. One row per SNP or gene.
--
-- `log2_fold_change` compares mean counts per million. `q_value` is adjusted over SNPs and over genes.
--
-- Paper: Goovaerts et al. 2018
--
-- Example:
--     SELECT gene, log2_fold_change, q_value FROM imprinted_expression_changes WHERE kind = 'gene' LIMIT 5;
CREATE VIEW imprinted_expression_changes AS
WITH _tested AS (FROM _tumour_expression_tests('imprinted_expression', '_imprinting_samples'))
SELECT kind, feature, gene, log2_fold_change, p_value, q_value, n_cases, n_controls, note
FROM adjust_p('_tested', per := 'kind')
ORDER BY p_value, kind, feature;

-- Expression of imprinted SNPs and genes in each subtype against controls. One row per SNP or gene, and subtype.
--
-- `p_kruskal` tests controls and all subtypes at once, and `p_value` is Dunn's test of this subtype against controls.
--
-- Paper: Goovaerts et al. 2018
--
-- Example:
--     SELECT gene, subtype, log2_fold_change, q_value FROM imprinted_expression_by_subtype WHERE kind = 'gene' LIMIT 5;
CREATE VIEW imprinted_expression_by_subtype AS
WITH _tested AS (FROM _subtype_expression_tests('imprinted_expression', '_imprinting_samples'))
SELECT kind, feature, gene, subtype, log2_fold_change, z, p_value, q_value, p_kruskal, n_cases, note
FROM adjust_p('_tested', per := 'kind')
ORDER BY p_value, kind, feature, subtype;

-- Expression of the exons of imprinted genes in tumours against controls. One row per exon.
--
-- It needs a table `exon_expression`, ingested as expression, whose features are named by position, as in
-- chr20:30102241-30102537. Counts are divided by `library_sizes`, so the table may contain only a few genes' exons.
--
-- Paper: Goovaerts et al. 2018
--
-- Example:
--     SELECT gene, exon, log2_fold_change, q_value FROM imprinted_exon_changes LIMIT 5;
CREATE VIEW imprinted_exon_changes AS
WITH _tested AS (FROM _tumour_expression_tests('_imprinted_exons', '_imprinting_samples'))
SELECT feature AS exon, gene, log2_fold_change, p_value, q_value, n_cases, n_controls, note
FROM adjust_p('_tested')
ORDER BY p_value, exon;

-- As `imprinted_exon_changes`, for each subtype against controls by Dunn's test. One row per exon and subtype.
--
-- Paper: Goovaerts et al. 2018
--
-- Example:
--     SELECT gene, exon, subtype, log2_fold_change, q_value FROM imprinted_exons_by_subtype LIMIT 5;
CREATE VIEW imprinted_exons_by_subtype AS
WITH _tested AS (FROM _subtype_expression_tests('_imprinted_exons', '_imprinting_samples'))
SELECT feature AS exon, gene, subtype, log2_fold_change, z, p_value, q_value, p_kruskal, n_cases, note
FROM adjust_p('_tested')
ORDER BY p_value, exon, subtype;

-- Why a SNP is more biallelic in tumours. One row per imprinted SNP.
--
-- Where imprinting has `changed`, `mechanism` is 'loss of imprinting' if the silenced allele rose (q ≤ 0.1),
-- 'active allele silenced' if it did not and expression fell (q ≤ 0.05), and otherwise 'unexplained'.
--
-- Paper: Goovaerts et al. 2018
--
-- Example:
--     SELECT chrom, pos, mechanism, silenced_log2_fold_change, log2_fold_change
--     FROM imprinting_mechanisms WHERE changed;
CREATE VIEW imprinting_mechanisms AS
WITH _snps AS MATERIALIZED (FROM imprinted_snps),
_sizes AS MATERIALIZED (FROM library_sizes WHERE library_size > 0),
_levels AS (
    SELECT 'snp' AS kind, chrom || ':' || pos AS feature, NULL AS gene, sample_id, depth / library_size AS cpm
    FROM snp_depths(imprinted := '_snps') JOIN _sizes USING (sample_id)
),
_tested AS (FROM _tumour_expression_tests('_levels', '_imprinting_samples'))
SELECT chrom, pos, r.changed,
    CASE WHEN NOT r.changed THEN NULL
        WHEN s.q_value <= 0.1 THEN 'loss of imprinting'
        WHEN s.q_value > 0.1 AND e.q_value <= 0.05 AND e.log2_fold_change < 0 THEN 'active allele silenced'
        ELSE 'unexplained'
    END AS mechanism,
    r.ratio_diff, r.q_value, s.log2_fold_change AS silenced_log2_fold_change, s.q_value AS q_silenced,
    e.log2_fold_change, e.q_value AS q_expression, coalesce(r.note, s.note, e.note) AS note, r.build
FROM differential_imprinting('tissue', 'tumour', (FROM imprinting_controls()), imprinted := '_snps') r
JOIN silenced_allele_expression(
    'tissue', 'tumour', (FROM imprinting_controls()), imprinted := '_snps', libraries := '_sizes'
) s USING (chrom, pos)
LEFT JOIN adjust_p('_tested') e ON e.feature = chrom || ':' || pos
ORDER BY r.p_value, chrom, pos;

-- Topic: imprinting

-- Known differentially methylated regions: the track of `regions` named dmr or dmrs.
CREATE VIEW _dmrs AS
SELECT coalesce(name, chrom || ':' || start_pos || '-' || end_pos) AS dmr, chrom, start_pos, end_pos, build
FROM regions
WHERE lower(track) IN ('dmr', 'dmrs');

-- The probes in and within 2 kb of imprinted genes, once for each such gene.
CREATE VIEW _imprinted_probes AS
WITH _hosts AS MATERIALIZED (SELECT gene, gene_id, chrom, start_pos, end_pos, build FROM imprinted_genes),
_probes AS (SELECT probe_id, chrom, pos, build FROM probes)
SELECT DISTINCT probe_id, gene, gene_id, chrom, pos, build FROM interval_overlaps('_probes', '_hosts', flank_bp := 2000);

-- Every probe's median in controls. One methylated allele puts it between a third and two thirds.
CREATE VIEW _control_methylation AS
SELECT probe_id, median_beta, median_beta BETWEEN 1 / 3 AND 2 / 3 AS hemimethylated
FROM median_methylation('tissue', (FROM imprinting_controls()));

-- Methylation in and within 2 kb of imprinted genes. One row per probe and gene.
--
-- A probe is `hemimethylated` if its median β in controls is between a third and two thirds. `dmr` is the region of
-- the track 'dmr' that it lies in. `p_value` is the rank sum test of tumours against controls.
--
-- Paper: Goovaerts et al. 2018
--
-- Example:
--     SELECT gene, probe_id, median_beta, dmr, delta_beta, q_value FROM imprinted_probes LIMIT 5;
CREATE VIEW imprinted_probes AS
WITH _near AS MATERIALIZED (FROM _imprinted_probes),
_known AS (
    SELECT probe_id, string_agg(DISTINCT dmr, ',' ORDER BY dmr) AS dmr
    FROM interval_overlaps('_near', '_dmrs')
    GROUP BY probe_id
),
_tested AS (
    SELECT probe_id, delta_beta, p_value, note
    FROM differential_methylation('tissue', 'tumour', (FROM imprinting_controls()), test := 'rank_sum')
    SEMI JOIN _near USING (probe_id)
)
SELECT gene, probe_id, chrom, pos, median_beta, hemimethylated, dmr, delta_beta, p_value, q_value, note, build
FROM _near
JOIN adjust_p('_tested') USING (probe_id)
JOIN _control_methylation USING (probe_id)
LEFT JOIN _known USING (probe_id)
ORDER BY chrom, pos, probe_id, gene;

-- Whether imprinted genes have more hemimethylated probes than the rest of the array, by χ² test. One row.
--
-- As in the paper, probes are treated as independent. Neighbours are not, so read the fractions before `p_value`.
--
-- Paper: Goovaerts et al. 2018
--
-- Example:
--     FROM hemimethylation_enrichment;
CREATE VIEW hemimethylation_enrichment AS
WITH _counted AS (
    SELECT count(*) FILTER (near) AS n_probes, count(*) FILTER (near AND hemimethylated) AS n_hemimethylated,
        count(*) FILTER (NOT near) AS n_other, count(*) FILTER (NOT near AND hemimethylated) AS n_other_hemimethylated
    FROM (
        SELECT hemimethylated, probe_id IN (SELECT probe_id FROM _imprinted_probes) AS near
        FROM _control_methylation
        WHERE median_beta IS NOT NULL
    )
),
_tested AS (SELECT *, unnest(prop_test(n_hemimethylated, n_probes, n_other_hemimethylated, n_other)) FROM _counted)
SELECT n_probes, n_hemimethylated, n_hemimethylated / nullif(n_probes, 0) AS fraction,
    n_other_hemimethylated / nullif(n_other, 0) AS other_fraction, statistic, p_value, note
FROM _tested;

-- The nearest known differentially methylated region, from the track 'dmr' of `regions`. One row per imprinted gene.
--
-- Paper: Goovaerts et al. 2018
--
-- Example:
--     SELECT gene, dmr, distance_bp FROM imprinted_gene_dmrs;
CREATE VIEW imprinted_gene_dmrs AS
WITH _hosts AS MATERIALIZED (SELECT gene, chrom, start_pos, end_pos, build FROM imprinted_genes)
SELECT gene, chrom, start_pos, end_pos, dmr, distance_bp, distance_bp = 0 AS overlaps_dmr, build
FROM interval_nearest('_hosts', '_dmrs')
WHERE (
    SELECT CASE WHEN count(*) > 0 THEN true ELSE error('regions has no track named dmr. Ingest known DMRs as that.') END
    FROM _dmrs
)
ORDER BY chrom, start_pos, gene;

-- Methylation against the expression of imprinted genes, by Spearman's test. One row per probe, gene and tissue.
--
-- Tumours and controls are tested separately, since any two differences between them would correlate.
--
-- Paper: Goovaerts et al. 2018
--
-- Example:
--     SELECT gene, probe_id, tissue, correlation, q_value FROM imprinted_methylation_expression LIMIT 5;
CREATE VIEW imprinted_methylation_expression AS
WITH _near AS MATERIALIZED (SELECT probe_id, gene, gene_id FROM _imprinted_probes),
_pairs AS (
    SELECT gene, probe_id, CASE WHEN _is_tumour THEN 'tumour' ELSE 'control' END AS tissue, beta, value
    FROM _probe_levels('_near')
    JOIN _near USING (probe_id)
    JOIN (SELECT sample_id, subject_id, _is_tumour FROM _imprinting_samples) USING (sample_id)
    LEFT JOIN _gene_levels('_near') USING (gene, sample_id)
    QUALIFY row_number() OVER (
        PARTITION BY gene, probe_id, subject_id, _is_tumour ORDER BY value IS NULL, sample_id, value
    ) = 1
),
_tested AS (
    SELECT gene, probe_id, tissue, unnest(spearman_test(beta, value)) FROM _pairs GROUP BY gene, probe_id, tissue
)
SELECT gene, probe_id, tissue, n, correlation, p_value, q_value, note
FROM adjust_p('_tested', per := 'tissue')
ORDER BY p_value, gene, probe_id, tissue;

-- Methylation in and within 2 kb of imprinted genes in each subtype against controls, by rank sum test. One row per
-- probe, gene and subtype.
--
-- Replicates of a subject are averaged. `q_value` is adjusted over all probes and subtypes.
--
-- Paper: Goovaerts et al. 2018
--
-- Example:
--     SELECT gene, probe_id, subtype, delta_beta, q_value FROM imprinted_probes_by_subtype LIMIT 5;
CREATE VIEW imprinted_probes_by_subtype AS
WITH _near AS MATERIALIZED (SELECT probe_id, gene FROM _imprinted_probes),
_labels AS MATERIALIZED (
    SELECT sample_id, subject_id, _is_tumour, CASE WHEN _is_tumour THEN nullif(subtype::VARCHAR, '') END AS own_subtype
    FROM _imprinting_samples
),
_subjects AS (
    SELECT probe_id, _is_tumour, own_subtype, list_avg(list(beta ORDER BY sample_id)) AS beta
    FROM _probe_levels('_near') JOIN _labels USING (sample_id)
    GROUP BY probe_id, subject_id, _is_tumour, own_subtype
),
_tested AS (
    SELECT probe_id, subtype,
        avg(beta) FILTER (own_subtype = subtype) - avg(beta) FILTER (NOT _is_tumour) AS delta_beta,
        unnest(rank_sum_test(beta, CASE WHEN own_subtype = subtype THEN true WHEN NOT _is_tumour THEN false END))
    FROM _subjects, (SELECT DISTINCT own_subtype AS subtype FROM _labels WHERE own_subtype IS NOT NULL)
    GROUP BY probe_id, subtype
)
SELECT gene, probe_id, subtype, delta_beta, p_value, q_value, n_cases, n_controls, note
FROM _near JOIN adjust_p('_tested') USING (probe_id)
ORDER BY p_value, gene, probe_id, subtype;

-- Methylation against the expression of each exon of imprinted genes, by Spearman's test. One row per probe, gene,
-- exon and tissue.
--
-- It needs `exon_expression`, as `imprinted_exon_changes` does. Tumours and controls are tested separately.
--
-- Paper: Goovaerts et al. 2018
--
-- Example:
--     SELECT gene, probe_id, exon, tissue, correlation, q_value FROM imprinted_exon_methylation LIMIT 5;
CREATE VIEW imprinted_exon_methylation AS
WITH _near AS MATERIALIZED (SELECT probe_id, gene FROM _imprinted_probes),
_exons AS (SELECT feature AS exon, unnest(string_split(gene, ',')) AS gene, sample_id, cpm FROM _imprinted_exons),
_pairs AS (
    SELECT gene, probe_id, exon, CASE WHEN _is_tumour THEN 'tumour' ELSE 'control' END AS tissue, beta, cpm
    FROM _probe_levels('_near')
    JOIN _near USING (probe_id)
    JOIN (SELECT sample_id, subject_id, _is_tumour FROM _imprinting_samples) USING (sample_id)
    JOIN _exons USING (gene, sample_id)
    QUALIFY row_number() OVER (
        PARTITION BY gene, probe_id, exon, subject_id, _is_tumour ORDER BY cpm IS NULL, sample_id
    ) = 1
),
_tested AS (
    SELECT gene, probe_id, exon, tissue, unnest(spearman_test(beta, cpm))
    FROM _pairs
    GROUP BY gene, probe_id, exon, tissue
)
SELECT gene, probe_id, exon, tissue, n, correlation, p_value, q_value, note
FROM adjust_p('_tested', per := 'tissue')
ORDER BY p_value, gene, probe_id, exon, tissue;

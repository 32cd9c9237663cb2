-- Topic: quality

-- The sheet, with the columns that the checks read even if it lacks them.
CREATE VIEW _qc_samples AS
SELECT
    sample_id::VARCHAR AS sample_id,
    coalesce(subject_id::VARCHAR, sample_id::VARCHAR) AS subject_id,
    family_id::VARCHAR AS family_id,
    classes.recorded_sex AS written_sex,
    classes.sex
FROM (FROM samples UNION ALL BY NAME SELECT NULL AS subject_id, NULL AS family_id WHERE false)
JOIN classify_samples() AS classes USING (sample_id);

-- The samples of each member of the pedigree. The sheet's family_id disambiguates an id that is in several families.
CREATE VIEW _qc_members AS
SELECT s.sample_id, p.family_id, p.individual_id, p.sex, s.sex AS sheet_sex
FROM (SELECT *, count(DISTINCT family_id) OVER (PARTITION BY individual_id) AS n_families FROM pedigree) p
JOIN _qc_samples s ON s.subject_id = p.individual_id
WHERE p.n_families = 1 OR s.family_id = p.family_id;

-- Missing features in each sample of each assay. One row per assay and sample.
--
-- A sample is `flagged` if it lacks over half of the features that the assay's typical sample has, or over 5% on an
-- array of methylation or log ratios. An array is also flagged if over 5% of its probes failed detection, not counting
-- as many as failed in the best array, up to another 5%.
--
-- Example:
--     FROM qc_missingness ORDER BY missing_fraction DESC LIMIT 5;
CREATE VIEW qc_missingness AS
SELECT
    assay, sample_id, n_features, n_missing, missing_fraction,
    median(missing_fraction) OVER (PARTITION BY assay) AS typical_fraction,
    1 - missing_fraction
        < (1 - typical_fraction) * if(assay IN ('methylation', 'log_ratios') AND typical_fraction < 0.2, 0.95, 0.5)
        OR missing_fraction = 1
        OR n_failed > 0.05 * n_features + least(min(n_failed) OVER (PARTITION BY assay), 0.05 * n_features) AS flagged,
    n_failed
FROM qc_missing_values()
ORDER BY assay, sample_id;

-- Predicted against recorded sex. One row per sample with an assay that is informative for sex.
--
-- The prediction comes from the first of intensities, genotypes, expression and methylation that makes one, and
-- `evidence_agrees` is false if another contradicts it. The recorded sex is the sheet's `sex` or `gender`, or else
-- the pedigree's. A tumour that has lost its inactive X or its Y can be predicted as the other sex.
--
-- Example:
--     SELECT recorded_sex, predicted_sex, count(*) FROM qc_sex GROUP BY ALL ORDER BY ALL;
CREATE VIEW qc_sex AS
WITH _predicted AS (
    SELECT
        *,
        count(DISTINCT predicted_sex) OVER (PARTITION BY sample_id) < 2 AS evidence_agrees
    FROM qc_predicted_sex()
    QUALIFY row_number() OVER (
        PARTITION BY sample_id
        ORDER BY predicted_sex IS NULL, score IS NULL,
            list_position(['intensities', 'genotypes', 'expression', 'methylation'], evidence)
    ) = 1
),
_in_pedigree AS (SELECT sample_id, min(sex) AS sex FROM _qc_members GROUP BY sample_id)
SELECT
    p.sample_id,
    coalesce(s.sex, m.sex) AS recorded_sex,
    p.predicted_sex,
    recorded_sex <> p.predicted_sex AS mismatch,
    p.evidence,
    p.score,
    p.evidence_agrees,
    coalesce(
        p.note,
        CASE WHEN recorded_sex IS NULL THEN
            coalesce('the recorded sex, ' || s.written_sex || ', is not male or female', 'no sex is recorded')
        END
    ) AS note
FROM _predicted p
LEFT JOIN _qc_samples s ON s.sample_id = p.sample_id
LEFT JOIN _in_pedigree m ON m.sample_id = p.sample_id
ORDER BY p.sample_id;

-- Duplicates and swaps. One row per pair of samples that are of one subject, or have one genotype.
--
-- `problem` is 'duplicate' for one genotype under two subjects, and 'mismatch' for two genotypes under one. A swap
-- shows as both: a sample mismatches its own subject and duplicates another. Identical twins declared in the pedigree
-- are not flagged.
--
-- Example:
--     SELECT problem, note, count(*) FROM qc_identity GROUP BY ALL;
CREATE VIEW qc_identity AS
WITH _twins AS (
    SELECT sample_id, min([family_id, twin_id]) AS twins
    FROM _qc_members JOIN pedigree USING (family_id, individual_id)
    WHERE twin_id IS NOT NULL
    GROUP BY sample_id
)
SELECT
    r.assay, r.sample_id, a.subject_id, r.other_assay, r.other_sample_id, b.subject_id AS other_subject_id,
    CASE
        WHEN r.same_subject THEN CASE WHEN NOT r.same_person THEN 'mismatch' END
        WHEN NOT coalesce(x.twins = y.twins, false) THEN 'duplicate'
    END AS problem,
    r.same_person, r.n_snps, r.concordance, r.kinship, r.match, r.note
FROM qc_relatedness() r
LEFT JOIN _qc_samples a ON a.sample_id = r.sample_id
LEFT JOIN _qc_samples b ON b.sample_id = r.other_sample_id
LEFT JOIN _twins x ON x.sample_id = r.sample_id
LEFT JOIN _twins y ON y.sample_id = r.other_sample_id
WHERE r.same_subject OR r.same_person
ORDER BY problem NULLS LAST, r.sample_id, r.other_sample_id, r.assay, r.other_assay;

-- Errors in the pedigree, and relationships that genotypes contradict. One row per error; empty if there are none.
--
-- A parent and child share an allele at every SNP, so they are flagged for opposite homozygotes. Full siblings and
-- identical twins are flagged for a kinship significantly below expectation. Children who share one parent and lack
-- the other are listed too, because analyses take them for half-siblings.
--
-- Example:
--     SELECT count(*) AS faults FROM qc_pedigree;
CREATE VIEW qc_pedigree AS
WITH RECURSIVE _parents AS (
    SELECT family_id, individual_id, father_id AS relative_id, 'father' AS role, 'female' AS wrong_sex
    FROM pedigree WHERE father_id IS NOT NULL
    UNION ALL
    SELECT family_id, individual_id, mother_id, 'mother', 'male' FROM pedigree WHERE mother_id IS NOT NULL
),
_ancestors AS (
    SELECT family_id, individual_id, relative_id FROM _parents
    UNION
    SELECT a.family_id, a.individual_id, p.relative_id
    FROM _ancestors a JOIN _parents p ON p.family_id = a.family_id AND p.individual_id = a.relative_id
),
_twins AS (
    SELECT
        a.family_id, a.individual_id, b.individual_id AS relative_id,
        a.sex <> b.sex OR a.father_id <> b.father_id OR a.mother_id <> b.mother_id AS differ
    FROM pedigree a JOIN pedigree b USING (family_id, twin_id)
    WHERE a.individual_id < b.individual_id
),
_siblings AS (
    SELECT a.family_id, a.individual_id, b.individual_id AS relative_id
    FROM pedigree a JOIN pedigree b USING (family_id, father_id, mother_id)
    WHERE a.individual_id < b.individual_id
),
-- Children of one parent, of whom at least one lacks the other parent.
_half_siblings AS (
    SELECT
        a.family_id, a.individual_id, b.individual_id AS relative_id,
        if(a.father_id = b.father_id, 'father', 'mother') AS role
    FROM pedigree a JOIN pedigree b USING (family_id)
    WHERE a.individual_id < b.individual_id AND NOT coalesce(a.twin_id = b.twin_id, false) AND (
        (a.father_id = b.father_id AND (a.mother_id IS NULL OR b.mother_id IS NULL))
        OR (a.mother_id = b.mother_id AND (a.father_id IS NULL OR b.father_id IS NULL)))
),
_measured AS MATERIALIZED (
    FROM qc_relatedness(min_kinship := 1, families_only := true) WHERE n_heterozygous >= 15
),
-- Two individuals are represented by their most similar pair of samples, because tumours lose alleles.
_genetic AS (
    SELECT
        a.family_id, a.individual_id, b.individual_id AS relative_id,
        bool_and(r.n_opposite >= greatest(3, 0.06 * r.n_heterozygous)) AS not_parent,
        bool_and(r.kinship < least(0.177, 0.25 - 1.2 / sqrt(r.n_heterozygous))) AS not_sibling,
        bool_and(r.same_person IS false) AS not_twin
    FROM (
        SELECT *, unnest([[sample_id, other_sample_id], [other_sample_id, sample_id]]) AS pair FROM _measured
    ) r
    JOIN _qc_members a ON a.sample_id = r.pair[1]
    JOIN _qc_members b ON b.sample_id = r.pair[2] AND b.family_id = a.family_id
    GROUP BY ALL
),
_faults AS (
    SELECT family_id, individual_id, NULL::VARCHAR AS relative_id, 'listed more than once' AS problem
    FROM pedigree GROUP BY family_id, individual_id HAVING count(*) > 1
    UNION
    SELECT family_id, individual_id, NULL, 'own ancestor' FROM _ancestors WHERE relative_id = individual_id
    UNION
    SELECT
        c.family_id, c.individual_id, c.relative_id,
        c.role || if(p.individual_id IS NULL, ' has no row', ' is ' || c.wrong_sex)
    FROM _parents c LEFT JOIN pedigree p ON p.family_id = c.family_id AND p.individual_id = c.relative_id
    WHERE p.individual_id IS NULL OR p.sex = c.wrong_sex
    UNION
    SELECT family_id, relative_id, NULL, 'both a father and a mother'
    FROM _parents GROUP BY family_id, relative_id HAVING count(DISTINCT role) > 1
    UNION
    SELECT
        family_id, individual_id, relative_id,
        'assumed to be half-siblings, since the ' || if(a.role = 'father', 'mother', 'father') || ' is not given'
    FROM _half_siblings a
    UNION
    SELECT family_id, individual_id, relative_id, 'identical twins differ in sex or parents' FROM _twins WHERE differ
    UNION
    SELECT family_id, individual_id, NULL, 'sex differs from the sheet' FROM _qc_members WHERE sex <> sheet_sex
    UNION
    SELECT family_id, individual_id, relative_id, 'genotypes exclude the ' || role
    FROM _parents JOIN _genetic USING (family_id, individual_id, relative_id) WHERE not_parent
    UNION
    SELECT family_id, individual_id, relative_id, 'genotypes are not those of full siblings'
    FROM _siblings JOIN _genetic USING (family_id, individual_id, relative_id) WHERE not_sibling
    UNION
    SELECT family_id, individual_id, relative_id, 'genotypes are not those of identical twins'
    FROM _twins JOIN _genetic USING (family_id, individual_id, relative_id) WHERE not_twin
)
SELECT family_id, individual_id, relative_id, problem FROM _faults ORDER BY ALL;

-- Columns of the sheet that are confounded with chip, plate or batch, among the samples that have data. One row per
-- factor and batch column.
--
-- A pair is `flagged` if no batch mixes groups, or if batch explains at least 20% of the factor with p under 0.01.
--
-- Example:
--     SELECT count(*) FILTER (flagged) AS confounded FROM qc_confounding;
CREATE VIEW qc_confounding AS
SELECT
    factor, batch, n_samples, n_batches, n_unmixed, explained, p_value,
    n_unmixed = n_samples OR (explained >= 0.2 AND p_value < 0.01) AS flagged,
    note
FROM qc_batch_association()
ORDER BY factor, batch;

-- Everything that the other checks flag. One row per finding; empty if there are none.
--
-- Example:
--     SELECT count(*) AS findings FROM qc_problems;
CREATE VIEW qc_problems AS
SELECT
    'qc_missingness' AS found_by, sample_id AS item,
    format('lacks {:.1f}% of {}', 100 * missing_fraction, assay)
        || if(n_failed > 0, format('; {:.1f}% failed detection', 100 * n_failed / n_features), '') AS problem
FROM qc_missingness WHERE flagged
UNION ALL
SELECT
    'qc_sex', sample_id,
    if(mismatch, format('recorded {}, but {} by {}', recorded_sex, predicted_sex, evidence), 'assays disagree on sex')
FROM qc_sex WHERE mismatch OR NOT evidence_agrees
UNION ALL
SELECT
    'qc_identity', sample_id,
    format(
        '{} {} {} in {}', assay,
        if(problem = 'duplicate', 'has the genotype of another subject''s', 'differs in genotype from its subject''s'),
        other_sample_id, other_assay
    )
FROM qc_identity WHERE problem IS NOT NULL
UNION ALL
SELECT 'qc_pedigree', individual_id, concat('family ', family_id, ': ', problem, ' (' || relative_id || ')')
FROM qc_pedigree
UNION ALL
SELECT 'qc_confounding', factor, format('{} explains {:.0f}% of it', batch, 100 * explained)
FROM qc_confounding WHERE flagged
ORDER BY ALL;

-- Topic: heritability

-- The 1,000 unmasked marks with the highest Δl, each tested against disease. One row per probe.
--
-- Paper: Joo et al. 2018
--
-- Example:
--     FROM top_heritable_marks ORDER BY rank LIMIT 5;
CREATE VIEW top_heritable_marks AS
SELECT probe_id, delta_l, rank, statistic, p_value, p_bonferroni, p_lrt, note
FROM mark_association(top := 1000)
ORDER BY rank;

-- Marks with Δl above 0 whose carriers' risk differs, at the Bonferroni threshold of 0.05 over the top 1,000.
-- One row per probe.
--
-- Paper: Joo et al. 2018
--
-- Example:
--     FROM heritable_risk_marks;
CREATE VIEW heritable_risk_marks AS
SELECT probe_id, delta_l, rank, statistic, p_value, p_bonferroni, p_lrt, note
FROM top_heritable_marks
WHERE p_bonferroni < 0.05 AND delta_l > 0
ORDER BY p_value, probe_id;

-- The share of probes near a known SNP in each band of Δl, with 95% Wilson limits. One row per band.
--
-- A SNP under a probe mimics Mendelian inheritance, so the share should rise with Δl. Every row carries the same
-- logistic regression on Δl: its odds ratio per 10 units, and its likelihood ratio test.
--
-- Arguments:
--     marks: a saved heritable_marks()
--     probes: the annotation, with probe_id and snp_distance
--     snp_bp: a probe is near a SNP if its `snp_distance` is at most this
--     cuts: the values of Δl at which bands begin
--
-- Paper: Joo et al. 2018
--
-- Example:
--     WITH fitted AS (FROM heritable_marks()) FROM snp_proximity('fitted', cuts := [0, 20]);
CREATE MACRO snp_proximity(marks, probes := 'probes', snp_bp := 10, cuts := [0, 2, 5, 10, 20, 40, 80]) AS TABLE
WITH _scored AS MATERIALIZED (
    SELECT _m.delta_l, coalesce(abs(_p.snp_distance) <= snp_bp, false) AS near, _p.snp_distance IS NOT NULL AS known
    FROM query_table(marks) _m JOIN query_table(probes) _p USING (probe_id)
    WHERE _m.delta_l IS NOT NULL
), _edges AS (
    SELECT edge AS delta_l_from, lead(edge) OVER (ORDER BY edge) AS delta_l_to
    FROM (SELECT DISTINCT unnest(list_prepend('-inf'::DOUBLE, cuts::DOUBLE[])) AS edge)
), _bands AS (
    SELECT delta_l_from, delta_l_to, count(*) AS n_probes, count_if(near)::BIGINT AS n_near_snp, avg(near::INT) AS share
    FROM _scored ASOF JOIN _edges ON delta_l >= delta_l_from
    GROUP BY delta_l_from, delta_l_to
), _trend AS MATERIALIZED (
    SELECT unnest([logistic_regression(near, delta_l / 10)]) AS fit FROM _scored
), _limits AS (
    SELECT *, (n_near_snp + 1.92073) / (n_probes + 3.84146) AS centre,
           1.959964 * sqrt(n_near_snp * (1 - share) + 0.960365) / (n_probes + 3.84146) AS reach
    FROM _bands
)
SELECT nullif(delta_l_from, '-inf'::DOUBLE) AS delta_l_from, delta_l_to, n_probes, n_near_snp, share,
       greatest(centre - reach, 0) AS ci_low, least(centre + reach, 1) AS ci_high,
       fit.odds_ratio AS odds_ratio_per_10, fit.p_value AS p_value, fit.note AS note
FROM _limits, _trend
WHERE (
    SELECT CASE WHEN bool_or(known) THEN true
                ELSE error('No fitted probe has a snp_distance. Ingest probes from a manifest that gives it.') END
    FROM _scored
)
ORDER BY _limits.delta_l_from;

-- The check that Δl finds genetic effects: the share of probes near a known SNP rises with it. One row per band of Δl.
--
-- Paper: Joo et al. 2018
--
-- Example:
--     FROM snp_proximity_by_delta_l;
CREATE VIEW snp_proximity_by_delta_l AS
WITH fitted AS (SELECT probe_id, delta_l FROM heritable_marks())
SELECT delta_l_from, delta_l_to, n_probes, n_near_snp, share, ci_low, ci_high, odds_ratio_per_10, p_value, note
FROM snp_proximity('fitted');

-- Topic: expression

CREATE MACRO _library_sizes(source, factors) AS TABLE
SELECT sample_id, lib_size * tmm_factor AS size, avg(size) OVER () AS average
FROM query(coalesce(
    'FROM query_table(''' || replace(factors, '''', '''''') || ''')',
    'FROM tmm_factors(source := ''' || replace(source, '''', '''''') || ''')'
));

-- The values of the column `key` in the argument `features`, for a macro that filters its own rows.
CREATE MACRO _feature_ids(features, key) AS TABLE
FROM query(coalesce(
    'SELECT _f.' || key || '::VARCHAR FROM query_table(''' || replace(features, '''', '''''') || ''') _f',
    'SELECT NULL::VARCHAR WHERE false'
));

-- Validates the scale, which is otherwise unchecked when `factors` is given.
CREATE MACRO _counts(source) AS TABLE
SELECT gene, sample_id, value
FROM (FROM query_table(source) UNION ALL BY NAME SELECT NULL::VARCHAR AS scale WHERE false)
WHERE CASE
    WHEN lower(scale) <> 'counts'
        THEN error('TMM and CPM need read counts, but the scale of ' || source || ' is ' || scale || '.')
    ELSE true
END;

-- Counts per million of each sample's TMM-normalised library, as edgeR's cpm. One row per gene and sample.
--
-- The result has the columns of `expression`, so it can be another function's source.
--
-- Arguments:
--     factors: a saved result of tmm_factors(), which is otherwise computed; a sample missing from it gets NULL
--     features: a table of the genes to return; library sizes count all genes
--
-- Paper: Robinson and Oshlack 2010
--
-- Example:
--     FROM cpm() WHERE gene = 'GENE001' ORDER BY sample_id LIMIT 5;
CREATE MACRO cpm(source := 'expression', factors := NULL, features := NULL) AS TABLE
SELECT _c.gene, _c.sample_id, 1e6 * _c.value / _l.size AS value, 'linear' AS scale
FROM _counts(source) _c LEFT JOIN _library_sizes(source, factors) _l ON _c.sample_id::VARCHAR = _l.sample_id
WHERE features IS NULL OR _c.gene::VARCHAR IN (FROM _feature_ids(features, 'gene'));

-- log2 counts per million of each sample's TMM-normalised library, as edgeR's cpm(log = TRUE). One row per gene and
-- sample.
--
-- The result has the columns of `expression`, so it can be another function's source.
--
-- Arguments:
--     factors: a saved result of tmm_factors(), which is otherwise computed; a sample missing from it gets NULL
--     features: a table of the genes to return; library sizes count all genes
--     prior_count: the pseudocount for a library of average size, which avoids log(0)
--
-- Paper: Robinson and Oshlack 2010
--
-- Example:
--     FROM log_cpm() WHERE gene = 'GENE001' ORDER BY sample_id LIMIT 5;
CREATE MACRO log_cpm(source := 'expression', factors := NULL, prior_count := 2, features := NULL) AS TABLE
SELECT
    _c.gene,
    _c.sample_id,
    log2(1e6 * (_c.value * _l.average / _l.size + prior_count) / (_l.average + 2 * prior_count)) AS value,
    'log' AS scale
FROM _counts(source) _c LEFT JOIN _library_sizes(source, factors) _l ON _c.sample_id::VARCHAR = _l.sample_id
WHERE (SELECT CASE WHEN prior_count > 0 THEN true ELSE error('prior_count must be above 0.') END)
    AND (features IS NULL OR _c.gene::VARCHAR IN (FROM _feature_ids(features, 'gene')));

-- Expression on the log scale that the methods use: counts as logCPM, linear values as log2(value + 1), and log values
-- unchanged. One row per gene and sample.
--
-- Example:
--     SELECT tissue, avg(value) FROM log_expression() JOIN samples USING (sample_id)
--     WHERE gene = 'ESR1' GROUP BY tissue ORDER BY tissue;
CREATE MACRO log_expression(source := 'expression', features := NULL) AS TABLE
SELECT
    _e.gene,
    _e.sample_id,
    CASE WHEN _t.is_log THEN _e.value ELSE log2(_e.value * _t.multiplier + _t.addend) END AS value,
    'log' AS scale
FROM query_table(source) _e JOIN _log_terms(source := source) _t ON _e.sample_id::VARCHAR = _t.sample_id
WHERE features IS NULL OR _e.gene::VARCHAR IN (FROM _feature_ids(features, 'gene'));

-- log2 ratios of genes from the spots of two-colour arrays. One row per gene and sample.
--
-- Spots go through normalise_two_colour(). Controls and probes with no gene are then dropped, and a probe's replicate
-- spots give their median. Each gene keeps the probe with the highest mean red intensity over the arrays. The
-- result has the columns of `expression`, so it can be another function's source.
--
-- Arguments:
--     spots: as in normalise_two_colour(), with the columns probe_id, gene and, if there are controls, is_control
--     normalised: a saved result of normalise_two_colour(), which is otherwise computed with its defaults
--
-- Paper: Larsen et al. 2013
--
-- Example:
--     FROM two_colour_expression('spots') ORDER BY gene, sample_id LIMIT 5;
CREATE MACRO two_colour_expression(spots := 'spots', normalised := NULL) AS TABLE
WITH _normalised AS (
    FROM query(coalesce(
        'FROM query_table(''' || replace(normalised, '''', '''''') || ''')',
        'FROM normalise_two_colour(''' || replace(spots, '''', '''''') || ''')'
    ))
),
_annotated AS (FROM query_table(spots) UNION ALL BY NAME SELECT NULL::BOOLEAN AS is_control WHERE false),
_probes AS MATERIALIZED (
    SELECT
        _s.gene::VARCHAR AS gene,
        _s.probe_id::VARCHAR AS probe_id,
        _n.sample_id,
        median(_n.m) AS value,
        median(_n.a + _n.m / 2) AS log2_red
    FROM _annotated _s JOIN _normalised _n ON _s.sample_id::VARCHAR = _n.sample_id AND _s.spot = _n.spot
    WHERE NOT coalesce(_s.is_control::BOOLEAN, false) AND trim(_s.gene::VARCHAR) <> '' AND _n.m IS NOT NULL
    GROUP BY ALL
),
_brightness AS (
    -- Summed as decimals, so the result is independent of row order.
    SELECT gene, probe_id, avg(log2_red::DECIMAL(18, 9)) AS log2_red FROM _probes GROUP BY gene, probe_id
),
_brightest AS (
    FROM _brightness QUALIFY row_number() OVER (PARTITION BY gene ORDER BY log2_red DESC, probe_id) = 1
)
SELECT gene, sample_id, value, 'log' AS scale, probe_id FROM _probes SEMI JOIN _brightest USING (gene, probe_id);

-- Topic: identity

-- The sheet with one row for each biological sample, however many aliquots and replicates it has. `sample_id` is the
-- canonical id, such as a TCGA barcode's first 15 characters. Use it as the sheet for the result of by_canonical_id().
--
-- Example:
--     FROM canonical_samples ORDER BY sample_id LIMIT 5;
CREATE VIEW canonical_samples AS
SELECT * EXCLUDE (canonical_id) REPLACE (coalesce(_s.canonical_id, _s.sample_id) AS sample_id)
FROM (FROM samples UNION ALL BY NAME SELECT NULL::VARCHAR AS canonical_id WHERE false) _s
QUALIFY row_number() OVER (PARTITION BY coalesce(_s.canonical_id, _s.sample_id) ORDER BY _s.sample_id DESC) = 1;

-- A table's rows under their samples' canonical ids, so that assays of different aliquots join on `sample_id`.
-- One row per source row, keeping only the replicate of each sample whose id sorts last.
--
-- Example:
--     FROM by_canonical_id('expression') ORDER BY gene, sample_id LIMIT 5;
CREATE MACRO by_canonical_id(source) AS TABLE
WITH _chosen AS (
    SELECT coalesce(_s.canonical_id, _s.sample_id) AS _canonical, max(_s.sample_id) AS _aliquot
    FROM (FROM samples UNION ALL BY NAME SELECT NULL::VARCHAR AS canonical_id WHERE false) _s
    WHERE _s.sample_id IN (SELECT _t.sample_id FROM query_table(source) _t)
    GROUP BY _canonical
)
SELECT _rows.* REPLACE (_chosen._canonical AS sample_id)
FROM query_table(source) _rows JOIN _chosen ON _chosen._aliquot = _rows.sample_id;

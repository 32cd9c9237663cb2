-- Topic: statistics

-- The rows of a table, view or CTE, in their order, with `q_value` adjusted over all of them.
--
-- A q_value that the relation already has is replaced. NULL stays NULL and does not count as a test.
--
-- Arguments:
--     relation: the name of the table, view or CTE
--     method: 'bh', 'by', 'holm', 'bonferroni' or 'storey'
--     p: the column of p-values
--     per: a column that partitions the rows; each partition is adjusted separately
--
-- Example:
--     WITH tested AS (
--         SELECT gene, rank_sum_test(value, tissue = 'tumour').p_value AS p_value
--         FROM expression JOIN samples USING (sample_id) GROUP BY gene
--     )
--     FROM adjust_p('tested') ORDER BY q_value LIMIT 5;
CREATE MACRO adjust_p(relation, method := 'bh', p := 'p_value', per := NULL) AS TABLE
WITH _tests AS MATERIALIZED (
    FROM query(
        'SELECT *, row_number() OVER () AS _row, ' || _quoted_name(p) || '::DOUBLE AS _p, '
        || coalesce(_quoted_name(per), '0') || ' AS _family FROM query_table('''
        || replace(relation, '''', '''''') || ''')'
    )
),
_families AS (
    SELECT list({row: _row, p: _p}) AS _members FROM _tests GROUP BY _family
),
_adjusted AS (
    SELECT
        unnest([_each.row FOR _each IN _members]) AS _row,
        unnest(p_adjust([_each.p FOR _each IN _members], method)) AS _q
    FROM _families
)
SELECT COLUMNS(lambda _name: lower(_name) NOT IN ('_row', '_p', '_family', '_q', 'q_value')), _q AS q_value
FROM _tests JOIN _adjusted USING (_row)
ORDER BY _row;

CREATE MACRO _quoted_name(name) AS '"' || replace(name, '"', '""') || '"';

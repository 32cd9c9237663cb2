-- Topic: planning

-- No rows, though DuckDB expects `_count`. It holds the side of a join that it thinks smaller in memory, and takes a
-- function's result for one row and an overlap join's for nearly every pair. Add this to the side that must stream.
CREATE MACRO _expect_rows(_count := 10000000) AS TABLE
SELECT NULL::VARCHAR AS sample_id FROM range(_count) LIMIT (SELECT 0);

-- Topic: intervals

-- A relation's columns as "_of <name>", beside its positions under fixed names. An alias is shadowed by a column of
-- the same name, which gives defaults to the columns that a relation may lack. Callers pass a CTE over the
-- relation, since DuckDB will not expand a macro within itself, and a user's view may use this one.
CREATE MACRO _placed(_rows, _name, _per) AS TABLE
SELECT COLUMNS('^_of '), _is_point, _chrom, _start, _end, _build
FROM (
    SELECT
        NULL::VARCHAR AS build,
        NULL::BIGINT AS pos,
        NULL::BIGINT AS start_pos,
        NULL::BOOLEAN AS end_pos,
        typeof(struct_pack(*COLUMNS('(?i)^(pos|start_pos)$'))) ILIKE 'STRUCT(pos %' AS _is_point,
        normalise_chromosome(chrom) AS _named,
        CASE WHEN _per IS NULL THEN _named
            ELSE _named || ' ' || COLUMNS(lambda _c: lower(_c) = lower(coalesce(_per, 'chrom')))::VARCHAR
        END AS _chrom,
        CASE WHEN _is_point THEN pos ELSE start_pos END::BIGINT AS _start,
        CASE WHEN _is_point THEN pos::BIGINT
            WHEN typeof(end_pos) = 'BOOLEAN' THEN error(_name || ' has start_pos but no end_pos.')
            -- An empty interval, as BED allows, contains no base.
            WHEN end_pos::BIGINT = start_pos::BIGINT - 1 THEN NULL
            WHEN end_pos::BIGINT < start_pos::BIGINT THEN error(
                format('{} has an interval that ends before it starts: {}:{}-{}.', _name, chrom, start_pos, end_pos))
            ELSE end_pos::BIGINT
        END AS _end,
        build::VARCHAR AS _build,
        COLUMNS(*) AS '_of \0'
    FROM query_table(_rows)
);

-- The one known build of a relation, in an aggregating query.
CREATE MACRO _one_build(_name, _build) AS
CASE WHEN min(_build) <> max(_build)
    THEN error(format('{} mixes more than one build: {}, {}. Filter it to one build.', _name, min(_build), max(_build)))
    ELSE min(_build)
END;

-- True, or an error if two known builds differ.
CREATE MACRO _builds_agree(_name, _build, _other_name, _other_build) AS
CASE WHEN _build <> _other_build
    THEN error(format('Genome builds differ: {} is on {} but {} is on {}. Lift one over, or use data of one build.',
        _name, _build, _other_name, _other_build))
    ELSE true
END;

-- An integer key for a chromosome, which is faster than its name in joins and UDFs; NULL if a coordinate is missing.
CREATE MACRO _place_key(_chrom, _start, _end) AS
CASE WHEN _chrom IS NULL OR _start IS NULL OR _end IS NULL THEN NULL ELSE (hash(_chrom) >> 1)::BIGINT END;

CREATE MACRO _bin_key(_chrom, _bin) AS xor((hash(_chrom) >> 1)::BIGINT, _bin);

-- Pairs of rows that share a base. One row per pair, with the columns of both relations.
--
-- A relation needs `chrom`, and `pos` or else `start_pos` and `end_pos`. A column of `targets` whose name is in `source`
-- gets the suffix `_1`. `source` is streamed and `targets` is held in memory, so name the larger relation first.
-- To pass a view that itself calls this function, select it in a CTE first.
--
-- Arguments:
--     source: a table, view or CTE with positions
--     targets: a second relation with positions
--     per: a column of both that must also be equal, such as sample_id
--     flank_bp: how far to widen each target on both sides
--
-- Example:
--     WITH whole AS (FROM genes WHERE feature = 'gene')
--     SELECT probe_id, gene_1, overlap_bp FROM interval_overlaps('probes', 'whole') ORDER BY probe_id LIMIT 5;
CREATE MACRO interval_overlaps(source, targets, per := NULL, flank_bp := 0) AS TABLE
WITH _left AS NOT MATERIALIZED (FROM query_table(source)), _right AS (FROM query_table(targets)),
_targets AS MATERIALIZED (
    SELECT * REPLACE (_start - flank_bp::BIGINT AS _start, _end + flank_bp::BIGINT AS _end)
    FROM _placed('_right', targets, per)
),
-- Rows are hash-joined on bins slightly longer than the mean interval, so that most span one or two bins.
_bins AS MATERIALIZED (
    SELECT
        CASE WHEN flank_bp >= 0 THEN least(31, ceil(log2(1 + greatest(
            avg(_end - _start), (SELECT avg(_end - _start) FROM _placed('_left', source, NULL) WHERE NOT _is_point), 0
        ))))::BIGINT ELSE error('flank_bp must be at least 0.') END AS _bits,
        _one_build(targets, _build) AS _known
    FROM _targets
),
_source AS NOT MATERIALIZED (
    FROM _placed('_left', source, per), _bins WHERE _builds_agree(source, _build, targets, _known)
),
_binned_targets AS NOT MATERIALIZED (
    SELECT * EXCLUDE (_bin), _bin_key(_chrom, _bin) AS _key
    FROM (SELECT *, unnest(generate_series(_start >> _bits, _end >> _bits)) AS _bin FROM _targets, _bins)
    WHERE _chrom IS NOT NULL
)
-- Only one of the two branches is planned.
SELECT COLUMNS('^_of (.*)') AS '\1', 1::BIGINT AS overlap_bp
FROM _source _s JOIN _binned_targets _t ON _bin_key(_s._chrom, _s._start >> _s._bits) = _t._key
WHERE _s._is_point AND _s._start BETWEEN _t._start AND _t._end
UNION ALL
SELECT COLUMNS('^_of (.*)'), least(_s._end, _t._end) - greatest(_s._start, _t._start) + 1
FROM (SELECT *, unnest(generate_series(_start >> _bits, _end >> _bits)) AS _bin FROM _source WHERE NOT _is_point) _s
JOIN _binned_targets _t ON _bin_key(_s._chrom, _s._bin) = _t._key
WHERE _s._start <= _t._end AND _t._start <= _s._end
    -- A pair that shares several bins counts in the one where the overlap begins.
    AND greatest(_s._start, _t._start) >> _s._bits = _s._bin;

-- The query rows of a Python UDF. row_number() forces one thread, which is faster than several threads that
-- contend for the GIL.
CREATE MACRO _searched(_rows, _name, _per) AS TABLE
SELECT *, if(row_number() OVER () > 0, _place_key(_chrom, _start, _end), NULL) AS _key FROM _placed(_rows, _name, _per);

-- The nearest target on the same chromosome. One row per row of `source`, with the columns of both relations.
--
-- `distance_bp` is 0 for an overlap, 1 for adjacent bases, and NULL if the chromosome has no target. Ties go to
-- the left target, and among overlapping targets to the one with the largest end.
--
-- Arguments:
--     source: a table, view or CTE with positions
--     targets: a second relation with positions
--     per: a column of both that must also be equal, such as sample_id
--
-- Example:
--     WITH whole AS (FROM genes WHERE feature = 'gene')
--     SELECT probe_id, gene_1, distance_bp FROM interval_nearest('probes', 'whole') ORDER BY probe_id LIMIT 5;
CREATE MACRO interval_nearest(source, targets, per := NULL) AS TABLE
WITH _left AS NOT MATERIALIZED (FROM query_table(source)), _right AS (FROM query_table(targets)),
_targets AS MATERIALIZED (
    SELECT *, _place_key(_chrom, _start, _end) AS _key, hash(_p) AS _tie, row_number() OVER () - 1 AS _id
    FROM _placed('_right', targets, per) _p
),
_found AS (
    SELECT *, unnest([_nearest_target(_key, _start, _end, '_targets')]) AS _near
    FROM _searched('_left', source, per)
    WHERE _builds_agree(source, _build, targets, (SELECT _one_build(targets, _t._build) FROM _targets _t))
)
SELECT COLUMNS('^_of (.*)') AS '\1', nullif(_s._near.distance, -1) AS distance_bp
FROM _found _s LEFT JOIN _targets _t ON _s._near.id = _t._id;

-- How many targets overlap each row, and how much of it they cover. One row per row of `source`.
--
-- A base under several targets counts once in `covered_bp` and `covered_fraction`.
--
-- Arguments:
--     source: a table, view or CTE with positions
--     targets: a second relation with positions
--     per: a column of both that must also be equal, such as sample_id
--
-- Example:
--     WITH whole AS (FROM genes WHERE feature = 'gene')
--     SELECT gene, n_overlaps FROM interval_coverage('whole', 'probes') ORDER BY gene LIMIT 5;
CREATE MACRO interval_coverage(source, targets, per := NULL) AS TABLE
WITH _left AS NOT MATERIALIZED (FROM query_table(source)), _right AS (FROM query_table(targets)),
_targets AS MATERIALIZED (
    SELECT _place_key(_chrom, _start, _end) AS _key, _start, _end, _build FROM _placed('_right', targets, per)
)
SELECT
    COLUMNS('^_of (.*)') AS '\1',
    if(_key IS NULL, NULL, _cover.n_overlaps) AS n_overlaps,
    if(_key IS NULL, NULL, _cover.covered_bp) AS covered_bp,
    if(_key IS NULL, NULL, _cover.covered_bp) / (_end - _start + 1) AS covered_fraction
FROM (
    SELECT *, unnest([_target_coverage(_key, _start, _end, '_targets')]) AS _cover
    FROM _searched('_left', source, per)
    WHERE _builds_agree(source, _build, targets, (SELECT _one_build(targets, _t._build) FROM _targets _t))
);

-- Overlapping and adjacent rows merged into blocks. One row per block.
--
-- Arguments:
--     source: a table, view or CTE with positions
--     max_gap_bp: the maximum number of bases between consecutive rows of one block
--
-- Example:
--     FROM interval_merge('probes', max_gap_bp := 50000) ORDER BY chrom, start_pos LIMIT 5;
CREATE MACRO interval_merge(source, max_gap_bp := 0) AS TABLE
WITH _left AS (FROM query_table(source)),
_spans AS MATERIALIZED (SELECT _chrom, _start, _end, _build FROM _placed('_left', source, NULL))
SELECT *, (SELECT _one_build(source, _s._build) FROM _spans _s) AS build FROM _merged_blocks(max_gap_bp, '_spans');

-- Topic: variants

-- A numeric key for a variant. An indel's key is the same with the anchor base (VCF) or without it (MAF).
CREATE MACRO _allele_key(_chrom, _pos, _ref, _alt) AS
CASE
    WHEN strlen(_ref) > 1 AND _alt = _ref[1] THEN hash(_chrom, _pos + 1, _ref[2:], '-')
    WHEN strlen(_alt) > 1 AND _ref = _alt[1] THEN hash(_chrom, _pos, '-', _alt[2:])
    ELSE hash(_chrom, _pos, _ref, _alt)
END;

-- Variant calls or a precomputed feature table. Its columns, except those to be replaced, are renamed "_of <name>" and
-- returned with the columns that the variant functions read. A column shadows an alias of the same name, so the aliases
-- act as defaults. `_rows` names a CTE, as for _placed().
CREATE MACRO _calls(_rows, _sheet, _replaced) AS TABLE
SELECT COLUMNS(lambda _c: prefix(_c, '_') AND NOT list_contains(_replaced::VARCHAR[], lower(replace(_c, '_of ', ''))))
FROM (
    SELECT
        NULL AS sample_id, NULL AS chrom, NULL AS pos, NULL AS ref, NULL AS alt, NULL AS ref_count, NULL AS alt_count,
        NULL AS vaf, NULL AS somatic, NULL AS build, NULL AS frequency, NULL AS dbsnp, NULL AS conservation,
        NULL AS transversion, NULL AS site_id, NULL AS variant_id, NULL AS "filter", NULL AS status,
        NULL AS fisher_strand, NULL AS ref_forward, NULL AS ref_reverse, NULL AS alt_forward, NULL AS alt_reverse,
        sample_id::VARCHAR AS _sample,
        normalise_chromosome(chrom) AS _chrom,
        pos::BIGINT AS _pos,
        ref::VARCHAR AS _ref,
        alt::VARCHAR AS _alt,
        build::VARCHAR AS _build,
        _allele_key(_chrom, _pos, _ref, _alt) AS _allele,
        _ref <> _alt AND strlen(_ref) = 1 AND strlen(_alt) = 1 AND contains('ACGT', _ref) AND contains('ACGT', _alt)
            AS _is_snv,
        somatic::BOOLEAN AS _somatic,
        CASE
            WHEN status::VARCHAR IN ('somatic', 'germline', 'uncertain', 'filtered') THEN status::VARCHAR
            WHEN _somatic THEN 'somatic'
            WHEN NOT _somatic THEN 'germline'
        END AS _status,
        "filter"::VARCHAR NOT IN ('PASS', 'Pass', 'pass', '.') AS _failed,
        coalesce(vaf::DOUBLE, alt_count::DOUBLE / nullif(ref_count::DOUBLE + alt_count::DOUBLE, 0)) AS _vaf,
        coalesce(transversion::BOOLEAN, CASE WHEN _is_snv THEN contains('AG', _ref) <> contains('AG', _alt) END)
            AS _transversion,
        frequency::DOUBLE AS _own_frequency,
        dbsnp::BOOLEAN AS _own_dbsnp,
        conservation::DOUBLE AS _own_conservation,
        site_id::VARCHAR AS _site_id,
        variant_id::VARCHAR AS _variant_id,
        fisher_strand::DOUBLE AS _fisher_strand,
        [ref_forward, ref_reverse, alt_forward, alt_reverse]::BIGINT[] AS _strands,
        COLUMNS(*) AS '_of \0'
    -- The default sheet excludes no row, since a precomputed table's samples need not be in it.
    FROM query(format(
        if(_sheet = 'samples', 'FROM {}',
            'FROM {} _r SEMI JOIN query_table(''{}'') _s ON _r.sample_id::VARCHAR = _s.sample_id::VARCHAR'),
        _rows, replace(_sheet, '''', '''''')
    ))
);

-- The samples that were sequenced, with or without a variant, and their subjects. One row per sample.
CREATE MACRO _sequenced(_rows, _name, _sheet, _cohort) AS TABLE
WITH _ids AS (
    SELECT DISTINCT _sample FROM _calls(_rows, 'samples', [])
    UNION SELECT _t.sample_id FROM table_samples _t WHERE lower(_t.table_name) = lower(coalesce(_cohort, _name))
    UNION SELECT _t.sample_id::VARCHAR FROM query_table(coalesce(_cohort, '_nothing')) _t
),
_listed AS (
    SELECT NULL AS subject_id, sample_id::VARCHAR AS _sample, subject_id::VARCHAR AS _subject FROM query_table(_sheet)
)
-- Aggregating to one list lowers the planner's cardinality estimate, so the variants are never the hash build side.
SELECT unnest(list(_each), max_depth := 2)
FROM (
    SELECT _sample, coalesce(min(_subject), _sample) AS _subject
    FROM _ids LEFT JOIN _listed USING (_sample)
    WHERE _sample IS NOT NULL AND (_sheet = 'samples' OR _listed._sample IS NOT NULL)
    GROUP BY _sample
) _each;

-- The tracks whose names match a pattern. The list keeps the planner from matching it against every row.
CREATE MACRO _track_names(_regions, _pattern) AS TABLE
SELECT unnest(list_filter(list(track), lambda _t: regexp_matches(_t, _pattern, 'i'))) AS track
FROM (SELECT DISTINCT _r.track FROM query_table(_regions) _r);

-- The rows of the tracks whose names match a pattern.
CREATE MACRO _tracks(_regions, _pattern) AS TABLE
SELECT COLUMNS('(?i)^(track|chrom|start_pos|end_pos|score|build)$')
FROM query_table(_regions) SEMI JOIN _track_names(_regions, _pattern) USING (track);

-- The conservation score of each position that has one.
CREATE MACRO _conservation(_places, _regions, _pattern) AS TABLE
WITH _conservation_track AS NOT MATERIALIZED (FROM _tracks(_regions, _pattern))
SELECT _o.chrom_1 AS _chrom, _o.pos AS _pos, max(_o.score) AS _conservation
FROM interval_overlaps('_conservation_track', _places) _o
WHERE (
    SELECT CASE WHEN min(_t.track) <> max(_t.track) THEN error(format(
        'More than one track matches conservation_track: {}, {}. Select one with conservation_track := ''…''.',
        min(_t.track), max(_t.track))) ELSE true END
    FROM _track_names(_regions, _pattern) _t
)
GROUP BY ALL;

-- Each distinct variant, with its number of carrier subjects, their mean VAF and labels, and the track
-- annotations at its position.
CREATE MACRO _alleles(_rows, _name, _sheet, _subjects, _regions, _dbsnp_track, _conservation_track) AS TABLE
WITH _numbered AS (
    SELECT _sample, dense_rank() OVER (ORDER BY _subject)::INTEGER AS _number FROM query_table(_subjects)
),
-- A bit set of subjects counts them in far less time and memory than count(DISTINCT).
_words AS (
    SELECT
        _allele, first(_chrom) AS _chrom, min(_pos) AS _at, arg_min(_ref, _pos) AS _ref, arg_min(_alt, _pos) AS _alt,
        bit_or(1::UBIGINT << (_number & 63)::UBIGINT) AS _bits, sum(_vaf) AS _vaf_sum, count(_vaf) AS _n_vafs,
        count(_somatic) AS _n_labels, count_if(_somatic) AS _n_somatic
    FROM _calls(_rows, _sheet, []) LEFT JOIN _numbered USING (_sample)
    WHERE _chrom IS NOT NULL AND _pos IS NOT NULL
    GROUP BY _allele, _number >> 6
),
_carried AS MATERIALIZED (
    SELECT
        _allele, first(_chrom) AS _chrom, min(_at) AS _pos, arg_min(_ref, _at) AS _ref, arg_min(_alt, _at) AS _alt,
        sum(bit_count(_bits))::BIGINT AS _carriers, round(sum(_vaf_sum) / nullif(sum(_n_vafs), 0), 9) AS _mean_vaf,
        sum(_n_somatic) / nullif(sum(_n_labels), 0) AS _somatic_share
    FROM _words
    GROUP BY _allele
),
_known_build AS MATERIALIZED (
    SELECT _one_build(_name, _build) AS _build FROM (SELECT DISTINCT _build FROM _calls(_rows, _sheet, []))
),
_variants AS NOT MATERIALIZED (SELECT _chrom AS chrom, _pos AS pos, _build AS build FROM _carried, _known_build),
_dbsnp_rows AS NOT MATERIALIZED (FROM _tracks(_regions, _dbsnp_track)),
_in_dbsnp AS (
    SELECT DISTINCT _o.chrom_1 AS _chrom, _o.pos AS _pos, true AS _found
    FROM interval_overlaps('_dbsnp_rows', '_variants') _o
)
SELECT
    _carried.*, _build, _conservation, _carriers / (SELECT max(_number) FROM _numbered) AS _frequency,
    coalesce(_found, (SELECT false FROM _track_names(_regions, _dbsnp_track) LIMIT 1)) AS _dbsnp
FROM _carried
LEFT JOIN _in_dbsnp USING (_chrom, _pos)
LEFT JOIN _conservation('_variants', _regions, _conservation_track) USING (_chrom, _pos),
_known_build;

-- Calls with their features. `_site` is the unit that folds must not split: a position or, in a precomputed table
-- without positions, the best available proxy.
CREATE MACRO _featured(_rows, _sheet, _alleles, _replaced) AS TABLE
SELECT
    _c.*,
    _vaf AS "_of vaf",
    _a._carriers,
    coalesce(_own_frequency, _a._frequency) AS _frequency,
    coalesce(_own_dbsnp OR _a._dbsnp, _own_dbsnp, _a._dbsnp) AS _dbsnp,
    coalesce(_own_conservation, _a._conservation) AS _conservation,
    CASE
        WHEN _c._pos IS NOT NULL THEN hash(_c._chrom, _c._pos)
        WHEN _site_id IS NOT NULL THEN hash(_site_id)
        WHEN _own_conservation IS NOT NULL THEN hash(_own_frequency, _own_dbsnp, _own_conservation, _transversion)
        WHEN _variant_id IS NOT NULL THEN hash(_variant_id)
        ELSE hash(_own_frequency, _own_dbsnp, _vaf, _transversion)
    END AS _site
FROM _calls(_rows, _sheet, list_concat(_replaced, ['frequency', 'dbsnp', 'vaf', 'conservation', 'transversion'])) _c
LEFT JOIN query_table(_alleles) _a ON _c._allele = _a._allele;

-- The features in the classifiers' input format.
CREATE MACRO _feature_list(_frequency, _dbsnp, _vaf, _conservation, _transversion) AS
[_frequency::DOUBLE, _dbsnp::DOUBLE, _vaf::DOUBLE, _conservation::DOUBLE, _transversion::DOUBLE];

-- The five features that discriminate somatic from germline variants. One row per variant of a sample.
--
-- `frequency` is the fraction of sequenced subjects who carry the variant, counted without regard to labels. A feature
-- that `source` already has as a column is kept; one that cannot be computed is NULL.
--
-- Arguments:
--     sequenced: a relation whose samples count as sequenced, where `source` is a query that may have lost those
--         with no variant
--     regions: the tracks
--     dbsnp_track: a case-insensitive pattern for the names of the tracks of known polymorphisms
--     conservation_track: the same for the track of conservation scores
--
-- Paper: Ching and Garmire 2018
--
-- Example:
--     FROM somatic_features() ORDER BY frequency DESC, sample_id, chrom, pos LIMIT 5;
CREATE MACRO somatic_features(
    source := 'variants', sheet := 'samples', sequenced := NULL,
    regions := 'regions', dbsnp_track := 'dbsnp', conservation_track := 'conservation|phylop'
) AS TABLE
WITH _given AS NOT MATERIALIZED (FROM query_table(source)),
_cohort AS MATERIALIZED (FROM _sequenced('_given', source, sheet, sequenced)),
_seen AS (FROM _alleles('_given', source, sheet, '_cohort', regions, dbsnp_track, conservation_track))
SELECT
    COLUMNS('^_of (.*)') AS '\1', _frequency AS frequency, _dbsnp AS dbsnp, _conservation AS conservation,
    _transversion AS transversion
FROM _featured('_given', sheet, '_seen', []);

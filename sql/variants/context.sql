-- Topic: variants

-- The exons of all genes. A gene that has none listed counts as one exon. One row per exon of a transcript.
--
-- Example:
--     FROM gene_exons ORDER BY chrom, start_pos LIMIT 5;
CREATE VIEW gene_exons AS
WITH named AS (SELECT * REPLACE (coalesce(gene, gene_id) AS gene) FROM genes)
SELECT gene, gene_id, transcript_id, chrom, start_pos, end_pos, strand, biotype, build
FROM named
QUALIFY feature = 'exon' OR (feature = 'gene' AND NOT bool_or(feature = 'exon') OVER (PARTITION BY gene, chrom));

-- The exons of long intergenic non-coding RNAs. One row per exon of a transcript.
--
-- Newer annotations call every long non-coding gene lncRNA. Those count unless they overlap a protein-coding gene.
--
-- Example:
--     FROM lincrna_exons ORDER BY chrom, start_pos LIMIT 5;
CREATE VIEW lincrna_exons AS
WITH spans AS (
    SELECT gene, chrom, biotype, min(start_pos) AS start_pos, max(end_pos) AS end_pos FROM gene_exons GROUP BY ALL
),
coding AS (FROM spans WHERE biotype = 'protein_coding'),
intergenic AS (
    FROM spans WHERE lower(biotype) = 'lincrna'
    UNION ALL
    FROM spans s
    ANTI JOIN coding c ON s.chrom = c.chrom AND s.start_pos <= c.end_pos AND c.start_pos <= s.end_pos
    WHERE lower(s.biotype) IN ('lncrna', 'lnc_rna')
)
FROM gene_exons SEMI JOIN intergenic USING (gene, chrom, biotype);

-- One row per gene: its span, and its transcripts' splice junctions, starts and ends.
CREATE MACRO _gene_landmarks(_exons) AS TABLE
WITH _transcripts AS (
    SELECT
        _e.gene, _e.chrom, min(_e.strand) AS strand, min(_e.build) AS build,
        min(_e.start_pos) AS _first, max(_e.end_pos) AS _last,
        list_concat(list_sort(list(_e.start_pos))[2:], list_sort(list(_e.end_pos))[:-2]) AS _junctions
    FROM query_table(_exons) _e
    GROUP BY _e.gene, _e.chrom, _e.transcript_id
)
SELECT
    gene, chrom, min(_first) AS start_pos, max(_last) AS end_pos, min(strand) AS strand, min(build) AS build,
    CASE min(strand) WHEN '+' THEN min(_first) WHEN '-' THEN max(_last) END AS _promoter,
    list_distinct(flatten(list(_junctions))) AS _junctions,
    list_distinct(list(CASE strand WHEN '+' THEN _first WHEN '-' THEN _last END)) AS _starts,
    list_distinct(list(CASE strand WHEN '+' THEN _last WHEN '-' THEN _first END)) AS _ends
FROM _transcripts
GROUP BY gene, chrom;

CREATE MACRO _least_distance(_positions, _pos) AS list_min(list_transform(_positions, lambda _at: abs(_at - _pos)));

-- The log2 ratio at a position, from segments as (start, end, ratio). Overlapping segments give their midrange.
CREATE MACRO _log2_at(_segments, _pos) AS
(list_min([_each[3] FOR _each IN _segments IF _pos BETWEEN _each[1] AND _each[2]])
    + list_max([_each[3] FOR _each IN _segments IF _pos BETWEEN _each[1] AND _each[2]])) / 2;

-- Each track's mean over each window, where a row with no score counts 1 and a base with no row counts 0.
CREATE MACRO _mean_marks(_windows, _regions, _pattern) AS TABLE
WITH _mark_rows AS NOT MATERIALIZED (FROM _tracks(_regions, _pattern))
SELECT _chrom, _centre, map_from_entries(list((track, _mean) ORDER BY track)) AS _marks
FROM (
    SELECT
        _o.chrom_1 AS _chrom, _o.centre AS _centre, _o.track,
        fsum(coalesce(_o.score, 1) * _o.overlap_bp) / (_o.end_pos_1 - _o.start_pos_1 + 1) AS _mean
    FROM interval_overlaps('_mark_rows', _windows) _o
    GROUP BY _o.chrom_1, _o.centre, _o.track, _o.start_pos_1, _o.end_pos_1
)
GROUP BY _chrom, _centre;

-- The context of each site: gene, copy number, conservation, histone marks and bases. One row per row of `source`.
--
-- `cnv_pos` and `cnv_promoter` are the sample's log2 ratio at the site and at the gene's first base. `marks` and
-- `promoter_marks` map each track's name to its mean signal there. Distances are to the nearest splice junction,
-- transcript start and transcript end of the gene. Where genes overlap, one with an exon at the site is preferred.
--
-- Arguments:
--     source: a relation with sample_id, chrom and pos
--     exons: a relation with the columns of gene_exons
--     segments: the copy-number segments
--     regions: the tracks
--     histone_tracks: a case-insensitive pattern for the names of the tracks that are marks
--     conservation_track: the same for the track of conservation scores
--     fasta: the path of an indexed FASTA file, from which `bases` is read on the forward strand
--     flank_bp: the number of bases on each side of the site
--     promoter_bp: the promoter's extent on each side of the gene's first base
--
-- Paper: Ching and Garmire 2018
--
-- Example:
--     SELECT sample_id, chrom, pos, gene, cnv_pos, marks, junction_distance_bp
--     FROM site_context() ORDER BY sample_id, chrom, pos LIMIT 5;
CREATE MACRO site_context(
    source := 'variants', exons := 'gene_exons', segments := 'segments', regions := 'regions',
    histone_tracks := 'h[1-4][ab]?k\d', conservation_track := 'conservation|phylop', fasta := NULL, flank_bp := 2,
    promoter_bp := 2000
) AS TABLE
WITH _given AS MATERIALIZED (FROM query_table(source)), _exons AS MATERIALIZED (FROM query_table(exons)),
_sites AS NOT MATERIALIZED (FROM _calls('_given', 'samples', [
    'gene', 'in_exon', 'conservation', 'cnv_pos', 'cnv_promoter', 'marks', 'promoter_marks', 'bases',
    'junction_distance_bp', 'tss_distance_bp', 'tes_distance_bp'
])),
_streamed AS NOT MATERIALIZED (FROM _sites UNION ALL BY NAME FROM _expect_rows(1e17::BIGINT)),
_places AS MATERIALIZED (
    SELECT _chrom AS chrom, _pos AS pos, min(_build) AS build, min(_ref) FILTER (_is_snv) AS _ref
    FROM _sites GROUP BY ALL
),
_landmarks AS MATERIALIZED (FROM _gene_landmarks('_exons')),
_exonic AS (SELECT DISTINCT _o.chrom, _o.pos, _o.gene, true AS _in_exon FROM interval_overlaps('_places', '_exons') _o),
_spans AS (SELECT gene, chrom, start_pos, end_pos, build FROM _landmarks),
_host AS (
    SELECT chrom, pos, min((_in_exon IS NULL, gene))[2] AS gene, bool_or(_in_exon) AS _in_exon
    FROM interval_overlaps('_places', '_spans') LEFT JOIN _exonic USING (chrom, pos, gene)
    GROUP BY chrom, pos
),
_in_genes AS MATERIALIZED (
    SELECT
        normalise_chromosome(chrom) AS _chrom, pos AS _pos, gene AS _gene, _in_exon, _promoter,
        _least_distance(_junctions, pos) AS _junction, _least_distance(_starts, pos) AS _tss,
        _least_distance(_ends, pos) AS _tes
    FROM _host JOIN (SELECT * REPLACE (normalise_chromosome(chrom) AS chrom) FROM _landmarks) USING (chrom, gene)
),
_points AS (SELECT chrom, pos AS start_pos, pos AS end_pos, pos AS centre, build FROM _places),
_promoters AS (
    SELECT DISTINCT
        _chrom AS chrom, _promoter - promoter_bp AS start_pos, _promoter + promoter_bp AS end_pos, _promoter AS centre
    FROM _in_genes
),
-- A list of the segments near each site is far smaller than an aggregate state per site, and needs no second pass over
-- the sites.
_windows AS (
    SELECT sample_id, chrom, _window, _window << 22 AS start_pos, ((_window + 1) << 22) - 1 AS end_pos, build
    FROM (
        SELECT DISTINCT
            _sample AS sample_id, _chrom AS chrom, unnest([_pos, _promoter]) >> 22 AS _window,
            _build AS build
        FROM _streamed LEFT JOIN _in_genes USING (_chrom, _pos)
    )
),
_copies AS MATERIALIZED (
    SELECT
        _o.sample_id AS _sample, _o.chrom AS _chrom, _o._window,
        list((_o.start_pos_1::BIGINT, _o.end_pos_1::BIGINT, _o.seg_mean::DOUBLE)) AS _segments
    FROM interval_overlaps('_windows', segments, per := 'sample_id') _o
    GROUP BY ALL
),
_read AS MATERIALIZED (
    SELECT chrom AS _chrom, pos AS _pos, _ref, reference_bases(fasta, chrom, pos - flank_bp, pos + flank_bp) AS _bases
    FROM _places WHERE fasta IS NOT NULL
),
_sequence AS (
    SELECT _chrom, _pos, _bases FROM _read
    WHERE (
        SELECT CASE WHEN count(*) > 0 AND coalesce(avg((_ref <> _bases[flank_bp + 1])::INTEGER), 1) > 0.2
        THEN error(format(
            '{} does not match the reference alleles of {}. It must be of the same genome build.', fasta, source
        )) ELSE true END
        FROM _read WHERE _ref IS NOT NULL
    )
)
SELECT
    COLUMNS('^_of (.*)') AS '\1', _gene AS gene, coalesce(_in_exon, false) AS in_exon,
    coalesce(_own_conservation, _conservation) AS conservation,
    _log2_at(_here._segments, _s._pos) AS cnv_pos, _log2_at(_there._segments, _promoter) AS cnv_promoter,
    coalesce(_own._marks, MAP {}) AS marks,
    CASE WHEN _promoter IS NOT NULL THEN coalesce(_upstream._marks, MAP {}) END AS promoter_marks,
    _bases AS bases, _junction AS junction_distance_bp, _tss AS tss_distance_bp, _tes AS tes_distance_bp
FROM _streamed _s
LEFT JOIN _in_genes USING (_chrom, _pos)
LEFT JOIN _conservation('_places', regions, conservation_track) USING (_chrom, _pos)
LEFT JOIN _sequence USING (_chrom, _pos)
LEFT JOIN _mean_marks('_points', regions, histone_tracks) _own ON _own._chrom = _s._chrom AND _own._centre = _s._pos
LEFT JOIN _mean_marks('_promoters', regions, histone_tracks) _upstream
    ON _upstream._chrom = _s._chrom AND _upstream._centre = _promoter
LEFT JOIN _copies _here ON _here._sample = _s._sample AND _here._chrom = _s._chrom AND _here._window = _s._pos >> 22
LEFT JOIN _copies _there
    ON _there._sample = _s._sample AND _there._chrom = _s._chrom AND _there._window = _promoter >> 22;

-- Every variant with the features of both of the paper's models. One row per variant of a sample.
--
-- Paper: Ching and Garmire 2018
--
-- Example:
--     SELECT sample_id, chrom, pos, frequency, dbsnp, gene, cnv_pos FROM variant_features ORDER BY ALL LIMIT 5;
CREATE VIEW variant_features AS
WITH featured AS MATERIALIZED (FROM somatic_features()) FROM site_context(source := 'featured');

-- Topic: variants

-- The transcribed strands, and the known polymorphisms and editing sites, at the positions of `_places`.
CREATE MACRO _editing_evidence(_places, _genes, _regions, _dbsnp_track, _editing_track) AS TABLE
WITH _evidence AS NOT MATERIALIZED (
    SELECT _g.chrom, _g.start_pos, _g.end_pos, _g.build, _g.strand AS says
    FROM query_table(_genes) _g WHERE _g.feature = 'gene' AND _g.strand IN ('+', '-')
    UNION ALL SELECT chrom, start_pos, end_pos, build, 'dbsnp' FROM _tracks(_regions, _dbsnp_track)
    UNION ALL SELECT chrom, start_pos, end_pos, build, 'edited' FROM _tracks(_regions, _editing_track)
)
SELECT
    chrom_1 AS _chrom, pos AS _pos, bool_or(says = '+') AS _forward, bool_or(says = '-') AS _reverse,
    bool_or(says = 'dbsnp') AS _known, bool_or(says = 'edited') AS _edited
FROM interval_overlaps('_evidence', _places) GROUP BY ALL;

-- Whether a substitution is A>G on a strand that is transcribed. Outside genes either strand counts.
CREATE MACRO _is_a_to_g(_ref, _alt, _forward, _reverse) AS
CASE
    WHEN _ref = 'A' AND _alt = 'G' THEN (_forward OR NOT _reverse) IS NOT FALSE
    WHEN _ref = 'T' AND _alt = 'C' THEN (_reverse OR NOT _forward) IS NOT FALSE
    ELSE false
END;

-- The filters for calls made from RNA. One row per variant of a sample; `passes` is false if any flag is raised.
--
-- `in_cluster` marks clustered SNVs of one sample. `fisher_strand` is the Phred-scaled p-value of strand bias: the
-- caller's, or else that of Fisher's test on the reads of each strand. `rna_editing` marks A>G on the transcribed
-- strand outside dbSNP, and any A>G or T>C at a known editing site. It does not apply to calls made from DNA.
--
-- Arguments:
--     cluster_size: the minimum number of SNVs in a cluster
--     window_bp: the maximum distance from a cluster's first SNV to its last
--     max_fisher_strand: the maximum `fisher_strand` that passes
--     genes: gives the transcribed strand; outside genes either strand counts
--     regions: the tracks
--     dbsnp_track: a case-insensitive pattern for the names of the tracks of known polymorphisms
--     editing_track: the same for tracks of known editing sites
--
-- Paper: Ching and Garmire 2018
--
-- Example:
--     SELECT count_if(in_cluster), count_if(strand_bias), count_if(rna_editing), count_if(passes) FROM flag_variants();
CREATE MACRO flag_variants(
    source := 'variants', cluster_size := 3, window_bp := 35, max_fisher_strand := 30, genes := 'genes',
    regions := 'regions', dbsnp_track := 'dbsnp', editing_track := 'edit|rediportal'
) AS TABLE
WITH _given AS MATERIALIZED (FROM query_table(source)),
_sites AS NOT MATERIALIZED (
    FROM _calls('_given', 'samples', ['in_cluster', 'fisher_strand', 'strand_bias', 'rna_editing', 'passes'])
),
_clusters AS (
    SELECT _sample, _chrom, _pos,
        lead(_pos, cluster_size - 1) OVER (PARTITION BY _sample, _chrom ORDER BY _pos) AS _last
    FROM (SELECT DISTINCT _sample, _chrom, _pos FROM _sites WHERE _is_snv)
    WHERE CASE WHEN cluster_size >= 2 THEN true ELSE error('cluster_size must be at least 2.') END
),
_clustered AS (
    SELECT DISTINCT _sample, _chrom, unnest(generate_series(_pos, _last)) AS _pos, true AS _crowded
    FROM _clusters WHERE _last - _pos <= window_bp
),
_candidates AS MATERIALIZED (
    SELECT DISTINCT _chrom AS chrom, _pos AS pos, _build AS build FROM _sites WHERE _ref || _alt IN ('AG', 'TC')
),
_strand_tests AS (
    SELECT _strands, abs(10 * log10(greatest(
        fisher_2x2(_strands[1], _strands[2], _strands[3], _strands[4]).p_value, 1e-300
    ))) AS _tested
    FROM (SELECT DISTINCT _strands FROM _sites WHERE _fisher_strand IS NULL AND list_count(_strands) = 4)
    WHERE list_sum(_strands[:2]) > 0 AND list_sum(_strands[3:]) > 0
),
_flagged AS (
    SELECT
        *,
        _is_snv AND _crowded IS NOT NULL AS _in_cluster,
        coalesce(_fisher_strand, _tested) AS _phred,
        _is_snv AND _ref || _alt IN ('AG', 'TC') AND (
            _edited IS TRUE OR ((_known OR _own_dbsnp) IS NOT TRUE AND _is_a_to_g(_ref, _alt, _forward, _reverse))
        ) AS _editing
    FROM _sites
    LEFT JOIN _clustered USING (_sample, _chrom, _pos)
    LEFT JOIN _editing_evidence('_candidates', genes, regions, dbsnp_track, editing_track) USING (_chrom, _pos)
    LEFT JOIN _strand_tests USING (_strands)
)
SELECT
    COLUMNS('^_of (.*)') AS '\1', _in_cluster AS in_cluster, _phred AS fisher_strand,
    _phred > max_fisher_strand AS strand_bias, _editing AS rna_editing,
    (_failed OR _in_cluster OR _phred > max_fisher_strand OR _editing) IS NOT TRUE AS passes
FROM _flagged;

-- Every variant with the flags of flag_variants(). One row per variant of a sample.
--
-- Example:
--     SELECT passes, count(*) FROM variant_flags GROUP BY passes;
CREATE VIEW variant_flags AS
FROM flag_variants();

-- Whether each call made from RNA is also in the same subject's exome. One row per variant of a sample.
--
-- `in_exome` is NULL for a subject with no exome, and outside `targets`. `somatic` becomes the exome's label, so the
-- result can validate a model that was trained on exomes.
--
-- Arguments:
--     rna: the calls made from RNA
--     exome: the calls made from DNA
--     targets: a relation with the positions that the exomes cover
--     sheet: gives each sample's subject
--
-- Paper: Ching and Garmire 2018
--
-- Example:
--     SELECT in_exome, count(*) FROM match_exome('rna_variants', 'variants') GROUP BY in_exome;
CREATE MACRO match_exome(rna, exome, targets := NULL, sheet := 'samples') AS TABLE
WITH _rna AS MATERIALIZED (FROM query_table(rna)), _exome AS MATERIALIZED (FROM query_table(exome)),
_rna_subjects AS MATERIALIZED (FROM _sequenced('_rna', rna, sheet, NULL)),
_exome_subjects AS MATERIALIZED (FROM _sequenced('_exome', exome, sheet, NULL)),
_rna_calls AS NOT MATERIALIZED (FROM _calls('_rna', sheet, ['somatic', 'in_exome'])),
_exome_calls AS MATERIALIZED (
    SELECT
        _subject, _allele, bool_and(_somatic) AS _label, min(_build) AS _exome_build,
        bool_or(_failed IS NOT TRUE OR _somatic IS NOT NULL) AS _called
    FROM _calls('_exome', sheet, []) JOIN _exome_subjects USING (_sample)
    GROUP BY _subject, _allele
),
_rna_places AS (SELECT DISTINCT _chrom AS chrom, _pos AS pos, _build AS build FROM _rna_calls),
_captured AS (FROM query_table(coalesce(targets, '_rna_places'))),
_on_target AS (
    SELECT DISTINCT _o.chrom AS _chrom, _o.pos AS _pos, true AS _covered
    FROM interval_overlaps('_rna_places', '_captured') _o
)
SELECT
    COLUMNS('^_of (.*)') AS '\1',
    CASE WHEN _covered AND _subject IN (SELECT _subject FROM _exome_subjects) THEN _called IS TRUE END AS in_exome,
    _label AS somatic
FROM _rna_calls
JOIN _rna_subjects USING (_sample)
LEFT JOIN _exome_calls USING (_subject, _allele)
LEFT JOIN _on_target USING (_chrom, _pos)
WHERE _builds_agree(rna, _build, exome, (SELECT _one_build(exome, _exome_build) FROM _exome_calls))
    AND CASE WHEN EXISTS (FROM _rna_subjects SEMI JOIN _exome_subjects USING (_subject)) THEN true ELSE error(format(
        'No subject is in both {} and {}. Set subject_id for their samples in the sheet.', rna, exome
    )) END;

-- The share of each sample's SNVs from RNA that its subject's exome also has. One row per RNA sample.
--
-- Arguments:
--     rna: the calls made from RNA
--     exome: the calls made from DNA
--     targets: a relation with the positions that the exomes cover; calls outside it are not counted
--     sheet: gives each sample's subject
--
-- Paper: Ching and Garmire 2018
--
-- Example:
--     SELECT avg(concordance) FROM exome_concordance('rna_variants', 'variants');
CREATE MACRO exome_concordance(rna, exome, targets := NULL, sheet := 'samples') AS TABLE
WITH _rna AS (FROM query_table(rna)), _exome AS (FROM query_table(exome)),
_matched AS (FROM match_exome(rna, exome, targets, sheet)),
_counted AS (
    SELECT _sample, count("_of in_exome") AS _compared, count(*) FILTER ("_of in_exome") AS _shared
    FROM _calls('_matched', 'samples', []) WHERE _is_snv AND _failed IS NOT TRUE GROUP BY _sample
)
SELECT
    _sample AS sample_id, coalesce(_compared, 0) AS n_compared, coalesce(_shared, 0) AS n_shared,
    _shared / nullif(_compared, 0) AS concordance,
    CASE
        WHEN _subject NOT IN (SELECT _subject FROM _sequenced('_exome', exome, sheet, NULL))
            THEN 'the subject has no exome'
        WHEN concordance IS NULL THEN 'no SNV within the targets'
    END AS note
FROM _sequenced('_rna', rna, sheet, NULL) LEFT JOIN _counted USING (_sample);

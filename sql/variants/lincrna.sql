-- Topic: variants

-- SNV density per exon base in genomic bins. One row per bin that contains an SNV or an exon, and per cancer type if
-- `factor` is given.
--
-- `n_snvs` and `n_samples` count the whole bin, and `n_exonic` the SNVs within `exons`. `density` is `n_exonic` per kb
-- of merged exon, NULL where there is none, and `rate_per_mb` is per Mb and sequenced sample. `rank` orders by
-- `density_low`, the lower 95% Poisson limit, so that one SNV in a few exon bases does not rank first. Calls that the
-- caller rejected are not counted.
--
-- Arguments:
--     source: the variants to count, whatever their label
--     exons: a relation with positions
--     bin_bp: the length of a bin
--     mask: a relation with positions to exclude from both SNVs and exons, such as the immunoglobulin loci
--     method: 'paper' ranks by `density`
--     sequenced: as in somatic_features()
--     factor: the sheet's column that holds the cancer type. Each type has its own ranks and count of sequenced
--         samples, and samples without a type are excluded
--
-- Paper: Ching and Garmire 2018
--
-- Example:
--     WITH known AS (FROM variants WHERE somatic)
--     FROM mutation_density(source := 'known', sequenced := 'variants') WHERE rank <= 5 ORDER BY rank;
CREATE MACRO mutation_density(
    source := 'variants', exons := 'lincrna_exons', bin_bp := 100000, mask := NULL, method := 'lower_limit',
    sheet := 'samples', sequenced := NULL, factor := NULL
) AS TABLE
WITH _given AS (FROM query_table(source)), _exons AS (FROM query_table(exons)),
_no_mask AS (SELECT NULL::VARCHAR AS chrom, NULL::BIGINT AS pos WHERE false),
_mask AS (FROM query_table(coalesce(mask, '_no_mask'))),
_counted AS MATERIALIZED (
    SELECT _sample AS sample_id, _chrom AS chrom, _pos AS pos, _build AS build, _is_snv AND _failed IS NOT TRUE AS kept
    FROM _calls('_given', sheet, [])
),
_typed AS MATERIALIZED (
    SELECT _sample AS sample_id, _type
    FROM _sequenced('_counted', source, sheet, sequenced) LEFT JOIN _cancer_types(factor, sheet) USING (_sample)
),
-- Without `factor`, all samples have the empty type.
_sizes AS MATERIALIZED (
    SELECT _type, count(*) AS _n_sequenced FROM _typed WHERE _type IS NOT NULL GROUP BY _type
    UNION ALL SELECT '', nullif(count(*), 0) FROM _typed HAVING factor IS NULL
),
_snv_places AS (SELECT DISTINCT chrom, pos, build FROM _counted WHERE kept),
_blocks AS MATERIALIZED (FROM interval_merge('_exons')),
_in_blocks AS (SELECT chrom, pos, build, n_overlaps > 0 AS exonic FROM interval_coverage('_snv_places', '_blocks')),
_snvs AS (
    SELECT
        chrom, (pos - 1) // bin_bp::BIGINT AS _bin, count(*) AS _n_snvs, count(DISTINCT sample_id) AS _n_samples,
        count(*) FILTER (exonic) AS _n_exonic, coalesce(_typed._type, '') AS _type
    FROM _counted
    LEFT JOIN _typed USING (sample_id)
    JOIN (
        SELECT DISTINCT chrom, pos, exonic
        FROM interval_coverage('_in_blocks', '_mask') WHERE n_overlaps = 0
    ) USING (chrom, pos)
    WHERE kept AND (factor IS NULL OR _typed._type IS NOT NULL)
    GROUP BY ALL
),
_pieces AS (
    SELECT
        chrom, _bin AS bin, greatest(start_pos, _bin * bin_bp + 1) AS start_pos,
        least(end_pos, (_bin + 1) * bin_bp) AS end_pos, build
    FROM (
        SELECT *, unnest(generate_series((start_pos - 1) // bin_bp::BIGINT, (end_pos - 1) // bin_bp::BIGINT)) AS _bin
        FROM _blocks
    )
),
_exon_bases AS (
    SELECT chrom, bin AS _bin, sum(end_pos - start_pos + 1 - covered_bp)::BIGINT AS _exon_bp
    FROM interval_coverage('_pieces', '_mask') GROUP BY ALL
),
_densities AS (
    SELECT
        chrom, _bin * bin_bp::BIGINT + 1 AS start_pos, (_bin + 1) * bin_bp::BIGINT AS end_pos,
        coalesce(_n_snvs, 0) AS n_snvs, coalesce(_n_samples, 0) AS n_samples, coalesce(_n_exonic, 0) AS n_exonic,
        coalesce(_exon_bp, 0) AS exon_bp, 1000 * n_exonic / nullif(exon_bp, 0) AS density,
        -- Byar's approximation.
        density * if(n_exonic > 0, pow(1 - 1 / (9 * n_exonic) - 1.959964 / (3 * sqrt(n_exonic)), 3), 0) AS density_low,
        1000 * density / _n_sequenced AS rate_per_mb, _type
    FROM _snvs
    FULL JOIN (SELECT _exon_bases.*, _type FROM _exon_bases, _sizes) USING (chrom, _bin, _type)
    JOIN _sizes USING (_type)
)
SELECT
    * EXCLUDE (_type),
    CASE WHEN density > 0 THEN row_number() OVER (
        PARTITION BY _type ORDER BY if(method = 'paper', density, density_low) DESC NULLS LAST, chrom, start_pos
    ) END AS rank,
    coalesce((SELECT _one_build(source, _c.build) FROM _counted _c), (SELECT min(_b.build) FROM _blocks _b)) AS build,
    CASE WHEN density IS NULL THEN 'no exon in the bin' END AS note, nullif(_type, '') AS cancer_type
FROM _densities
WHERE CASE
    WHEN (bin_bp >= 1 AND bin_bp = bin_bp::BIGINT) IS NOT TRUE THEN error('bin_bp must be a positive integer.')
    WHEN (method IN ('lower_limit', 'paper')) IS NOT TRUE THEN error('method must be ''lower_limit'' or ''paper''.')
    ELSE true
END;

-- Somatic SNVs per 100 kb over the bases of lincRNA exons. One row per bin; the top regions have the lowest `rank`.
--
-- Paper: Ching and Garmire 2018
--
-- Example:
--     FROM lincrna_mutation_density WHERE rank <= 5 ORDER BY rank;
CREATE VIEW lincrna_mutation_density AS
WITH somatic_variants AS (SELECT sample_id, chrom, pos, ref, alt, build FROM somatic_calls WHERE status = 'somatic')
FROM mutation_density(source := 'somatic_variants', sequenced := 'variants');

-- SNVs in the lincRNAs that each sample expresses, and as many unmutated positions drawn from those lincRNAs. One row
-- per site of a sample; `mutated` distinguishes the two.
--
-- Arguments:
--     source: variants with a `status`, or with the label `somatic`
--     exons: a relation with the columns of gene_exons
--     expression: determines which genes each sample expresses; with NULL all count as expressed
--     min_expression: the minimum value of an expressed gene, on the scale of `expression`
--
-- Paper: Ching and Garmire 2018
--
-- Example:
--     SELECT status, mutated, count(*) FROM background_sites(source := 'variants') GROUP BY ALL;
CREATE MACRO background_sites(
    source := 'somatic_calls', exons := 'lincrna_exons', expression := 'expression', min_expression := 1,
    sheet := 'samples', seed := 1
) AS TABLE
WITH _given AS (FROM query_table(source)),
_variant_sites AS MATERIALIZED (
    SELECT
        _sample AS sample_id, _chrom AS chrom, _pos AS pos, _build AS build, _transversion AS transversion,
        CASE WHEN _is_snv AND _status IN ('somatic', 'germline') THEN _status END AS status
    FROM _calls('_given', sheet, [])
),
_exon_rows AS MATERIALIZED (SELECT * REPLACE (normalise_chromosome(_e.chrom) AS chrom) FROM query_table(exons) _e),
_exon_blocks AS (FROM interval_merge('_exon_rows')),
_exonic_sites AS (
    SELECT sample_id, chrom, pos, build, transversion, status FROM interval_overlaps('_variant_sites', '_exon_blocks')
)
FROM _draw_background(min_expression, seed, '_exonic_sites', '_exon_rows', expression);

-- How well the features of a position discriminate mutated from unmutated sites in lincRNAs. One row per cancer type,
-- status (somatic or germline) and algorithm.
--
-- `auc` is the mean over folds of whole lincRNAs. `importances` lists each feature's fraction of the trees' gain, and
-- the decrease in AUC when it is permuted; mutation_importances() unnests it.
--
-- Arguments:
--     factor: the sheet's column that holds the cancer type; with NULL all samples are one type
--     source: variants with a `status`, or with the label `somatic`
--     algorithms: any of 'logistic' (ridge), 'neural_network' and 'boosted_trees'
--     method: 'paper' makes one 80/20 split by row, and gives background sites a random substitution
--     n_folds: the number of folds
--     max_sites: the maximum number of sites per model; larger sets are subsampled
--     exons: as in background_sites()
--     expression: as in background_sites()
--     min_expression: as in background_sites()
--     segments: as in site_context()
--     regions: as in site_context()
--     histone_tracks: as in site_context()
--     conservation_track: as in site_context()
--     fasta: as in site_context()
--
-- Paper: Ching and Garmire 2018
--
-- Example:
--     SELECT status, n_mutated, auc, note FROM mutation_likelihood(source := 'variants', algorithms := ['logistic']);
CREATE MACRO mutation_likelihood(
    factor := NULL, source := 'somatic_calls', sheet := 'samples',
    algorithms := ['logistic', 'neural_network', 'boosted_trees'], method := 'by_lincrna', n_folds := 5,
    max_sites := 100000, seed := 1, exons := 'lincrna_exons', expression := 'expression', min_expression := 1,
    segments := 'segments', regions := 'regions', histone_tracks := 'h[1-4][ab]?k\d',
    conservation_track := 'conservation|phylop', fasta := NULL
) AS TABLE
WITH _drawn AS MATERIALIZED (FROM background_sites(source, exons, expression, min_expression, sheet, seed)),
_described AS (FROM site_context('_drawn', exons, segments, regions, histone_tracks, conservation_track, fasta))
FROM _likelihood_models(factor, algorithms, method, n_folds, max_sites, seed, '_described', sheet);

-- The features of mutation-likelihood models, by importance. One row per model and feature.
--
-- Arguments:
--     models: the result of mutation_likelihood()
--
-- Paper: Ching and Garmire 2018
--
-- Example:
--     WITH models AS (FROM mutation_likelihood(source := 'variants', algorithms := ['boosted_trees']))
--     FROM mutation_importances('models') WHERE status = 'somatic' ORDER BY gain DESC;
CREATE MACRO mutation_importances(models) AS TABLE
SELECT _m.cancer_type, _m.status, _m.algorithm, unnest(_m.importances, recursive := true) FROM query_table(models) _m;

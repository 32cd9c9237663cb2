-- Topic: variants

-- Cross-validation of the somatic classifier. One row per labelled variant, with its out-of-fold `probability`.
--
-- All rows of a site share a fold, since trees would otherwise memorise the site's label.
--
-- Arguments:
--     features: which of frequency, dbsnp, vaf, conservation and transversion to use
--     algorithm: 'boosted_trees' or 'logistic'
--     expected_share: the expected fraction of somatic variants; by default that among the labelled ones
--     n_folds: the number of folds
--     max_trees: the maximum number of trees; training stops early when the held-out loss stops improving
--     sequenced: as in somatic_features()
--     regions: the tracks
--     dbsnp_track: as in somatic_features()
--     conservation_track: as in somatic_features()
--
-- Paper: Ching and Garmire 2018
--
-- Example:
--     SELECT auc(probability, somatic).auc FROM somatic_cv(algorithm := 'logistic');
CREATE MACRO somatic_cv(
    source := 'variants', sheet := 'samples', features := ['frequency', 'dbsnp', 'vaf', 'conservation', 'transversion'],
    algorithm := 'boosted_trees', expected_share := NULL, n_folds := 5, max_trees := 1000, seed := 1, sequenced := NULL,
    regions := 'regions', dbsnp_track := 'dbsnp', conservation_track := 'conservation|phylop'
) AS TABLE
WITH _given AS NOT MATERIALIZED (FROM query_table(source)),
_cohort AS MATERIALIZED (FROM _sequenced('_given', source, sheet, sequenced)),
_seen AS (FROM _alleles('_given', source, sheet, '_cohort', regions, dbsnp_track, conservation_track)),
_labelled AS MATERIALIZED (
    SELECT *, row_number() OVER () AS _id
    FROM _featured('_given', sheet, '_seen', ['somatic', 'fold', 'probability', 'note'])
    WHERE _somatic IS NOT NULL
),
_training AS (
    SELECT _id, hash(xor(_site, hash(seed::BIGINT))) AS _site, _somatic,
        _feature_list(_frequency, _dbsnp, _vaf, _conservation, _transversion) AS _features
    FROM _labelled
)
SELECT
    COLUMNS('^_of (.*)') AS '\1', _frequency AS frequency, _dbsnp AS dbsnp, _conservation AS conservation,
    _transversion AS transversion, _somatic AS somatic, _fold AS fold, _probability AS probability, _note AS note
FROM _somatic_folds(features, algorithm, max_trees, n_folds, expected_share, '_training')
LEFT JOIN _labelled USING (_id);

-- Train the somatic classifier on the labelled variants. One row per part of the model.
--
-- The model holds its trees and coefficients, each feature's gain, the excluded features, and how many of the
-- cohort's subjects carry each variant, with its label. So a sample gets the same score alone as in any batch.
--
-- Arguments:
--     features: which of frequency, dbsnp, vaf, conservation and transversion to use
--     algorithm: 'boosted_trees' or 'logistic'
--     max_trees: the maximum number of trees; training stops early when the held-out loss stops improving
--     optional: if a class has too few labels, return a model that scores nothing instead of raising an error
--     sequenced: as in somatic_features()
--     regions: the tracks
--     dbsnp_track: as in somatic_features()
--     conservation_track: as in somatic_features()
--
-- Paper: Ching and Garmire 2018
--
-- Example:
--     SELECT name, value FROM fit_somatic(algorithm := 'logistic') WHERE features = 'dbsnp+vaf';
CREATE MACRO fit_somatic(
    source := 'variants', sheet := 'samples', features := ['frequency', 'dbsnp', 'vaf', 'conservation', 'transversion'],
    algorithm := 'boosted_trees', max_trees := 1000, seed := 1, optional := false, sequenced := NULL,
    regions := 'regions', dbsnp_track := 'dbsnp', conservation_track := 'conservation|phylop'
) AS TABLE
WITH _given AS NOT MATERIALIZED (FROM query_table(source)),
_cohort AS MATERIALIZED (FROM _sequenced('_given', source, sheet, sequenced)),
_seen AS MATERIALIZED (FROM _alleles('_given', source, sheet, '_cohort', regions, dbsnp_track, conservation_track)),
_training AS (
    SELECT hash(xor(_site, hash(seed::BIGINT))) AS _site, _somatic,
        _feature_list(_frequency, _dbsnp, _vaf, _conservation, _transversion) AS _features
    FROM _featured('_given', sheet, '_seen', [])
    WHERE _somatic IS NOT NULL
)
FROM _fit_somatic(features, algorithm, max_trees, optional, '_training')
UNION ALL BY NAME
SELECT DISTINCT 'subject' AS part, _subject AS name FROM _cohort WHERE EXISTS (FROM _seen)
UNION ALL BY NAME
SELECT
    -- A driver is sometimes labelled germline, because the normal has tumour cells or clonal haematopoiesis.
    'carriers' AS part,
    CASE WHEN _somatic_share >= 0.2 THEN 'somatic' WHEN _somatic_share >= 0 THEN 'germline' END AS name,
    _carriers::DOUBLE AS value, _chrom AS chrom, _pos AS pos, _ref AS ref, _alt AS alt,
    _build AS build
FROM _seen;

-- How much each feature adds to a model's trees. One row per feature, with the reason if it was excluded.
--
-- Arguments:
--     model: the result of fit_somatic()
--
-- Paper: Ching and Garmire 2018
--
-- Example:
--     WITH model AS (FROM fit_somatic()) FROM somatic_gain('model');
CREATE MACRO somatic_gain(model) AS TABLE
SELECT
    _m.name AS feature, _m.value AS gain,
    CASE WHEN _m.value IS NULL THEN coalesce('left out: ' || _m.note, 'the model has no trees') END AS note
FROM query_table(model) _m
WHERE _m.part IN ('feature', 'left_out')
ORDER BY gain DESC, feature;

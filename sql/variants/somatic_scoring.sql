-- Topic: variants

-- A probability after its odds are multiplied by a factor.
CREATE MACRO _scale_odds(_p, _factor) AS _p * _factor / (1 + _p * (_factor - 1));

-- Which samples' calls were made from RNA, and the factor that gives their heterozygotes the VAF sd of the training
-- data. One row per such sample. `_rows` names calls with their features.
--
-- Two signs identify RNA. Editing raises the share of A>G and T>C among novel SNVs, which is below 0.4 in DNA; it is
-- tested in each sample, and in the unlabelled samples together. And most polymorphisms lie outside the exomes.
CREATE MACRO _rna_samples(_rows, _is_declared, _has_positions, _trained_sd) AS TABLE
WITH _counts AS (
    SELECT
        _sample, count(_somatic) = 0 AS _is_unlabelled,
        count(*) FILTER (_is_snv AND _dbsnp IS NOT TRUE AND _carriers.trained = 0) AS _n_novel,
        count(*) FILTER (
            _dbsnp IS NOT TRUE AND _carriers.trained = 0 AND _is_a_to_g(_ref, _alt, NULL, NULL)
        ) AS _n_edits,
        count(*) FILTER (_dbsnp AND _carriers.trained IS NOT NULL) AS _n_known,
        count(*) FILTER (_dbsnp AND _carriers.trained = 0) AS _n_untrained,
        count(*) FILTER (_dbsnp AND _vaf < 0.5) AS _n_low,
        sum(CASE WHEN _dbsnp AND _vaf < 0.5 THEN (0.5 - _vaf) ** 2 END) AS _squares
    FROM query_table(_rows)
    WHERE _failed IS NOT TRUE AND _is_declared IS NOT FALSE
    GROUP BY _sample
),
_classified AS (
    FROM _counts
    WINDOW _group AS (PARTITION BY _is_unlabelled)
    QUALIFY _is_declared
        OR _n_edits > 0.4 * _n_novel + 2 * sqrt(_n_novel)
        OR (_is_unlabelled
            AND sum(_n_edits) OVER _group > 0.4 * sum(_n_novel) OVER _group + 2 * sqrt(sum(_n_novel) OVER _group))
        OR (_has_positions AND _n_untrained > 0.5 * _n_known + 1.5 * sqrt(_n_known))
)
SELECT _sample, least(1, round(_trained_sd / sqrt(sum(_squares) OVER () / sum(_n_low) OVER ()), 6)) AS _vaf_scale
FROM _classified;

-- The probability that each variant is somatic, and a confident call. One row per variant of a sample.
--
-- `status` is 'somatic', 'germline', 'uncertain', or 'filtered' where the caller rejected the variant. Known labels are
-- ignored, so `auc(probability, somatic)` validates a model on other calls.
--
-- A recurrent variant that `may_be_driver` is 'uncertain', not 'germline'. In calls made from RNA (`from_rna`), likely
-- edits are not scored, VAFs are corrected for allelic imbalance, and the somatic share is estimated from the calls.
--
-- Arguments:
--     model: the result of fit_somatic()
--     expected_share: the expected fraction of somatic variants; by default that in training, or the estimate for RNA
--     somatic_above: the probability above which a variant is called somatic
--     germline_below: the probability below which it is called germline
--     frequencies: 'model' counts carriers in the training cohort. 'source' counts them in the cohort being scored,
--         rescaled to the training cohort's size. By default 'model', or the larger of the two for RNA and for
--         variants that the training data evidently did not cover
--     molecule: whether the calls were made from 'rna' or 'dna'; by default RNA is recognised in each sample, or
--         by the word rna in the name of `source`
--     method: 'paper' applies the two thresholds alone, with `frequencies` 'source' by default
--     min_present: the minimum fraction of the model's features with which a variant is scored
--     sequenced: as in somatic_features()
--     regions: the tracks
--     dbsnp_track: as in somatic_features()
--     conservation_track: as in somatic_features()
--     genes: as in flag_variants()
--     editing_track: as in flag_variants()
--
-- Paper: Ching and Garmire 2018
--
-- Example:
--     WITH model AS (FROM fit_somatic())
--     SELECT status, count(*) FROM score_somatic('model', expected_share := 0.1) GROUP BY status;
CREATE MACRO score_somatic(
    model, source := 'variants', sheet := 'samples', expected_share := NULL, somatic_above := 0.97,
    germline_below := 0.03, frequencies := NULL, min_present := 0.5, sequenced := NULL,
    regions := 'regions', dbsnp_track := 'dbsnp', conservation_track := 'conservation|phylop', molecule := NULL,
    method := 'default', genes := 'genes', editing_track := 'edit|rediportal'
) AS TABLE
WITH _given AS NOT MATERIALIZED (FROM query_table(source)),
_cohort AS MATERIALIZED (FROM _sequenced('_given', source, sheet, sequenced)),
_classifiers AS MATERIALIZED (
    SELECT _m.part, _m.features, _m.name, _m.tree, _m.node, _m.value
    FROM query_table(model) _m WHERE _m.part NOT IN ('carriers', 'subject')
),
_trained_on AS MATERIALIZED (
    SELECT _m.name::VARCHAR AS _subject FROM query_table(model) _m WHERE _m.part = 'subject'
),
_frozen AS NOT MATERIALIZED (
    SELECT _allele_key(_m.chrom::VARCHAR, _m.pos::BIGINT, _m.ref::VARCHAR, _m.alt::VARCHAR) AS _allele,
        _m.value AS _counted, _m.name::VARCHAR = 'somatic' AS _trained_somatic
    FROM query_table(model) _m WHERE _m.part = 'carriers'
),
_sizes AS MATERIALIZED (
    SELECT
        (SELECT nullif(count(*), 0) FROM _trained_on) AS _n_trained,
        (SELECT count(DISTINCT _subject) FROM _cohort) AS _n_scored,
        count_if(_m.part = 'feature')::INTEGER AS _n_features,
        max(_m.build::VARCHAR) AS _trained_build,
        max(_m.value) FILTER (_m.part = 'somatic_share') AS _trained_share,
        -- The default is the sd of a heterozygote's VAF at a depth of 50.
        coalesce(max(_m.value) FILTER (_m.part = 'germline_vaf_sd'), 0.07) AS _trained_sd,
        coalesce(frequencies, if(method = 'paper', 'source', 'either')) AS _counted_in
    FROM query_table(model) _m
    HAVING CASE
        WHEN frequencies NOT IN ('model', 'source') THEN error('frequencies must be ''model'' or ''source''.')
        WHEN lower(molecule) NOT IN ('rna', 'dna') THEN error('molecule must be ''rna'' or ''dna''.')
        WHEN (method IN ('default', 'paper')) IS NOT TRUE THEN error('method must be ''default'' or ''paper''.')
        WHEN (0 <= germline_below AND germline_below <= somatic_above AND somatic_above <= 1) IS NOT TRUE
            THEN error('germline_below and somatic_above must be probabilities, in that order.')
        ELSE true
    END
),
_distinct AS MATERIALIZED (FROM _alleles('_given', source, sheet, '_cohort', regions, dbsnp_track, conservation_track)),
_editable AS MATERIALIZED (
    SELECT DISTINCT _chrom AS chrom, _pos AS pos, _build AS build
    FROM _distinct WHERE _is_a_to_g(_ref, _alt, NULL, NULL)
),
_seen AS MATERIALIZED (
    SELECT
        _a._allele, _a._dbsnp, _a._conservation, NULL AS _frequency,
        {
            trained: coalesce(_counted, 0)::INTEGER,
            others: (_a._carriers - 1) / greatest(_n_scored - 1, 1),
            unseen: _counted IS NULL AND _a._carriers >= 3 AND (_a._carriers - 1) / _n_scored * _n_trained >= 5,
            trained_somatic: _trained_somatic,
            -- Normal cells in the samples lower a driver's mean VAF. A polymorphism's is 0.5 or more.
            like_driver: _a._carriers >= 3 AND (_a._mean_vaf >= 0.46) IS NOT TRUE,
            a_to_g: _is_a_to_g(_a._ref, _a._alt, _e._forward, _e._reverse),
            edited: _e._edited AND _is_a_to_g(_a._ref, _a._alt, NULL, NULL)
        } AS _carriers
    FROM _distinct _a
    LEFT JOIN _frozen USING (_allele)
    -- `_distinct` has the dbSNP flag, so the pattern for those tracks matches no name.
    LEFT JOIN _editing_evidence('_editable', genes, regions, '^$', editing_track) _e USING (_chrom, _pos), _sizes
    WHERE _counted_in = 'source' OR _builds_agree(source, _a._build, model, _trained_build)
),
_annotated AS NOT MATERIALIZED (
    FROM _featured(
        '_given', sheet, '_seen',
        ['probability', 'status', 'n_present', 'n_features', 'note', 'from_rna', 'may_be_driver']
    )
),
_rna AS MATERIALIZED (
    FROM _rna_samples(
        '_annotated',
        CASE
            WHEN method = 'paper' THEN false
            WHEN molecule IS NOT NULL THEN lower(molecule) = 'rna'
            WHEN regexp_matches(source, '(?i)(^|[^a-z])rna(seq)?([^a-z]|$)') THEN true
        END,
        EXISTS (FROM _frozen), (SELECT _trained_sd FROM _sizes)
    )
),
-- Both frequency sources include the variant's own carrier, as in training.
_ready AS NOT MATERIALIZED (
    SELECT
        _f.* EXCLUDE (_frequency), _n_features, _counted_in, _trained_share, _vaf_scale IS NOT NULL AS _is_rna,
        (1 + _carriers.others * (coalesce(_n_trained, _n_scored) - 1)) / coalesce(_n_trained, _n_scored) AS _in_source,
        CASE
            WHEN _carriers IS NULL THEN NULL
            WHEN _t._sample IS NOT NULL THEN greatest(_carriers.trained, 1) / _n_trained
            ELSE (_carriers.trained + 1) / (_n_trained + 1)
        END AS _in_model,
        coalesce(_own_frequency, CASE
            WHEN _counted_in = 'source' THEN _in_source
            WHEN _counted_in = 'model' OR (_is_rna OR _carriers.unseen) IS NOT TRUE THEN _in_model
            -- In a few subjects, a polymorphism outside the exomes cannot be distinguished from a private variant.
            WHEN _n_scored < 10 AND NOT _carriers.unseen THEN if(_carriers.trained > 0, _in_model, NULL)
            ELSE greatest(_in_model, _in_source)
        END) AS _frequency,
        method <> 'paper' AND (
            (_carriers.edited AND lower(molecule) IS DISTINCT FROM 'dna')
            OR (_is_rna AND _dbsnp IS NOT TRUE AND coalesce(_carriers.a_to_g, _is_a_to_g(_ref, _alt, NULL, NULL)))
        ) IS TRUE AS _is_edit,
        -- The factor applies to the log odds. Higher VAFs are unchanged, so that homozygotes stay near 1.
        CASE WHEN _is_rna AND _vaf > 0 AND _vaf < 0.5 THEN 1 / (1 + (1 / _vaf - 1) ** _vaf_scale) ELSE _vaf END
            AS _dna_vaf
    FROM _annotated _f
    LEFT JOIN _rna _r ON _f._sample IS NOT DISTINCT FROM _r._sample
    LEFT JOIN (SELECT _sample FROM _cohort SEMI JOIN _trained_on USING (_subject)) _t ON _f._sample = _t._sample, _sizes
),
_rna_scores AS (
    SELECT round(ln(_p / (1 - _p)), 1) AS _log_ratio, count(*) AS _count
    FROM (
        SELECT least(greatest(_score.probability, 1e-12), 1 - 1e-12) AS _p
        FROM (
            SELECT unnest([_somatic_probability(
                _feature_list(_frequency, _dbsnp, _dna_vaf, _conservation, _transversion),
                0.5, min_present, '_classifiers'
            )]) AS _score
            FROM _ready
            WHERE _is_rna AND NOT _is_edit AND _failed IS NOT TRUE AND expected_share IS NULL
        )
        WHERE _score.probability IS NOT NULL
    )
    GROUP BY ALL
),
_prior AS MATERIALIZED (FROM _estimate_somatic_share('_rna_scores', '_classifiers')),
_scored AS (
    SELECT *, unnest([_somatic_probability(
        _feature_list(_frequency, _dbsnp, _dna_vaf, _conservation, _transversion),
        expected_share, min_present, '_classifiers'
    )]) AS _score
    FROM _ready
),
_decided AS (
    SELECT
        *,
        -- Bayes' rule changes the prior from the training share to the estimated one. Trees stop growing at about
        -- 0.99, so a higher probability is only a lower bound, and is left unchanged.
        if(_is_rna AND _rna_share IS NOT NULL AND _score.probability < 0.99,
            _rna_share / (1 - _rna_share) * (1 - _trained_share) / _trained_share, 1) AS _odds_factor,
        CASE WHEN NOT _is_edit THEN _scale_odds(_score.probability, _odds_factor) END AS _probability,
        method <> 'paper' AND _probability < germline_below AND coalesce(
            _carriers.trained_somatic,
            _carriers.like_driver OR (
                (_own_frequency IS NOT NULL OR _carriers.others > 0 OR _carriers.trained > 1)
                AND _scale_odds(_score.without_frequency, _odds_factor) >= germline_below
            ),
            false
        ) AS _may_be_driver
    FROM _scored, _prior
)
SELECT
    COLUMNS('^_of (.*)') AS '\1', _frequency AS frequency, _dbsnp AS dbsnp, _conservation AS conservation,
    _transversion AS transversion, _probability AS probability,
    CASE
        WHEN _failed THEN 'filtered'
        WHEN _probability > somatic_above THEN 'somatic'
        WHEN _probability < germline_below AND NOT _may_be_driver THEN 'germline'
        ELSE 'uncertain'
    END AS status,
    _score.n_present, _n_features AS n_features,
    CASE
        WHEN _is_edit THEN 'not scored: likely RNA edit'
        WHEN _may_be_driver AND _score.note IS NULL THEN 'recurrent, and may be a driver'
        WHEN _carriers.unseen AND _counted_in = 'model' AND _own_frequency IS NULL
            THEN 'common here but absent from the training cohort: see frequencies := ''source'''
        ELSE _score.note
    END AS note,
    _is_rna AS from_rna, _may_be_driver IS TRUE AS may_be_driver
FROM _decided;

-- Every variant with its `status`: the known label, or else the call of a model trained on the labelled variants.
-- One row per variant of a sample.
--
-- Paper: Ching and Garmire 2018
--
-- Example:
--     SELECT status, count(*) FROM somatic_calls WHERE somatic IS NULL GROUP BY status;
CREATE VIEW somatic_calls AS
WITH model AS MATERIALIZED (FROM fit_somatic(optional := true))
SELECT * REPLACE (CASE WHEN somatic THEN 'somatic' WHEN NOT somatic THEN 'germline' ELSE status END AS status)
FROM score_somatic('model');

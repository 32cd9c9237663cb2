-- Topic: expression

-- The intrinsic subtype of each tumour, by the table `centroids`. One row per tumour.
--
-- A sample whose tissue is not given counts as a tumour.
--
-- Paper: Larsen et al. 2013
--
-- Example:
--     SELECT subtype, count(*) AS n_tumours FROM subtypes GROUP BY subtype ORDER BY subtype;
CREATE VIEW subtypes AS
SELECT sample_id, subtype, n_genes, n_model_genes, Basal, Her2, LumA, LumB, Normal, margin, scaling, note
FROM pam50('centroids') ANTI JOIN _not_tumours USING (sample_id);

CREATE VIEW _described AS
FROM samples
UNION ALL BY NAME
SELECT NULL::VARCHAR AS tissue, NULL::VARCHAR AS subtype, NULL::VARCHAR AS germline, NULL::DOUBLE AS age WHERE false;

CREATE VIEW _not_tumours AS
SELECT sample_id FROM classify_samples() WHERE NOT counts_as_tumour;

CREATE VIEW _tested_tumours AS
WITH _tumours AS (FROM _described ANTI JOIN _not_tumours USING (sample_id))
FROM _tumours
WHERE upper(trim(germline)) IN (
    SELECT unnest(CASE
        WHEN bool_or(upper(trim(germline)) = 'SPORADIC') THEN ['BRCA1', 'BRCA2', 'SPORADIC']
        ELSE error(
            'No tumour has germline = ''sporadic''. Add a germline column (BRCA1, BRCA2, sporadic) to the sheet.'
            || coalesce(' Its values are: ' || string_agg(DISTINCT germline, ', ' ORDER BY germline)[:200] || '.', '')
        )
    END)
    FROM _tumours
);

-- Carrier status predicted for each tumour, by nested leave-one-out against the sporadic tumours. One row per
-- tumour, carrier group and scope.
--
-- `scope` is 'general' for the classifier of all tumours, and 'within subtype' for that of the tumour's own subtype.
--
-- Paper: Larsen et al. 2013
--
-- Example:
--     FROM brcaness WHERE scope = 'within subtype' AND carrier = 'BRCA1' AND subtype = 'Basal' ORDER BY sample_id;
CREATE VIEW brcaness AS
WITH _calls AS (
    SELECT 'general' AS scope, * FROM svm_loocv('germline', NULL, 'sporadic', sheet := '_tested_tumours')
    UNION ALL
    SELECT 'within subtype', *
    FROM svm_loocv('germline', NULL, 'sporadic', sheet := '_tested_tumours', within := 'subtype')
    WHERE stratum IS NOT NULL
)
SELECT
    sample_id,
    case_level AS carrier,
    scope,
    coalesce(stratum, subtype) AS subtype,
    is_case,
    n_genes,
    probability,
    predicted,
    _calls.note
FROM _calls JOIN _tested_tumours USING (sample_id);

-- The paper's table of accuracy, with its check for confounding. One row per carrier group, scope and subtype.
--
-- The general classifier is scored on all tumours (subtype 'all') and within each subtype. A classifier that only
-- separates subtypes scores high overall and about 0.5 within subtypes. `p_fisher` is anti-conservative, since
-- leave-one-out calls are not independent: svm_permutation_test() gives a valid p-value.
--
-- Paper: Larsen et al. 2013
--
-- Example:
--     FROM brcaness_accuracy WHERE carrier = 'BRCA1' ORDER BY scope, subtype;
CREATE VIEW brcaness_accuracy AS
WITH _calls AS (
    SELECT carrier, scope, unnest([subtype, CASE scope WHEN 'general' THEN 'all' END]) AS subtype, is_case, predicted
    FROM brcaness
)
SELECT
    carrier,
    scope,
    subtype,
    count(*) FILTER (is_case) AS n_carriers,
    count(*) FILTER (NOT is_case) AS n_sporadic,
    avg(predicted::INTEGER) FILTER (is_case) AS sensitivity,
    1 - avg(predicted::INTEGER) FILTER (NOT is_case) AS specificity,
    (sensitivity + specificity) / 2 AS balanced_accuracy,
    fisher_test(predicted, is_case).p_value AS p_fisher,
    CASE WHEN sensitivity + specificity IS NULL THEN 'too few carriers or sporadic tumours' END AS note
FROM _calls
WHERE subtype IS NOT NULL
GROUP BY carrier, scope, subtype;

-- Each carrier group's tumours, each paired with the sporadic tumours as controls.
CREATE VIEW _against_sporadic AS
WITH _known AS (SELECT sample_id, subtype, age, upper(trim(germline)) AS status FROM _tested_tumours),
_carriers AS (SELECT DISTINCT status AS carrier FROM _known WHERE status <> 'SPORADIC')
SELECT carrier, sample_id, subtype, age, status = carrier AS is_case
FROM _carriers JOIN _known ON status IN (carrier, 'SPORADIC');

-- Whether a subtype is enriched in carriers' tumours relative to sporadic ones, by Fisher's exact test. One row per
-- carrier group and subtype.
--
-- Where it is, a classifier of all tumours can score well on subtype alone.
--
-- Paper: Larsen et al. 2013
--
-- Example:
--     FROM subtype_by_germline ORDER BY p_value LIMIT 4;
CREATE VIEW subtype_by_germline AS
WITH _typed AS (FROM _against_sporadic WHERE subtype IS NOT NULL),
_tested AS (
    SELECT
        carrier,
        _each.subtype,
        count(*) FILTER (is_case AND _typed.subtype = _each.subtype) AS n_carriers,
        count(*) FILTER (NOT is_case AND _typed.subtype = _each.subtype) AS n_sporadic,
        n_carriers / count(*) FILTER (is_case) AS carrier_share,
        n_sporadic / nullif(count(*) FILTER (NOT is_case), 0) AS sporadic_share,
        fisher_test(_typed.subtype = _each.subtype, is_case) AS test
    FROM _typed, (SELECT DISTINCT subtype FROM _typed) _each
    GROUP BY carrier, _each.subtype
)
SELECT carrier, subtype, n_carriers, n_sporadic, carrier_share, sporadic_share, test.odds_ratio, test.p_value
FROM _tested;

-- How well ER, PR, HER2 and age alone separate carriers from sporadic tumours, as a baseline for a classifier. One row
-- per carrier group, subtype (or 'all') and rule.
--
-- Each rule predicts a carrier if its condition is true. Receptor status is that of receptor_status().
--
-- Paper: Larsen et al. 2013
--
-- Example:
--     FROM brcaness_baseline WHERE carrier = 'BRCA1' AND subtype = 'all' ORDER BY balanced_accuracy DESC;
CREATE VIEW brcaness_baseline AS
WITH _rules AS (
    SELECT
        carrier,
        subtype,
        is_case,
        unnest(['ER negative', 'PR negative', 'HER2 negative', 'triple negative', 'age at most 50']) AS rule,
        unnest([NOT er_positive, NOT pr_positive, NOT her2_positive, triple_negative, try_cast(age AS DOUBLE) <= 50])
            AS predicted
    FROM _against_sporadic JOIN receptor_status() USING (sample_id)
)
SELECT
    carrier,
    _group.subtype,
    rule,
    count(predicted) FILTER (is_case) AS n_carriers,
    count(predicted) FILTER (NOT is_case) AS n_sporadic,
    avg(predicted::INTEGER) FILTER (is_case) AS sensitivity,
    1 - avg(predicted::INTEGER) FILTER (NOT is_case) AS specificity,
    (sensitivity + specificity) / 2 AS balanced_accuracy
FROM _rules, unnest([_rules.subtype, 'all']) _group(subtype)
WHERE _group.subtype IS NOT NULL
GROUP BY carrier, _group.subtype, rule;

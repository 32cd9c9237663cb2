"""The figure catalog: each figure's required columns and default query. It imports no drawing code."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FigureSpec:
    summary: str
    # The module and function that draw it.
    draw_function: str
    # Columns, as "name|other name …". The first name is passed to the drawing function. `?` means optional.
    columns: str
    default: str | None = None
    # Adds the stored data to a query that only selects what to draw, which it reads as `_chosen`.
    lookup_query: str | None = None


# Tumours against the commonest normal tissue, whatever their labels. Healthy donors precede adjacent tissue.
_BY_TISSUE = """WITH controls AS (
    SELECT tissue FROM samples
    WHERE NOT is_tumour(tissue) AND sample_id IN (SELECT sample_id FROM table_samples WHERE table_name = 'methylation')
    GROUP BY tissue
    ORDER BY count(*) < 2, tissue NOT ILIKE '%normal%', tissue ILIKE '%adjacent%', count(*) DESC, tissue LIMIT 1
),
compared AS (
    SELECT * REPLACE (
        CASE WHEN is_tumour(tissue) THEN 'tumour' WHEN tissue IN (FROM controls) THEN 'normal' END AS tissue)
    FROM samples
)
FROM differential_methylation('tissue', 'tumour', 'normal', sheet := 'compared')"""
_GROUP = "group|tissue|subtype|label|model|cluster"

FIGURES = {
    "allele-fractions": FigureSpec(
        "Histograms of allele fractions, with the fitted mixture",
        "imprinting.draw_allele_fractions",
        "chrom pos ref_count alt_count ref_freq i_hat pooled_error_rate pooled_inbreeding? sites?",
        "FROM imprinted_snps ORDER BY lrt DESC LIMIT 6",
        """SELECT _chosen.*, ref_count, alt_count, sites, tissue
        FROM _chosen JOIN allele_counts USING (chrom, pos, ref, alt) JOIN samples USING (sample_id)
        WHERE lower(tissue) = lower((FROM imprinting_controls()))""",
    ),
    "pedigree": FigureSpec(
        "Families, shaded by the probability of carrying a mark",
        "pedigrees.draw_pedigree",
        "family_id individual_id father_id mother_id sex affected? probability? probe_id?",
        """FROM carrier_probabilities(top := 1)
        QUALIFY dense_rank() OVER (ORDER BY family_id) <= 2""",
        "FROM pedigree SEMI JOIN _chosen USING (family_id) LEFT JOIN _chosen USING (family_id, individual_id)",
    ),
    "betas": FigureSpec(
        "β by group, for a few probes",
        "samples.draw_betas",
        f"probe_id beta {_GROUP}",
        "FROM field_defects ORDER BY rank LIMIT 6",
        """SELECT probe_id, beta, tissue FROM methylation SEMI JOIN _chosen USING (probe_id)
        JOIN samples USING (sample_id) WHERE tissue NOTNULL AND coalesce(detection_p <= 0.01, true)""",
    ),
    "field-defects": FigureSpec(
        "A heat map of field defects' z-scores, by tissue",
        "heat_maps.draw_field_defects",
        f"probe_id sample_id z {_GROUP}",
        "FROM field_defect_model ORDER BY rank LIMIT 200",
        "FROM field_defect_z_scores('_chosen') JOIN samples USING (sample_id) WHERE tissue NOTNULL",
    ),
    "copy-number": FigureSpec(
        "Samples' segments along the genome, over their log ratios",
        "genome.draw_profile",
        "sample_id chrom start_pos end_pos seg_mean log2_ratio state_code?",
        "SELECT sample_id FROM genomic_instability() ORDER BY gii DESC, sample_id LIMIT 1",
        """(SELECT sample_id, chrom, start_pos, end_pos, seg_mean, state_code
        FROM segment_states() SEMI JOIN _chosen USING (sample_id))
        UNION ALL BY NAME
        (SELECT sample_id, chrom, pos AS start_pos, pos AS end_pos, log2_ratio
        FROM log_ratios SEMI JOIN _chosen USING (sample_id))""",
    ),
    "copy-number-frequencies": FigureSpec(
        "How often each gene is gained and lost",
        "genome.draw_frequencies",
        f"chrom start_pos end_pos gained lost {_GROUP}?",
        "FROM copy_number_frequencies WHERE tissue NOTNULL",
    ),
    "roc": FigureSpec(
        "ROC curves, with AUC and its 95% interval",
        "curves.draw_roc",
        "score|probability is_case|somatic group|model|carrier|data_type?",
        "FROM field_defect_cv('tissue', 'adjacent', 'normal')",
    ),
    "kaplan-meier": FigureSpec(
        "Survival curves, with the numbers at risk and the log-rank test",
        "curves.draw_kaplan_meier",
        f"time|survival_time event|died {_GROUP}? subject_id?",
        "SELECT survival_time, died, COLUMNS('(?i)^(subject_id|subtype)$') FROM subjects",
    ),
    "volcano": FigureSpec(
        "Effect against significance",
        "significance.draw_volcano",
        "effect|delta_beta|difference|log2_fold_change|estimate|ratio_diff p_value q_value?",
        _BY_TISSUE,
    ),
    "manhattan": FigureSpec(
        "Significance along the genome",
        "genome.draw_manhattan",
        "chrom pos|start_pos p_value",
        _BY_TISSUE,
        # A probe with no position is not drawn, but counts as a test. Sequenced sites are named by their position.
        r"""SELECT coalesce(probes.chrom, nullif(regexp_extract(probe_id, '^(\w+):(\d+)$', 1), '')) AS chrom,
            coalesce(probes.pos, try_cast(regexp_extract(probe_id, '^(\w+):(\d+)$', 2) AS BIGINT)) AS pos, p_value
        FROM _chosen LEFT JOIN probes USING (probe_id)""",
    ),
    "qq": FigureSpec("P-values against those expected by chance", "significance.draw_qq", "p_value", _BY_TISSUE),
    "pca": FigureSpec(
        "The first two principal components",
        "samples.draw_pca",
        f"pc1 pc2 variance_explained? {_GROUP}?",
        """WITH chosen AS (
            FROM (FROM samples UNION ALL BY NAME SELECT NULL::VARCHAR AS tissue WHERE false)
            QUALIFY tissue NOTNULL OR count(tissue) OVER () = 0
        )
        FROM methylation_pca(sheet := 'chosen') JOIN chosen USING (sample_id)""",
    ),
    "heat-map": FigureSpec(
        "Features by samples, both clustered",
        "heat_maps.draw_clustered",
        f"feature|gene|probe_id sample_id value|beta|m_value|z {_GROUP}?",
        """SELECT gene, sample_id, value, subtype FROM log_expression() JOIN samples USING (sample_id)
        WHERE subtype NOTNULL
        AND gene IN (SELECT gene FROM expression_by_group('subtype') ORDER BY p_value LIMIT 50)""",
    ),
    "importance": FigureSpec(
        "How much each feature matters to a model",
        "samples.draw_importance",
        "feature|gene importance|gain|weight",
        "WITH model AS (FROM fit_somatic()) FROM somatic_gain('model')",
    ),
    "mutation-density": FigureSpec(
        "Mutation density along the genome, with the top regions",
        "genome.draw_density",
        "chrom start_pos end_pos density rank?",
        "FROM lincrna_mutation_density",
    ),
    # These take the first numeric columns, whatever their names, and can also be drawn in a terminal.
    "histogram": FigureSpec("A histogram of the first numeric column", "samples.draw_histogram", "#1"),
    "scatter": FigureSpec("The second numeric column against the first", "samples.draw_scatter", f"#1 #2 {_GROUP}?"),
}

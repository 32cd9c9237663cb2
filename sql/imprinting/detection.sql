-- Topic: imprinting

-- The SNPs that are imprinted in control tissue: normal, or adjacent where the store has too little of that.
-- One row per imprinted SNP.
--
-- Paper: Goovaerts et al. 2018
--
-- Example:
--     SELECT chrom, pos, i_hat, q_value FROM imprinted_snps LIMIT 5;
CREATE VIEW imprinted_snps AS
SELECT chrom, pos, ref, alt, n_samples, ref_freq, error_rate, i_hat, lrt, p_value, q_value, median_imprinting,
    imprinted, note, p_paper, gof, median_coverage, pooled_error_rate, overdispersion, build
FROM imprinting('tissue', (FROM imprinting_controls()))
WHERE imprinted
ORDER BY chrom, pos;

-- Whether tumours express both alleles more than controls do. One row per imprinted SNP, strongest evidence first.
--
-- Paper: Goovaerts et al. 2018
--
-- Example:
--     SELECT chrom, pos, ratio_diff, q_value, loi_frequency FROM imprinting_changes WHERE changed;
CREATE VIEW imprinting_changes AS
SELECT chrom, pos, ref, alt, ratio_diff, p_value, q_value, changed, n_cases, n_controls, n_loi, loi_frequency,
    control_loi_frequency, note, build
FROM differential_imprinting('tissue', 'tumour', (FROM imprinting_controls()), imprinted := 'imprinted_snps')
ORDER BY p_value, chrom, pos;

-- The tumours of each subtype against all controls. One row per imprinted SNP and subtype.
--
-- Paper: Goovaerts et al. 2018
--
-- Example:
--     SELECT chrom, pos, subtype, q_value, loi_frequency FROM imprinting_changes_by_subtype WHERE changed;
CREATE VIEW imprinting_changes_by_subtype AS
SELECT chrom, pos, ref, alt, subgroup AS subtype, ratio_diff, p_value, q_value, changed, n_cases, n_controls, n_loi,
    loi_frequency, note, build
FROM differential_imprinting(
    'tissue', 'tumour', (FROM imprinting_controls()), imprinted := 'imprinted_snps', within := 'subtype'
)
ORDER BY p_value, chrom, pos, subtype;

-- Which tumours and controls express both alleles. One row per imprinted SNP and sample with reads.
--
-- Paper: Goovaerts et al. 2018
--
-- Example:
--     SELECT sample_id, chrom, pos, ref_count, alt_count FROM loi_calls WHERE loi LIMIT 5;
CREATE VIEW loi_calls AS
SELECT sample_id, chrom, pos, ref, alt, is_case, ref_count, alt_count, allelic_ratio, likely_heterozygous, probability,
    loi, loi_frequency, build
FROM loss_of_imprinting('tissue', 'tumour', (FROM imprinting_controls()), imprinted := 'imprinted_snps');

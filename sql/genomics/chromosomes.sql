-- Topic: intervals

-- A chromosome's name as the store spells it: chr1, chrX or chrM for 1, 23 or MT. Other contigs are unchanged.
--
-- Ingest and the interval functions apply it. Use it to join a table of your own to a stored one.
--
-- Example:
--     SELECT name, normalise_chromosome(name) AS chrom FROM unnest(['1', 'chr23', 'MT']) AS names(name);
CREATE MACRO normalise_chromosome(chrom) AS
CASE
    -- Canonical names, which are most of the input, skip the UDF.
    WHEN strlen(chrom::VARCHAR) = 4 AND (chrom::VARCHAR BETWEEN 'chr1' AND 'chr9' OR chrom::VARCHAR = 'chrX')
        OR strlen(chrom::VARCHAR) = 5 AND chrom::VARCHAR BETWEEN 'chr10' AND 'chr22' AND NOT suffix(chrom::VARCHAR, ' ')
    THEN chrom::VARCHAR
    ELSE _parse_chromosome(chrom)
END;

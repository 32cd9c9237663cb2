-- Topic: survival

-- The default sheet of the survival analyses, which merge its rows by subject. One row per sample and one per subject.
--
-- Example:
--     SELECT count(*) AS n_rows, count(DISTINCT subject_id) AS n_subjects FROM clinical_rows;
CREATE VIEW clinical_rows AS
FROM samples UNION ALL BY NAME FROM subjects;

-- Topic: variants

-- One field of a VCF's INFO text, which ingest keeps in the column `info`. It is '' for a flag, and NULL if absent.
--
-- Example:
--     SELECT get_info_field('DP=80;TLOD=99.5;SOMATIC', 'TLOD')::DOUBLE AS tlod;
CREATE MACRO get_info_field(info, field_name) AS
regexp_extract_all(info::VARCHAR, '(?:^|;)' || regexp_escape(field_name) || '(?:=([^;]*)|(?:;|$))', 0)[1]
    .regexp_extract('=([^;]*)', 1);

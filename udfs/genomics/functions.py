"""The domain's definitions as SQL functions, so that views and users' queries agree with the methods."""

import pyarrow as pa

from epiduck.common.arrays import Columns
from epiduck.genomics import chromosomes, sheets, tissues
from epiduck.udfs.core import Labels, rows, scalar, table_function


@scalar("samples", "BOOLEAN")
def is_tumour(tissue: Labels) -> pa.Array:
    """Whether a tissue label names a tumour. NULL if it does not say, as with 'breast'.

    'Primary Tumor', 'metastasis' and 'carcinoma' are tumours. 'normal', 'tumour-adjacent' and 'blood' are not.
    The level 'tumour' of the factor `tissue` selects the same samples in every function.

    Example:
        SELECT tissue, is_tumour(tissue) AS is_tumour FROM samples GROUP BY tissue ORDER BY tissue;
    """
    return pa.array(map(tissues.classify_tumour, tissue.to_pylist()), pa.bool_())


@table_function("samples", "sample_id VARCHAR, recorded_sex VARCHAR, sex VARCHAR, counts_as_tumour BOOLEAN")
def classify_samples(*, sheet: pa.Table = rows("samples", columns=("sample_id", "sex", "gender", "tissue"))) -> Columns:
    """Each sample's sex and tumour status, as every method reads them from the sheet. One row per sample.

    `sex` is 'male', 'female' or NULL, from the column `sex` or else `gender`. The codes 1 and 2 are PLINK's, male and
    female, if the column has a 2. `counts_as_tumour` says whether an analysis of tumours alone, such as `subtypes`,
    uses the sample: it does if `is_tumour(tissue)`, if the tissue is missing, or if no label in the sheet names a
    tumour and this one does not name normal tissue.

    Example:
        FROM classify_samples() ORDER BY sample_id LIMIT 5;
    """
    return {
        "sample_id": sheets.get_column(sheet, "sample_id"),
        "recorded_sex": sheets.get_labels(sheet, "sex", "gender"),
        "sex": sheets.get_sexes(sheet),
        "counts_as_tumour": sheets.find_tumours(sheet),
    }


@scalar("intervals", "VARCHAR")
def _parse_chromosome(chrom: Labels) -> pa.Array:
    """The general case of `normalise_chromosome`."""
    return chromosomes.normalise_chromosomes(chrom)

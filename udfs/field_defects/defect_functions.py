"""Which samples carry which field defects, and how those change in the tumour."""

from dataclasses import replace
from functools import reduce

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Columns, Floats, decode_notes
from epiduck.common.messages import EpiduckError
from epiduck.genomics.design import select_cohort, select_comparison
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.sheets import get_column
from epiduck.udfs.core import Probability, matrix, rows, table_function
lazy from epiduck.udfs.field_defects.model import FieldDefectModel, ProbeDeviations


@table_function("field defects", "probe_id VARCHAR, sample_id VARCHAR, beta DOUBLE, z DOUBLE, is_defect BOOLEAN")
def field_defect_z_scores(
    model: pa.Table = rows(),
    *,
    sheet: pa.Table | None = rows(None),
    source: Matrix = matrix("methylation"),
    adjust: bool = True,
) -> Columns:
    """How far each β lies from a model's normals, in their standard deviations. One row per probe and sample.

    `is_defect` is true beyond the model's `p_threshold`, on either side. A training normal is compared with the
    other normals. A missing β has no row.

    Arguments:
        model: a table from `fit_field_defects()`
        sheet: only the samples that it lists. NULL takes all of `source`
        adjust: as in `score_field_defects()`; `beta` is always the stored value

    Paper: Gao et al. 2018

    Example:
        FROM field_defect_z_scores('field_defect_model') ORDER BY abs(z) DESC LIMIT 5;
    """
    risk_model, source = (
        FieldDefectModel.from_table(model),
        source if sheet is None else select_cohort(sheet, source).select_samples(source),
    )
    beta, z = np.empty((2, len(model), len(source.samples)))
    is_defect = np.empty(beta.shape, bool)
    for deviations in risk_model.map_blocks(
        lambda deviations: deviations, source, risk_model.calibrate_samples(source, adjust)
    ):
        beta[deviations.rows], z[deviations.rows], is_defect[deviations.rows] = (
            deviations.beta,
            deviations.z,
            deviations.is_defect,
        )
    measured = probe, sample = np.nonzero(~np.isnan(beta))
    return {
        "probe_id": risk_model.probes.take(probe),
        "sample_id": pa.array(source.samples).take(sample),
        "beta": beta[measured],
        "z": z[measured],
        "is_defect": pa.array(is_defect[measured], mask=np.isnan(z[measured])),
    }


@table_function(
    "field defects",
    "subject_id VARCHAR, adjacent_id VARCHAR, tumour_id VARCHAR, n_present BIGINT, adjacent_fraction DOUBLE, "
    "tumour_fraction DOUBLE, n_defects BIGINT, n_progressed BIGINT, n_reversed BIGINT, n_hyper_up BIGINT, "
    "n_hyper_down BIGINT, n_hypo_up BIGINT, n_hypo_down BIGINT, share_in_own_tumour DOUBLE, "
    "share_in_other_tumours DOUBLE, note VARCHAR",
)
def field_defect_progression(
    model: pa.Table = rows(),
    factor: str = "tissue",
    adjacent_level: str = "adjacent",
    tumour_level: str = "tumour",
    *,
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("methylation"),
    min_change: Probability = 0.1,
    min_present: Probability = 0.7,
    adjust: bool = True,
) -> Columns:
    """How adjacent tissue's defects change in the same subject's tumour. One row per such pair of samples.

    A defect has progressed if the tumour's β lies further in its direction by `min_change`, and reversed if it has
    moved back by as much. `n_hyper_up` and the next three split these by direction, as the paper's 2 × 2 table
    does. The two shares count the defects that are also defects, in the same direction, in the subject's own
    tumour and in other subjects' tumours. Only probes measured in both samples count.

    Arguments:
        model: a table from `fit_field_defects()`
        factor: the sheet's column that names the tissue
        adjacent_level: its value for adjacent tissue
        tumour_level: its value for tumours
        min_change: the change in β that progression or reversal must exceed
        min_present: a pair with a smaller fraction of the model's probes gets no fractions or shares
        adjust: remove each sample's shift in background before finding its defects

    Paper: Gao et al. 2018

    Example:
        SELECT signed_rank_test(share_in_own_tumour, share_in_other_tumours).p_value
        FROM field_defect_progression('field_defect_model');
    """
    groups = select_comparison(sheet, source, factor, tumour_level, adjacent_level)
    subjects, is_tumour = groups.subjects, groups.is_case
    adjacent, tumour = np.nonzero((subjects[:, None] == subjects) & ~is_tumour[:, None] & is_tumour)
    if not len(adjacent):
        raise EpiduckError(
            f"No subject has samples with {factor} of both {adjacent_level!r} and {tumour_level!r}. "
            "Give matched samples the same subject_id in the sheet."
        )
    others = is_tumour & (subjects != subjects[adjacent, None])

    def count_block(deviations: ProbeDeviations) -> Floats:
        measured, direction = ~np.isnan(deviations.z), np.where(deviations.is_defect, np.sign(deviations.z), 0)
        present = measured[:, adjacent] & measured[:, tumour]
        hyper, hypo = (present & (direction[:, adjacent] == side) for side in (1, -1))
        change = deviations.beta[:, tumour] - deviations.beta[:, adjacent]
        moved = [side & move for side in (hyper, hypo) for move in (change > min_change, change < -min_change)]
        cells = [present, hyper | hypo, present & deviations.is_defect[:, tumour], *moved]
        # Pairs × samples: how many of the pair's defects each sample shares, out of how many it could.
        shared = hyper.T.astype(float) @ (direction == 1) + hypo.T.astype(float) @ (direction == -1)
        possible = (hyper | hypo).T.astype(float) @ measured
        other_tumour_counts = [(tallies * others).sum(axis=1) for tallies in (shared, possible)]
        return np.array(
            [*(tallies.sum(axis=0) for tallies in cells), shared[np.arange(len(tumour)), tumour], *other_tumour_counts]
        )

    risk_model, source = FieldDefectModel.from_table(model), groups.select_samples(source)
    # A tumour's wider spread is what is being measured, so only its shift is removed.
    calibration = replace(risk_model.calibrate_samples(source, adjust), spread=np.ones(len(source.samples)))
    counts = reduce(np.add, risk_model.map_blocks(count_block, source, calibration))
    n_present, n_defects, in_tumour, hyper_up, hyper_down, hypo_up, hypo_down, in_own, in_others, n_possible = counts
    too_few = n_present < max(min_present * len(model), 1)

    def compute_fraction(numerator: np.ndarray, total: np.ndarray) -> np.ndarray:
        return np.asarray(numerator / np.where(too_few | (total == 0), np.nan, total))

    samples = pa.array(groups.samples)
    reasons = (None, "too few of the model's probes are present", "the adjacent tissue has no defect")
    return {
        "subject_id": get_column(groups.sheet, "subject_id").take(adjacent),
        "adjacent_id": samples.take(adjacent),
        "tumour_id": samples.take(tumour),
        "n_present": n_present,
        "adjacent_fraction": compute_fraction(n_defects, n_present),
        "tumour_fraction": compute_fraction(in_tumour, n_present),
        "n_defects": n_defects,
        "n_progressed": hyper_up + hypo_down,
        "n_reversed": hyper_down + hypo_up,
        "n_hyper_up": hyper_up,
        "n_hyper_down": hyper_down,
        "n_hypo_up": hypo_up,
        "n_hypo_down": hypo_down,
        "share_in_own_tumour": compute_fraction(in_own, n_defects),
        "share_in_other_tumours": compute_fraction(in_others, n_possible),
        "note": decode_notes(np.where(too_few, 1, 2 * (n_defects == 0)), reasons),
    }

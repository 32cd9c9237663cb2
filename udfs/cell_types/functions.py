"""Cell fractions, the references that they need, and the check that findings are not changes in composition."""

from typing import Annotated, Literal

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Columns, Ints, decode_notes
from epiduck.common.messages import EpiduckError, format_list
from epiduck.genomics.design import select_cohort
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.sheets import get_column, normalise_level
from epiduck.udfs.core import Count, Probability, Range, matrix, rows, table_function
lazy from epiduck.genomics.matching import match_features
lazy from epiduck.udfs.cell_types.markers import compare_one_vs_rest, is_in_open_chromatin
lazy from epiduck.udfs.cell_types.reference import FRACTION_NOTES, CellReference
lazy from epiduck.udfs.features.probe_ranking import sort_probes
lazy from epiduck.udfs.models.composition import pivot_fractions
lazy from epiduck.udfs.stats.adjustment import adjust_p_values
lazy from epiduck.udfs.stats.hypothesis.correlation import compute_pearson
lazy from epiduck.udfs.stats.hypothesis.ranks import compute_rank_moments, run_rank_sum_test
lazy from epiduck.udfs.stats.moments import as_grouped_runs

type DeconvolutionMethod = Literal["rpc", "cp", "cp_inequality", "cp_equality"]


@table_function(
    "cell types",
    "sample_id VARCHAR, cell_type VARCHAR, fraction DOUBLE, n_present BIGINT, n_features BIGINT, note VARCHAR",
)
def cell_fractions(
    reference: pa.Table = rows(),
    *,
    sheet: pa.Table | None = rows(None),
    source: Matrix = matrix("methylation"),
    method: DeconvolutionMethod = "rpc",
    min_present: Probability = 0.5,
    max_iterations: Annotated[int, Range(1, 10_000)] = 50,
) -> Columns:
    """The fraction of each cell type in each sample, as EpiDISH estimates it. One row per sample and cell type.

    Each sample is fitted alone, on the `n_present` of the reference's `n_features` probes that it has.

    Arguments:
        reference: a table with a column of probe ids and a column of β for each cell type, or one with the
            columns probe_id, cell_type and beta, as `build_cell_reference()` gives
        sheet: only the samples that it lists. NULL takes all of `source`
        method: 'rpc' is robust partial correlations. 'cp', or 'cp_inequality', is constrained projection with
            fractions that sum to at most 1; with 'cp_equality' they sum to 1
        min_present: a sample with a smaller fraction of the reference's probes gets no fractions
        max_iterations: the maximum number of reweighting iterations for 'rpc'

    Paper: Gao et al. 2018

    Example:
        PIVOT (SELECT sample_id, cell_type, round(fraction, 2) AS fraction FROM cell_fractions('cell_reference'))
        ON cell_type USING first(fraction) ORDER BY sample_id LIMIT 5;
    """
    cell_reference, source = (
        CellReference.from_table(reference),
        source if sheet is None else select_cohort(sheet, source).select_samples(source),
    )
    betas = cell_reference.load_betas(source)
    fractions, reason = cell_reference.estimate_fractions(betas, method, min_present, max_iterations)
    sample, cell_type = np.indices(fractions.shape).reshape(2, -1)
    return {
        "sample_id": pa.array(source.samples).take(sample),
        "cell_type": pa.array(cell_reference.cell_types).take(cell_type),
        "fraction": fractions.ravel(),
        "n_present": (~np.isnan(betas)).sum(axis=1)[sample],
        "n_features": len(cell_reference.beta),
        "note": decode_notes(reason[sample], FRACTION_NOTES),
    }


@table_function("cell types", "sample_id VARCHAR, cell_type VARCHAR, fraction DOUBLE")
def _known_cell_fractions(
    reference: pa.Table = rows("cell_reference"), source: Matrix = matrix("methylation")
) -> Columns:
    """The result of `cell_fractions`, or no rows if there is no reference for these probes."""
    probes = CellReference.from_table(reference).probes if len(reference) else []
    if len(match_features(probes, source.features["probe_id"])[0]):
        return cell_fractions(reference, sheet=None, source=source)
    return {"sample_id": [], "cell_type": [], "fraction": []}


@table_function(
    "cell types",
    "probe_id VARCHAR, cell_type VARCHAR, beta DOUBLE, is_marker BOOLEAN, difference DOUBLE, p_value DOUBLE, "
    "q_value DOUBLE",
)
def build_cell_reference(
    factor: str,
    *,
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("methylation"),
    min_difference: Probability = 0.5,
    max_q: Probability = 0.05,
    n_markers: Count = 50,
    dhs: pa.Table | None = rows(None),
    probes: pa.Table = rows("probes", columns=("probe_id", "chrom", "pos", "build")),
) -> Columns:
    """A reference for `cell_fractions()`, from samples of purified cells. One row per chosen probe and cell type.

    Each cell type is tested against the mean of the other types by limma's moderated t. Its markers are the probes
    with the largest `difference` among those that pass. `beta` is the type's mean.

    Arguments:
        factor: the sheet's column that names each sample's cell type; samples where it is NULL are excluded
        min_difference: the minimum difference in β of a marker
        max_q: a marker's BH-adjusted p-value must be below this
        n_markers: the maximum number of markers for each cell type
        dhs: regions of DNase hypersensitivity in which markers must lie. A cell type takes the `track` of its
            name, and is not filtered if it has none. If no track names a cell type, all take every region
        probes: the probes' positions, for `dhs`

    Paper: Gao et al. 2018

    Example:
        SELECT cell_type, count(*) FILTER (is_marker) AS n_markers
        FROM build_cell_reference('cell_type', source := 'purified')
        GROUP BY cell_type ORDER BY cell_type;
    """
    source, names, cell_type = _select_purified_samples(sheet, source, factor)
    if len(names) == len(cell_type):
        raise EpiduckError(f"Every {factor} has one sample, so there is no variance to test against. Add replicates.")
    mean, difference, p_value = compare_one_vs_rest(source, cell_type)
    q_value = np.column_stack([adjust_p_values(column) for column in p_value.T])
    passing = (q_value < max_q) & (np.abs(difference) >= min_difference)
    if dhs is not None:
        passing &= is_in_open_chromatin(source, probes, dhs, names)
    is_marker = np.zeros_like(passing)
    for type_index in range(len(names)):
        candidates = np.flatnonzero(passing[:, type_index])
        is_marker[
            sort_probes(source, candidates, -np.abs(difference[candidates, type_index]))[:n_markers], type_index
        ] = True
    if without_markers := [name for type_index, name in enumerate(names) if not is_marker[:, type_index].any()]:
        raise EpiduckError(
            f"No probe marks {format_list(without_markers)}. "
            "Lower min_difference, raise max_q, or merge similar cell types."
        )
    cells = probe, type_indices = np.nonzero(np.broadcast_to(is_marker.any(axis=1, keepdims=True), mean.shape))
    values = {"beta": mean, "is_marker": is_marker, "difference": difference, "p_value": p_value, "q_value": q_value}
    keys = {"probe_id": source.features["probe_id"].take(probe), "cell_type": pa.array(names).take(type_indices)}
    return keys | {name: value[cells] for name, value in values.items()}


@table_function("cell types", "cell_type VARCHAR, correlation DOUBLE, rmse DOUBLE, bias DOUBLE, n_mixtures BIGINT")
def validate_cell_reference(
    reference: pa.Table = rows(),
    factor: str = "cell_type",
    *,
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("methylation"),
    method: DeconvolutionMethod = "rpc",
    n_mixtures: Annotated[int, Range(3, 100_000)] = 100,
    min_present: Probability = 0.5,
    seed: int = 0,
) -> Columns:
    """How well a reference recovers known fractions from in-silico mixtures. One row per cell type of the reference.

    Each mixture takes one purified sample of each cell type, in uniformly random proportions. Use samples that did
    not build the reference. `bias` is the mean of estimated minus true fractions. A cell type with no purified
    sample has a true fraction of 0, and no correlation.

    Arguments:
        reference: as in `cell_fractions()`
        factor: the sheet's column that names each sample's cell type, as the reference spells it
        method: as in `cell_fractions()`
        n_mixtures: the number of mixtures
        min_present: as in `cell_fractions()`

    Paper: Gao et al. 2018

    Example:
        FROM validate_cell_reference('cell_reference', 'cell_type', source := 'purified');
    """
    cell_reference = CellReference.from_table(reference)
    source, names, cell_type = _select_purified_samples(sheet, source, factor)
    reference_types = [normalise_level(name) for name in cell_reference.cell_types]
    if unknown := [name for name in names if normalise_level(name) not in reference_types]:
        raise EpiduckError(
            f"The reference has no cell type {format_list(unknown)}. "
            f"Its cell types are: {format_list(cell_reference.cell_types, 20)}."
        )
    pure, rng = cell_reference.load_betas(source), np.random.default_rng(seed % 2**64)
    truth, mixtures = np.zeros((len(reference_types), n_mixtures)), np.zeros((n_mixtures, pure.shape[1]))
    for type_index, proportions in enumerate(rng.dirichlet(np.ones(len(names)), n_mixtures).T):
        truth[reference_types.index(normalise_level(names[type_index]))] = proportions
        mixtures += proportions[:, None] * pure[rng.choice(np.flatnonzero(cell_type == type_index), n_mixtures)]
    estimated, reason = cell_reference.estimate_fractions(mixtures, method, min_present)
    if reason.all():
        raise EpiduckError(f"{source.name} has too few of the reference's probes to estimate any mixture.")
    estimated, truth = estimated[reason == 0].T, truth[:, reason == 0]
    offsets = np.arange(len(truth) + 1) * truth.shape[1]
    return {
        "cell_type": cell_reference.cell_types,
        "correlation": compute_pearson(estimated.flatten(), truth.flatten(), offsets).correlation,
        "rmse": np.sqrt(np.mean((estimated - truth) ** 2, axis=1)),
        "bias": np.mean(estimated - truth, axis=1),
        "n_mixtures": truth.shape[1],
    }


@table_function(
    "cell types",
    "cell_type VARCHAR, n_selected BIGINT, n_selected_markers BIGINT, n_other BIGINT, n_other_markers BIGINT, "
    "median_abs_t_selected DOUBLE, median_abs_t_other DOUBLE, p_less DOUBLE, p_greater DOUBLE, note VARCHAR",
)
def cell_marker_check(
    selected: pa.Table = rows(columns=("probe_id",)),
    fractions: pa.Table = rows(columns=("sample_id", "cell_type", "fraction")),
    factor: str = "tissue",
    level: str = "normal",
    *,
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("methylation"),
    max_q: Probability = 0.05,
) -> Columns:
    """Whether selected probes only reflect cell-type composition. One row per cell type.

    Every probe is correlated with the cell type's fraction over one group of samples, and is a marker if that is
    significant. A rank-sum test compares |t| of the selected probes with that of all others: a small `p_less` says
    that they are less correlated with it than others, as the paper finds, and a small `p_greater` is a warning.

    Arguments:
        selected: a table of the probes to check, such as `field_defects`
        fractions: a result of `cell_fractions()`
        factor: a column of the sheet
        level: its value for the samples to correlate over
        max_q: a probe is a marker if its BH-adjusted p-value is below this

    Paper: Gao et al. 2018

    Example:
        WITH fractions AS (FROM cell_fractions('cell_reference')) FROM cell_marker_check('field_defects', 'fractions');
    """
    source = select_cohort(sheet, source, factor, level).select_samples(source)
    is_selected = np.zeros(source.shape[0], bool)
    is_selected[match_features(get_column(selected, "probe_id", "selected"), source.features["probe_id"])[1]] = True
    names, type_fractions = pivot_fractions(fractions, source.samples)

    def correlate_block(_: slice, beta: np.ndarray) -> np.ndarray:
        offsets = np.arange(len(beta) + 1) * beta.shape[1]
        correlations = (compute_pearson(beta.reshape(-1), fraction, offsets) for fraction in type_fractions)
        return np.stack([(np.abs(correlation.statistic), correlation.p_value) for correlation in correlations]).T

    abs_t_by_type, p_values = source.apply(correlate_block, "beta", label="Correlating with cell fractions").transpose(
        1, 2, 0
    )
    result_rows, order = [], np.argsort(is_selected, kind="stable")
    for name, abs_t, p_value in zip(names, abs_t_by_type, p_values, strict=True):
        row: dict[str, object] = {"cell_type": name}
        is_marker, tested = adjust_p_values(p_value) < max_q, ~np.isnan(abs_t)
        for group, members in (("selected", tested & is_selected), ("other", tested & ~is_selected)):
            row |= {f"n_{group}": members.sum(), f"n_{group}_markers": is_marker[members].sum()}
            row[f"median_abs_t_{group}"] = np.median(abs_t[members]) if members.any() else np.nan
        ranks = compute_rank_moments(as_grouped_runs(abs_t[None, order], is_selected[order]))
        row |= {f"p_{side}": run_rank_sum_test(ranks, side).p_value[0] for side in ("less", "greater")}
        untested = "no selected probe can be tested" if tested.any() else "the fraction is constant or missing"
        result_rows.append(row | {"note": None if row["n_selected"] else untested})
    return {name: [row[name] for row in result_rows] for name in result_rows[0]}


def _select_purified_samples(sheet: pa.Table, source: Matrix, factor: str) -> tuple[Matrix, list[str], Ints]:
    """The samples that have a cell type, the types' names, and each sample's type."""
    labelled = sheet.filter(get_column(sheet, factor).is_valid())
    if not len(labelled):
        raise EpiduckError(f"No sample has a value for {factor}. Name the sheet's column of cell types.")
    cohort = select_cohort(labelled, source)
    labels = [str(label) for label in get_column(cohort.sheet, factor).to_pylist()]
    _, first, cell_type = np.unique(
        [normalise_level(label) for label in labels], return_index=True, return_inverse=True
    )
    if len(first) < 2:
        raise EpiduckError(f"Every sample has {factor} = {labels[0]!r}. At least two cell types are needed.")
    return cohort.select_samples(source), [labels[index].strip() for index in first], cell_type.astype(np.int64)

"""Finding field defects with iEVORA, and counting the probes selected under permuted labels."""

from typing import Annotated, Literal

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Bools, Columns, Floats, Ints, decode_notes
from epiduck.genomics.context import record_decision
from epiduck.genomics.design import Comparison, select_comparison
from epiduck.genomics.matrix import Matrix
from epiduck.udfs.core import Probability, Range, matrix, rows, table_function
lazy from epiduck.udfs.features.probe_ranking import sort_probes
lazy from epiduck.udfs.field_defects.adjustment import AdjustedComparison
lazy from epiduck.udfs.field_defects.ievora import (
    STATISTICS,
    compare_with_permutations,
    compute_statistics,
    screen_labellings,
)
lazy from epiduck.udfs.stats.adjustment import adjust_p_values
lazy from epiduck.udfs.stats.resampling.folds import permute_labels

_NOTES = (None, "fewer than 2 values in a group", "constant in a group")
_DEFECT_NOTES = (None, "explained by cell composition", "permuted labels select as many probes")
# Outliers of one sample make many probes fail together, so the count itself must be this significant.
_MAX_P_COUNT = 0.01


@table_function(
    "field defects",
    "probe_id VARCHAR, t DOUBLE, p_t DOUBLE, p_variance DOUBLE, q_variance DOUBLE, log2_var_ratio DOUBLE, "
    "rank BIGINT, bartlett DOUBLE, n_case INTEGER, n_control INTEGER, mean_case DOUBLE, mean_control DOUBLE, "
    "var_case DOUBLE, var_control DOUBLE, note VARCHAR",
)
def ievora(
    factor: str,
    case_level: str,
    control_level: str,
    *,
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("methylation"),
    max_q_variance: Probability = 0.001,
    max_p_t: Probability = 0.05,
    adjustment: Literal["bh", "storey"] = "bh",
) -> Columns:
    """Probes whose β is more or less variable in cases, ranked by their difference in mean. One row per probe.

    A probe is selected, and has a `rank`, if it passes Bartlett's test and then Welch's t test. `t` and
    `log2_var_ratio` are cases against controls. Missing values are dropped probe by probe.

    Bartlett's test reacts to outliers, which is what finds rare defects, so `q_variance` is not a false discovery
    rate on real β values. `find_field_defects()` says which selected probes exceed chance, and
    `differential_variance()` has calibrated q-values.

    Arguments:
        max_q_variance: Bartlett's adjusted p-value must be below this
        max_p_t: Welch's unadjusted p-value must be below this
        adjustment: 'storey' gives the q-values of the original program

    Paper: Gao et al. 2018

    Example:
        FROM ievora('tissue', 'adjacent', 'normal') WHERE rank <= 5 ORDER BY rank;
    """
    groups = _select_independent_samples(sheet, source, factor, case_level, control_level)
    statistic_by_name, selected = _run_ievora(
        groups.select_samples(source), groups.is_case, max_q_variance, max_p_t, adjustment
    )
    q_variance, rank = statistic_by_name["q_variance"], np.zeros(source.shape[0], np.int64)
    rank[selected] = np.arange(1, len(selected) + 1)
    reason = np.where(
        np.minimum(statistic_by_name["n_case"], statistic_by_name["n_control"]) < 2, 1, 2 * np.isnan(q_variance)
    )
    columns = {"rank": pa.array(rank, mask=rank == 0), "note": decode_notes(reason, _NOTES)}
    counts = {name: statistic_by_name[name].astype(np.int32) for name in ("n_case", "n_control")}
    return {**source.keys, **statistic_by_name, **counts, **columns}


@table_function(
    "field defects",
    "step VARCHAR, observed BIGINT, expected DOUBLE, expected_low BIGINT, expected_high BIGINT, "
    "estimated_fdr DOUBLE, p_value DOUBLE",
)
def ievora_shuffled(
    factor: str,
    case_level: str,
    control_level: str,
    *,
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("methylation"),
    max_q_variance: Probability = 0.001,
    max_p_t: Probability = 0.05,
    n_permutations: Annotated[int, Range(1, 1000)] = 100,
    seed: int = 0,
) -> Columns:
    """How many probes iEVORA selects, beside how many it selects under shuffled labels. One row per step.

    The steps are 'variable' (passing Bartlett's test, adjusted by BH), 'selected' (also passing the t test) and
    'hypervariable' (also more variable in cases: the field defects). `expected` is the mean count over the
    shuffles, of which 95% lie from `expected_low` to `expected_high`. `estimated_fdr` is expected over observed;
    it is biased up, because true defects are outliers under shuffled labels too. `p_value` is the probability of
    a count as large as the observed one.

    Arguments:
        max_q_variance: as in `ievora()`
        max_p_t: as in `ievora()`
        n_permutations: the number of shuffles

    Example:
        FROM ievora_shuffled('tissue', 'adjacent', 'normal', n_permutations := 20);
    """
    groups = _select_independent_samples(sheet, source, factor, case_level, control_level)
    is_case = np.vstack([groups.is_case, permute_labels(groups.is_case, groups.units, n_permutations, seed)])
    counts = []
    for variable in screen_labellings(groups.select_samples(source), is_case, max_q_variance):
        selected = variable.p_t < max_p_t
        counts.append([len(selected), selected.sum(), (selected & variable.hypervariable).sum()])
    observed, shuffled = np.array(counts[0]), np.array(counts[1:])
    expected = shuffled.mean(axis=0)
    return {
        "step": ["variable", "selected", "hypervariable"],
        "observed": observed,
        "expected": expected,
        "expected_low": np.quantile(shuffled, 0.025, axis=0, method="lower"),
        "expected_high": np.quantile(shuffled, 0.975, axis=0, method="higher"),
        "estimated_fdr": np.minimum(expected / np.where(observed, observed, np.nan), 1),
        "p_value": ((shuffled >= observed).sum(axis=0) + 1) / (n_permutations + 1),
    }


@table_function(
    "field defects",
    "probe_id VARCHAR, rank BIGINT, t DOUBLE, p_t DOUBLE, p_variance DOUBLE, q_variance DOUBLE, log2_var_ratio DOUBLE, "
    "mean_control DOUBLE, mean_case DOUBLE, q_value DOUBLE, p_count DOUBLE, is_defect BOOLEAN, note VARCHAR",
)
def find_field_defects(
    factor: str,
    case_level: str,
    control_level: str,
    *,
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("methylation"),
    fractions: pa.Table | None = rows(None, columns=("sample_id", "cell_type", "fraction")),
    method: Literal["permutation", "paper"] = "permutation",
    max_q: Probability = 0.05,
    max_q_variance: Probability = 0.001,
    max_p_t: Probability = 0.05,
    n_permutations: Annotated[int, Range(100, 10_000)] = 100,
    seed: int = 0,
) -> Columns:
    """Which of iEVORA's probes are field defects. One row per selected probe that is more variable in cases.

    Each sample's shift in background β is removed first. A probe is no defect if cell composition explains it. The
    rest are compared with permuted labels: `q_value` is the false discovery rate of the list down to a probe, and
    `p_count` the probability of so long a list. The longest list with `q_value` at most `max_q` and `p_count` at
    most 0.01 has `is_defect`.

    Arguments:
        fractions: a result of `cell_fractions()`. The controls' principal components are used with or without it
        method: 'paper' adjusts nothing, and calls every row a defect
        max_q: the false discovery rate
        max_q_variance: as in `ievora()`
        max_p_t: as in `ievora()`
        n_permutations: the number of permutations

    Paper: Gao et al. 2018

    Example:
        WITH fractions AS (FROM cell_fractions('cell_reference'))
        SELECT note, count(*) FROM find_field_defects('tissue', 'adjacent', 'normal', fractions := 'fractions')
        GROUP BY note;
    """
    groups = _select_independent_samples(sheet, source, factor, case_level, control_level)
    comparison = AdjustedComparison.from_comparison(groups, source, fractions, adjust=method != "paper")
    statistic_by_name, selected = _run_ievora(comparison.source, groups.is_case, max_q_variance, max_p_t, "bh")
    is_hypervariable = statistic_by_name["log2_var_ratio"][selected] > 0
    selected, all_samples = selected[is_hypervariable], np.ones(len(groups.samples), bool)
    [is_explained] = comparison.find_composition_effects([selected], [all_samples], max_q_variance, max_p_t)
    q_value, p_count = np.full((2, len(selected)), np.nan)
    reason, tested = is_explained.astype(np.int64), selected[~is_explained]
    if method != "paper" and len(tested):
        labels = permute_labels(groups.is_case, groups.units, n_permutations, seed)
        q_value[~is_explained], p_count[~is_explained] = compare_with_permutations(
            comparison.source, tested, statistic_by_name["p_t"][tested], labels, max_q_variance, seed
        )
        last = np.flatnonzero((q_value <= max_q) & (p_count <= _MAX_P_COUNT)).max(initial=-1)
        reason[~is_explained & (np.arange(len(selected)) > last)] = 2
    if reason.any():
        record_decision(
            f"Of {len(reason):,} hypervariable probes, cell composition explains {is_explained.sum():,}, "
            f"and {(reason == 2).sum():,} do not exceed chance."
        )
    return {
        **{name: values[selected] for name, values in statistic_by_name.items()},
        "probe_id": source.features["probe_id"].take(selected),
        "rank": np.flatnonzero(is_hypervariable) + 1,
        "q_value": q_value,
        "p_count": p_count,
        "is_defect": reason == 0,
        "note": decode_notes(reason, _DEFECT_NOTES),
    }


def _select_independent_samples(
    sheet: pa.Table, source: Matrix, factor: str, case_level: str, control_level: str
) -> Comparison:
    groups = select_comparison(sheet, source, factor, case_level, control_level)
    return groups.select_independent(groups.is_case)


def _run_ievora(
    source: Matrix, is_case: Bools, max_q_variance: float, max_p_t: float, adjustment: Literal["bh", "storey"]
) -> tuple[dict[str, Floats], Ints]:
    """Every probe's statistics, and the rows of the selected probes in order of rank."""
    stacked = np.empty((len(STATISTICS), source.shape[0]))
    for batch, block in source.map(
        lambda batch, beta: (batch, compute_statistics(beta, is_case)), "beta", label="iEVORA"
    ):
        stacked[:, batch] = block
    statistic_by_name = dict(zip(STATISTICS, stacked, strict=True))
    statistic_by_name["q_variance"] = adjust_p_values(statistic_by_name["p_variance"], adjustment)
    selected = np.flatnonzero((statistic_by_name["q_variance"] < max_q_variance) & (statistic_by_name["p_t"] < max_p_t))
    return statistic_by_name, sort_probes(source, selected, statistic_by_name["p_t"][selected])

"""Comparison of cases with controls at every feature of a matrix of any assay."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Floats
from epiduck.common.messages import EpiduckError
from epiduck.genomics.design import Comparison
from epiduck.udfs.features.feature_values import FeatureStatistics, FeatureValues
from epiduck.udfs.features.pairs import SamplePairs, select_paired_subjects
from epiduck.udfs.features.scaled_matrix import ScaledMatrix
from epiduck.udfs.stats.adjustment import Adjustment
from epiduck.udfs.stats.hypothesis import ranks
from epiduck.udfs.stats.moments import (
    Moments,
    as_grouped_runs,
    compute_group_moments,
    ignore_float_errors,
    run_one_sample_test,
    run_student_test,
    run_welch_test,
)
from epiduck.udfs.stats.resampling.folds import LabelPermutations
from epiduck.udfs.stats.resampling.permutation import run_welch_permutation_test
from epiduck.udfs.stats.result_notes import build_two_group_notes
lazy from epiduck.udfs.features.linear_models import ModelTerm, choose_method, fit_term

MODEL_TESTS = (None, "moderated_t", "beta_binomial")
_PAIRED_TEST_BY_TEST = {"welch": "paired_t", "student": "paired_t", "rank_sum": "signed_rank"}


@ignore_float_errors
def compare_groups(
    data: ScaledMatrix,
    groups: Comparison,
    test: str | None,
    method: str | None,
    paired: bool | None,
    adjustment: Adjustment,
    n_permutations: int,
    seed: int,
) -> dict[str, Any]:
    """Return the feature keys and the columns `DIFFERENTIAL_COLUMNS`, and for methylation `delta_beta`."""
    _validate_options(test, method, paired, groups.covariates)
    paired = test in _PAIRED_TEST_BY_TEST.values() or paired
    if paired:
        groups = select_paired_subjects(groups)
    if test in MODEL_TESTS:
        method = choose_method(data, {"moderated_t": method or "mixed", None: method}.get(test, test))
        columns = _fit_model(data, groups, method, paired, adjustment)
    else:
        assert test
        groups = groups.select_independent(groups.is_case, relatives=not paired)
        groups = groups.take(np.argsort(groups.is_case, kind="stable"))
        test = _PAIRED_TEST_BY_TEST.get(test, test) if paired else test
        columns = _run_test(data, groups, test, adjustment, n_permutations, seed)
    (n_controls, n_cases), (control_mean, case_mean) = columns["group_n"].T, columns["group_mean"].T
    control_beta, case_beta = columns.get("beta_mean", columns["group_mean"]).T
    return columns | {
        "difference": columns.get("estimate", case_mean - control_mean),
        "delta_beta": case_beta - control_beta,
        "case_mean": case_mean,
        "control_mean": control_mean,
        "n_cases": n_cases.astype(np.int32),
        "n_controls": n_controls.astype(np.int32),
    }


def _validate_options(test: str | None, method: str | None, paired: bool | None, covariates: Sequence[str]) -> None:
    if test not in MODEL_TESTS and (covariates or method):
        argument = "covariates" if covariates else "method"
        raise EpiduckError(f"test := '{test}' takes no {argument}. Use test := 'moderated_t'.")
    if test == "permutation" and paired is not None:
        raise EpiduckError("test := 'permutation' always permutes within pairs; omit paired.")
    if test in _PAIRED_TEST_BY_TEST.values() and paired is False:
        raise EpiduckError(f"test := '{test}' is a paired test; omit paired := false, or choose another test.")


def _compute_moments(block: Floats, groups: Comparison, pairs: SamplePairs | None) -> Moments:
    return pairs.compute_differences(block)[1] if pairs else compute_group_moments(block, groups.is_case)


def _name_moments(moments: Moments) -> FeatureStatistics:
    return {f"group_{name}": values for name, values in moments._asdict().items()}


def _get_moments(columns: FeatureStatistics) -> Moments:
    return Moments(*(columns[f"group_{name}"] for name in Moments._fields))


def _create_beta_summary(data: ScaledMatrix, groups: Comparison, pairs: SamplePairs | None) -> Any:
    return (lambda beta: {"beta_mean": _compute_moments(beta, groups, pairs).mean}) if data.scale == "m" else None


def _fit_model(
    data: ScaledMatrix, groups: Comparison, method: str, paired: bool | None, adjustment: Adjustment
) -> dict[str, Any]:
    term = ModelTerm.from_covariates(groups, groups.is_case.astype(np.float64), groups.covariates)
    if paired:
        term = replace(term, pairs=SamplePairs.from_subjects(term.subjects, groups.is_case))
    elif paired is False:
        term = replace(term, subjects=np.unique(2 * term.subjects + groups.is_case, return_inverse=True)[1])
    pairs = term.pairs or (term.find_complete_pairs() if method == "mixed" else None)
    columns = fit_term(
        data,
        term,
        method,
        adjustment,
        lambda block: _name_moments(_compute_moments(block, groups, pairs)),
        _create_beta_summary(data, groups, pairs),
    )
    # Where a feature has values, the groups' sizes give the more specific reason.
    note = build_two_group_notes(columns["p_value"], _get_moments(columns), "", bool(pairs)).cast(pa.string())
    is_specific = pc.and_(pc.not_equal(note, ""), columns["total_n"] > 0)
    return columns | {"note": pc.if_else(is_specific, note, columns["note"])}


def _run_test(
    data: ScaledMatrix, groups: Comparison, test: str, adjustment: Adjustment, n_permutations: int, seed: int
) -> dict[str, Any]:
    """Run a test of independent samples or pairs. The controls of `groups` precede its cases."""
    is_paired = test in _PAIRED_TEST_BY_TEST.values()
    pairs = SamplePairs.from_subjects(groups.subjects, groups.is_case) if is_paired else None
    permutations = (
        LabelPermutations(groups.is_case, groups.units, n_permutations, seed) if test == "permutation" else None
    )

    @ignore_float_errors
    def test_block(_: slice, block: Floats, weights: Floats | None) -> FeatureStatistics:
        block, moments = pairs.compute_differences(block) if pairs else (block, _compute_moments(block, groups, None))
        statistics = _name_moments(moments)
        result: Any
        if test == "rank_sum":
            result = ranks.run_rank_sum_test(ranks.compute_rank_moments(as_grouped_runs(block, groups.is_case)))
        elif test == "signed_rank":
            result = ranks.run_signed_rank_test(block.reshape(-1), np.arange(len(block) + 1) * block.shape[1])
        elif test == "paired_t":
            differences = compute_group_moments(block, np.zeros(block.shape[1], np.int64))
            return statistics | run_one_sample_test(differences)._asdict()
        elif permutations:
            statistic, p_value, _count = run_welch_permutation_test(block, permutations)
            return statistics | {"statistic": statistic, "p_value": p_value}
        else:
            return statistics | (run_welch_test if test == "welch" else run_student_test)(moments)._asdict()
        return statistics | {"statistic": result.statistic, "p_value": result.p_value}

    values = FeatureValues.from_cohort(data, groups, int(np.bincount(groups.is_case).min()))
    columns = values.map(test_block, _create_beta_summary(data, groups, pairs))
    note = build_two_group_notes(columns["p_value"], _get_moments(columns), paired=is_paired)
    return values.build_result({"df": None, **columns, "note": note}, adjustment)

"""The test of one term of a linear model at every feature of an assay, on the study design."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Floats, Ints
from epiduck.common.messages import EpiduckError, format_list
from epiduck.genomics.context import record_decision
from epiduck.genomics.design import Cohort, select_design
from epiduck.udfs.core.seeds import derive_seeds
from epiduck.udfs.features.feature_values import FeatureStatistics, FeatureValues
from epiduck.udfs.features.pairs import SamplePairs
from epiduck.udfs.features.scaled_matrix import LOG2, ScaledMatrix
from epiduck.udfs.stats import result_notes
from epiduck.udfs.stats.adjustment import Adjustment
from epiduck.udfs.stats.moments import compute_group_moments, ignore_float_errors
from epiduck.udfs.stats.regression.least_squares import CorrelatedBlock, ModelBasis
from epiduck.udfs.stats.regression.mixed_model import MixedModel, TermFits
from epiduck.udfs.stats.regression.unequal_variances import VarianceStructure
lazy from epiduck.genomics.formulas import ModelFormula
lazy from epiduck.udfs.stats.bisulfite.beta_binomial import fit_beta_binomial

type BlockSummary = Callable[[Floats], FeatureStatistics]

# The priors of the variance parameters are estimated from this many features.
_PRIOR_FEATURE_COUNT = 2048
# The candidate covariances of a family's samples: the weights of the subject, the kinship and the shared environment.
_FAMILY_WEIGHTS = ((0, 1, 0), (0, 0.5, 0.5), (0, 0, 1))
_REPEATED_FAMILY_WEIGHTS = ((1, 0, 0), (0.7, 0.3, 0), (0.5, 0, 0.5))
_NOT_ESTIMABLE = "the covariates explain the term, or values do not vary"


@dataclass(frozen=True)
class ModelTerm:
    """A tested term in its model. Each array has one row per sample of `cohort`."""

    cohort: Cohort
    tested: Floats
    # The model's other columns, and those of them that belong to the factors of a tested interaction.
    adjusted: Floats
    contained: Floats
    basis: ModelBasis
    # Samples with equal `subjects` are correlated. With `pairs`, the model is fitted to their differences instead.
    subjects: Ints
    pairs: SamplePairs | None = None

    @classmethod
    def from_columns(cls, cohort: Cohort, tested: Floats, adjusted: Floats, contained: Floats | None = None) -> Self:
        tested = np.asarray(tested, np.float64).reshape(len(adjusted), -1)
        basis = ModelBasis.from_columns(adjusted, tested)
        _validate_basis(basis, cohort)
        return cls(cohort, tested, adjusted, tested[:, :0] if contained is None else contained, basis, cohort.subjects)

    @classmethod
    def from_covariates(cls, cohort: Cohort, tested: Floats, covariates: Sequence[str] = ()) -> Self:
        columns = cohort.build_covariates(covariates)[1]
        return cls.from_columns(cohort, tested, np.column_stack([np.ones(len(columns)), columns - columns[0]]))

    @property
    def min_group_size(self) -> float:
        """The size of the term's smallest group, or for a trait the inverse of its largest leverage."""
        columns = np.column_stack([np.ones(len(self.tested)), self.contained])
        return float(1 / ModelBasis.from_columns(columns, self.tested).leverage.max())

    def build_paired_basis(self, pairs: SamplePairs) -> ModelBasis:
        """The model of the differences, which equals that with a fixed effect for each subject."""
        adjusted, tested = (pairs.compute_differences(x.T.copy())[0].T for x in (self.adjusted, self.tested))
        return ModelBasis.from_columns(adjusted, tested)

    def find_complete_pairs(self) -> SamplePairs | None:
        """The pairs, if each subject has one sample at each of the term's two values and they suffice to test it."""
        is_case = self.tested[:, 0] == self.tested[:, 0].max()
        if self.tested.shape[1] > 1 or len(np.unique(self.tested)) != 2 or (np.bincount(self.subjects) != 2).any():
            return None
        if (np.bincount(self.subjects, is_case) != 1).any():
            return None
        pairs = SamplePairs.from_subjects(self.subjects, is_case)
        basis = self.build_paired_basis(pairs)
        return pairs if basis.tested_count and basis.residual_df else None

    def build_covariances(self) -> list[list[CorrelatedBlock]]:
        """The candidate covariances of the random effect. There is none if the samples are independent."""
        subjects, kinship = self.subjects, self.cohort.kinship
        clusters = subjects if kinship is None else self.cohort.units
        # A fixed effect for each cluster, as in '~ subject_id + tissue', leaves nothing for a random one.
        cluster_effect = np.random.default_rng(0).normal(size=(clusters.max() + 1, 1))[clusters]
        if np.bincount(clusters).max() == 1 or not ModelBasis.from_columns(self.adjusted, cluster_effect).tested_count:
            return []
        sizes = np.bincount(clusters)[clusters]
        order = np.lexsort((clusters, sizes))
        members = [order[sizes[order] == size].reshape(-1, size) for size in np.unique(sizes)]
        if kinship is None:
            return [[CorrelatedBlock(samples, np.ones((*samples.shape, samples.shape[1]))) for samples in members]]

        def build_block(samples: Ints, weights: tuple[float, float, float]) -> CorrelatedBlock:
            rows, columns = samples[:, :, None], samples[:, None, :]
            is_same_subject = subjects[rows] == subjects[columns]
            covariance = weights[0] * is_same_subject + weights[1] * kinship[rows, columns] + weights[2]
            return CorrelatedBlock(samples, covariance)

        candidates = _FAMILY_WEIGHTS + _REPEATED_FAMILY_WEIGHTS * bool(np.bincount(subjects).max() > 1)
        return [[build_block(samples, weights) for samples in members] for weights in candidates]


def _validate_basis(basis: ModelBasis, cohort: Cohort) -> None:
    name = format_list(cohort.tested)
    if not basis.tested_count:
        if not cohort.covariates:
            raise EpiduckError(f"{name} has only one value among the {len(cohort.samples):,} samples used.")
        raise EpiduckError(
            f"covariates ({format_list(cohort.covariates)}) are collinear with factor {name}; remove them."
        )
    if not basis.residual_df:
        raise EpiduckError("There are too few samples to estimate a variance. Add samples, or use fewer covariates.")


def choose_method(data: ScaledMatrix, method: str | None) -> str:
    """`method`, or by default the beta-binomial test where every sample has read depths, and else the mixed model."""
    has_depth = data.scale == "m" and data.matrix.is_stored("depth")
    if method == "beta_binomial" and not has_depth:
        raise EpiduckError(
            f"The beta-binomial test needs methylation with a depth for every sample, on the scale 'm'. "
            f"{data.matrix.name} has none, or the scale is {data.scale!r}."
        )
    return method or ("beta_binomial" if has_depth else "mixed")


@ignore_float_errors
def fit_term(
    data: ScaledMatrix,
    term: ModelTerm,
    method: str,
    adjustment: Adjustment = "bh",
    summarise_values: BlockSummary | None = None,
    summarise_beta: BlockSummary | None = None,
) -> dict[str, Any]:
    """Return the keys, the columns `LINEAR_MODEL_COLUMNS` except `term`, and the results of the two summaries."""
    is_weighted = method in ("mixed", "limma")
    values = FeatureValues.from_cohort(data, term.cohort, term.min_group_size, term.basis if is_weighted else None)
    pairs = term.pairs or (term.find_complete_pairs() if method == "mixed" else None)
    basis = term.build_paired_basis(pairs) if pairs else term.basis
    _validate_basis(basis, term.cohort)
    covariances, structure = [], None
    if method == "mixed" and not pairs:
        covariances, structure = term.build_covariances(), VarianceStructure.from_term(term.contained, term.tested)
    # Features are chosen and summed in the order of their keys' hashes, so the order of the rows has no effect.
    hashes = derive_seeds(values.source.features, 0) if covariances or structure else np.empty(0, np.uint64)
    is_chosen = _choose_features(hashes, values)
    model, one_group = MixedModel.from_basis(basis), np.zeros(len(term.tested), np.int64)

    def fit_block(_: slice, block: Floats, weights: Floats | None) -> FeatureStatistics:
        if pairs:
            block, weights = (
                pairs.compute_differences(block)[0],
                weights if weights is None else pairs.combine_weights(weights),
            )
        return model.fit_block(block, weights)._asdict()

    def summarise_block(rows: slice, block: Floats, weights: Floats | None) -> FeatureStatistics:
        moments = compute_group_moments(block, one_group)
        results = {"total_n": moments.n[:, 0], "total_mean": moments.mean[:, 0]}
        if len(hashes):
            results["chosen_values"] = block[is_chosen[rows]]
            results["chosen_weights"] = (block[:, :0] if weights is None else weights)[is_chosen[rows]]
        if method != "beta_binomial":
            results |= fit_block(rows, block, weights)
        return results | (summarise_values(block) if summarise_values else {})

    columns: dict[str, Any] = values.map(summarise_block, summarise_beta)
    if method == "beta_binomial":
        return values.build_result(columns | _fit_read_counts(values, term), adjustment)
    fits = TermFits(*(columns.pop(name) for name in TermFits._fields))
    if len(hashes):
        order = np.argsort(hashes[is_chosen])
        order = order[(fits.squares[is_chosen][order] > 0) & (fits.df[is_chosen][order] > 1)]
        chosen_values, chosen_weights = columns.pop("chosen_values")[order], columns.pop("chosen_weights")[order]
        model = MixedModel.from_features(
            basis, chosen_values, chosen_weights if values.voom else None, covariances, structure
        )
        if not model.is_ordinary:
            fits = TermFits(**values.map(fit_block))
    _record_model(model, term, pairs)
    has_trend = data.scale == LOG2 if data.trend is None else data.trend
    columns |= model.compute_tests(fits, columns["total_mean"] if has_trend else None, moderate=method != "ols")
    causes = {
        result_notes.INFINITE: np.isnan(fits.squares),
        result_notes.TOO_FEW: fits.df == 0,
        result_notes.CONSTANT: (fits.squares == 0) & (fits.tested_rank > 0),
    }
    note = result_notes.explain_missing_p(columns["p_value"], causes, _NOT_ESTIMABLE)
    return values.build_result(columns | {"n": columns["total_n"].astype(np.int32), "note": note}, adjustment)


def _choose_features(hashes: Any, values: FeatureValues) -> Any:
    """A mask of the tested features with the smallest hashes."""
    candidates = hashes if values.is_tested is None or not len(hashes) else hashes[values.is_tested]
    if len(candidates) <= _PRIOR_FEATURE_COUNT:
        return np.ones(len(hashes), bool)
    return hashes < np.partition(candidates, _PRIOR_FEATURE_COUNT)[_PRIOR_FEATURE_COUNT]


def _fit_read_counts(values: FeatureValues, term: ModelTerm) -> dict[str, Any]:
    cells = np.unique(np.hstack([term.contained, term.tested]), axis=0, return_inverse=True)[1]
    is_factor = cells.max() <= term.contained.shape[1] + term.tested.shape[1]
    clusters = term.subjects if term.cohort.kinship is None else term.cohort.units
    fit = fit_beta_binomial(values.source, term.adjusted, term.tested, clusters, cells if is_factor else None)
    record_decision("The beta-binomial test uses the read depths.")
    std_error, term_df = np.abs(fit.estimate / fit.statistic), term.basis.tested_count + 0 * fit.p_value
    return fit._asdict() | {"std_error": std_error, "df": None, "term_df": term_df, "n": fit.n_samples}


def _record_model(model: MixedModel, term: ModelTerm, pairs: SamplePairs | None) -> None:
    if pairs and not term.pairs:
        record_decision("Every subject is in both groups, so a paired test is used.")
    if model.correlation:
        unit = "Repeated samples have a random effect for the subject."
        record_decision(unit if term.cohort.kinship is None else "Related samples have a random effect for kinship.")
    if model.variance_ratios:
        record_decision(f"The variance may differ with {format_list(term.cohort.tested)}.")
    if model.tail_correction:
        record_decision("The test allows for outliers in the samples with most leverage.")


def fit_formula(
    data: ScaledMatrix, sheet: pa.Table, text: str, term: str | None, method: str | None, adjustment: Adjustment
) -> dict[str, Any]:
    """Return the keys and the columns `LINEAR_MODEL_COLUMNS`."""
    formula = ModelFormula.parse(text)
    label = formula.find_term(term)
    cohort = select_design(sheet, data.matrix, formula.get_term_variables(label), formula.variables)
    matrix = formula.build_matrix(cohort.sheet, tested=[label])
    factors, columns = set(formula.factors_by_term[label]), matrix.columns_by_term
    contained = [i for other in formula.terms if set(formula.factors_by_term[other]) < factors for i in columns[other]]
    tested, adjusted = matrix.values[:, columns[label]], np.delete(matrix.values, columns[label], axis=1)
    model_term = ModelTerm.from_columns(cohort, tested, adjusted, matrix.values[:, contained])
    coefficient = matrix.names[columns[label][0]] if len(columns[label]) == 1 else None
    result = fit_term(data, model_term, choose_method(data, method), adjustment)
    return result | {"term": label, "coefficient": coefficient}

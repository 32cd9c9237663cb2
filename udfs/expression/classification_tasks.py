"""Building classification tasks from a sheet and an assay, and converting their predictions to rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from scipy.special import expit

from epiduck.common.arrays import Bools, Columns, Floats
from epiduck.common.messages import EpiduckError, notify
from epiduck.genomics.design import Comparison, select_comparison
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.scales import get_expression_scale
from epiduck.genomics.sheets import get_column, match_level, normalise_level
from epiduck.udfs.features.log_transform import create_log_transform, load_sorted_genes
from epiduck.udfs.models.fold_checks import get_min_training_class_size
from epiduck.udfs.models.nested_svm import NestedSvm, StandardisedMatrix, SvmPredictions, validate_problem_size
from epiduck.udfs.stats.resampling.folds import assign_stratified_folds, assign_subject_folds

# A sample needs this fraction of the median sample's genes, and a gene this fraction of the samples.
MIN_GENE_FRACTION, MIN_SAMPLE_FRACTION = 0.5, 0.8


@dataclass(frozen=True)
class SvmSearchOptions:
    """Options for model selection and cross-validation."""

    rerank: bool = True
    step: int = 10
    max_genes: int = 200
    cost: float = 1.0
    folds: int | None = None
    seed: int = 0


@dataclass(frozen=True)
class ClassificationTask:
    """Cases and controls, with their log expression (genes by samples)."""

    groups: Comparison
    genes: Sequence[str]
    values: Floats
    search: SvmSearchOptions
    case_level: str
    stratum: str | None = None
    # If set, the reason that these samples get rows but no predictions.
    exclusion_reason: str | None = None

    @cached_property
    def is_measured(self) -> Bools:
        n_present = np.count_nonzero(~np.isnan(self.values), axis=0)
        return np.asarray(n_present >= max(MIN_GENE_FRACTION * np.median(n_present), 1))

    @cached_property
    def training(self) -> Comparison:
        return self.groups.take(self.is_measured)

    @cached_property
    def is_usable_gene(self) -> Bools:
        """A mask of the non-constant genes that are present in at least MIN_SAMPLE_FRACTION of the samples."""
        values = self.values if self.is_measured.all() else self.values[:, self.is_measured]
        common = np.count_nonzero(~np.isnan(values), axis=1) >= MIN_SAMPLE_FRACTION * values.shape[1]
        if not common.all():
            notify(f"{(~common).sum():,} genes were excluded: they are missing in over 20% of the samples.")
        low, high = np.fmin.reduce(values, axis=1, initial=np.inf), np.fmax.reduce(values, axis=1, initial=-np.inf)
        return np.asarray(common & (high - low > 1e-12 * abs(high)))

    @cached_property
    def matrix(self) -> StandardisedMatrix:
        return StandardisedMatrix.from_values(self.values[self.is_usable_gene].compress(self.is_measured, axis=1))

    def assign_folds(self, is_case: Bools) -> np.ndarray:
        units, search = self.training.units, self.search
        fold = (
            assign_stratified_folds(is_case, units, search.folds, search.seed)
            if search.folds
            else assign_subject_folds(units)
        )
        validate_problem_size(fold)
        return fold

    def get_validation_error(self, n_held_out_folds: int = 2) -> str | None:
        """Return the reason that holding out `n_held_out_folds` folds at once is infeasible, or None."""
        if self.exclusion_reason:
            return self.exclusion_reason
        is_case = self.training.is_case
        if get_min_training_class_size(is_case, self.assign_folds(is_case), n_held_out_folds) < 2:
            n_cases, n_controls, n_required = is_case.sum(), (~is_case).sum(), n_held_out_folds + 2
            return f"too few subjects: {n_cases} cases and {n_controls} controls, where each needs {n_required}"
        return None if self.is_usable_gene.any() else "no gene varies among these samples"

    def validate(self, n_held_out_folds: int = 2) -> None:
        if reason := self.get_validation_error(n_held_out_folds):
            raise EpiduckError(f"Cannot classify {self.case_level}: {reason}.")

    def create_classifier(self, is_case: Bools | None = None) -> NestedSvm:
        is_case = self.training.is_case if is_case is None else is_case
        max_size = min(self.search.max_genes, int(self.is_usable_gene.sum()))
        sizes = np.unique(np.append(np.arange(self.search.step, max_size, self.search.step), max_size))
        return NestedSvm(self.matrix, is_case, self.assign_folds(is_case), sizes, self.search.cost)

    def predict_samples(self) -> Columns:
        """Run nested cross-validation and return one row per sample."""
        reason = self.get_validation_error()
        table = np.full((5, len(self.is_measured)), np.nan)
        if not reason:
            table[:, self.is_measured] = list(vars(self.create_classifier().predict(self.search.rerank)).values())
        predictions = SvmPredictions(*table)
        return {
            "sample_id": self.groups.samples,
            "case_level": [self.case_level] * len(self.is_measured),
            "stratum": [self.stratum] * len(self.is_measured),
            "is_case": self.groups.is_case,
            "n_genes": predictions.n_features,
            "inner_balanced_accuracy": predictions.inner_balanced_accuracy,
            **build_call_columns(predictions.decision, predictions.log_odds, predictions.adjusted_log_odds),
            "note": [reason if measured else "too few genes measured" for measured in self.is_measured],
        }


def build_call_columns(decision: Floats, log_odds: Floats, adjusted_log_odds: Floats) -> Columns:
    return {
        "decision": decision,
        "platt_probability": expit(log_odds),
        "probability": expit(adjusted_log_odds),
        "predicted": [None if np.isnan(value) else value >= 0 for value in adjusted_log_odds.tolist()],
    }


def build_tasks(
    sheet: pa.Table,
    source: Matrix,
    factor: str,
    case_level: str | None,
    control_level: str,
    within: str | None,
    search: SvmSearchOptions,
) -> Iterator[ClassificationTask]:
    """Yield a task for `case_level`, or for each non-control level if it is None, in each stratum of `within`."""
    scale = get_expression_scale(source)
    for level in _get_case_levels(sheet, source, factor, control_level) if case_level is None else [case_level]:
        groups = select_comparison(sheet, source, factor, level, control_level)
        selected_assay = groups.select_samples(source)
        genes, values = load_sorted_genes(selected_assay, create_log_transform(selected_assay, scale))
        if within is None:
            task = ClassificationTask(groups, genes, values, search, level)
            if case_level is not None:
                task.validate()
            yield task
            continue
        for stratum, in_stratum in _get_level_masks(groups.sheet, within).items():
            yield ClassificationTask(groups.take(in_stratum), genes, values[:, in_stratum], search, level, stratum)
        if (has_no_stratum := np.array(get_column(groups.sheet, within).is_null())).any():
            yield ClassificationTask(
                groups.take(has_no_stratum),
                genes,
                values[:, has_no_stratum],
                search,
                level,
                exclusion_reason=f"no {within} given",
            )


def _get_level_masks(sheet: pa.Table, factor: str) -> dict[str, Bools]:
    """Return a row mask for each level of `factor`, keyed by the spelling that sorts first."""
    spellings = sorted({str(value) for value in get_column(sheet, factor).drop_null().to_pylist()}, reverse=True)
    return {
        name: match_level(sheet, factor, name)
        for name in sorted({normalise_level(spelling): spelling for spelling in spellings}.values())
    }


def _get_case_levels(sheet: pa.Table, source: Matrix, factor: str, control_level: str) -> list[str]:
    assayed = np.isin(get_column(sheet, "sample_id").cast(pa.string()).to_pylist(), source.samples)
    case_levels = list(_get_level_masks(sheet.filter(assayed & ~match_level(sheet, factor, control_level)), factor))
    if not case_levels:
        raise EpiduckError(f"No sample of {source.name} has a {factor} other than {control_level!r}.")
    return case_levels

"""Gene signatures: fitting a frozen SVM, scoring new samples, and validation in another cohort."""

import hashlib
from collections.abc import Iterable
from typing import Literal

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Columns, Floats, to_floats
from epiduck.common.messages import EpiduckError, format_list, notify
from epiduck.genomics.design import Cohort, select_comparison
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.scales import get_expression_scale, require_scale
from epiduck.genomics.sheets import get_column, has_column
from epiduck.udfs.core import Count, Probability, matrix, rows, table_function
from epiduck.udfs.expression.anchors import estimate_gene_effects, fit_gene_anchors
from epiduck.udfs.expression.svm_functions import CALL_COLUMNS, Cost, Folds, Method
from epiduck.udfs.expression.symbols import load_genes
from epiduck.udfs.features.log_transform import (
    OUT_OF_DISTRIBUTION_NOTE,
    create_log_transform,
    is_out_of_distribution,
    load_sorted_genes,
)
from epiduck.udfs.models.anchors import MIN_MARGIN_SDS, WITHIN_BATCH_ERROR_NOTE, BatchEffects
lazy from epiduck.udfs.expression.classification_tasks import ClassificationTask, SvmSearchOptions, build_call_columns

MODEL_LABEL = "The signature"
# No call is made if the genes present account for less than this fraction of the case-control difference.
MIN_SIGNAL_FRACTION = 0.25
MIN_SAMPLES_TO_CENTRE = 10


@table_function(
    "expression",
    "rank INTEGER, gene VARCHAR, t DOUBLE, weight DOUBLE, centre DOUBLE, sd DOUBLE, case_z DOUBLE, control_z DOUBLE, "
    "intercept DOUBLE, platt_intercept DOUBLE, platt_slope DOUBLE, n_case INTEGER, n_control INTEGER, "
    "case_level VARCHAR, scale VARCHAR, trained_on VARCHAR, anchors VARCHAR",
)
def fit_signature(
    factor: str,
    case_level: str,
    control_level: str,
    *,
    n_genes: Count | None = None,
    method: Method = "rerank",
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("expression"),
    step: Count = 10,
    max_genes: Count = 200,
    cost: Cost = 1.0,
    folds: Folds | None = None,
    seed: int = 0,
) -> Columns:
    """Fit a linear SVM on the genes with the largest Welch's t, as a table to save. One row per gene.

    The table has every parameter that score_signature() needs, including each gene's centring. Use svm_loocv() to
    estimate accuracy. `trained_on`, in the first row, has short hashes of the training samples' and subjects' ids,
    and `anchors` the other genes by which a new sample's batch effect is measured.
    Counts become log2(CPM + 1), which depends on no other sample.

    Arguments:
        n_genes: the number of genes; by default the size chosen by signature_sizes()
        method: 'rerank' ranks the genes again without each held-out subject when the size is chosen and the
            probabilities are calibrated; 'paper' ranks them once, which makes the probabilities overconfident
        step: as in svm_loocv()
        max_genes: as in svm_loocv()
        cost: as in svm_loocv()
        folds: as in svm_loocv()

    Paper: Larsen et al. 2013

    Example:
        WITH basal AS (FROM samples WHERE subtype = 'Basal')
        SELECT rank, gene, t, weight FROM fit_signature('germline', 'BRCA1', 'sporadic', sheet := 'basal') LIMIT 5;
    """
    search = SvmSearchOptions(method == "rerank", n_genes or step, n_genes or max_genes, cost, folds, seed)
    scale = get_expression_scale(source)
    task = _build_training_task(sheet, source, scale, factor, case_level, control_level, search)
    classifier, is_case = task.create_classifier(), task.training.is_case
    tuning, none_held_out = classifier.tune_size(search.rerank), np.zeros(len(is_case), bool)
    sizes, solver = classifier.sizes[: tuning.best_index + 1], classifier.create_solver()
    top_genes = classifier.ranking.select_top(none_held_out, sizes[-1])
    classifier.fit(solver, none_held_out, top_genes, sizes)
    z, (platt_intercept, platt_slope) = task.matrix.by_feature[top_genes], tuning.fit_platt()
    case_z, control_z = np.nanmean(z[:, is_case], axis=1), np.nanmean(z[:, ~is_case], axis=1)
    training_hashes = " ".join(sorted({*_hash_ids(task.training.samples), *_hash_ids(_get_subject_ids(task.training))}))
    genes, null_padding = np.array(task.genes)[task.is_usable_gene][top_genes], [None] * (len(top_genes) - 1)
    return {
        "rank": np.arange(len(top_genes)) + 1,
        "gene": genes,
        "t": np.sign(case_z - control_z) * np.sqrt(classifier.ranking.compute_t_squared(none_held_out)[top_genes]),
        "weight": solver.weights[: len(top_genes)],
        "centre": task.matrix.mean[top_genes],
        "sd": task.matrix.sd[top_genes],
        "case_z": case_z,
        "control_z": control_z,
        "intercept": solver.intercept,
        "platt_intercept": platt_intercept,
        "platt_slope": platt_slope,
        "n_case": is_case.sum(),
        "n_control": (~is_case).sum(),
        "case_level": case_level,
        "scale": scale,
        "trained_on": [training_hashes, *null_padding],
        "anchors": [fit_gene_anchors(task.training.select_samples(source), scale, genes.tolist()), *null_padding],
    }


@table_function(
    "expression",
    "n_genes INTEGER, last_gene VARCHAR, true_positives INTEGER, true_negatives INTEGER, selection_score DOUBLE, "
    "chosen BOOLEAN, note VARCHAR",
)
def signature_sizes(
    factor: str,
    case_level: str,
    control_level: str,
    *,
    method: Method = "rerank",
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("expression"),
    step: Count = 10,
    max_genes: Count = 200,
    cost: Cost = 1.0,
    folds: Folds | None = None,
    seed: int = 0,
) -> Columns:
    """The leave-one-out scores by which fit_signature() chooses its number of genes. One row per number tried.

    `selection_score` is the mean of the fractions of cases and of controls on the correct side of the decision
    boundary. It is not an accuracy: with method := 'paper' it is 1.0 on pure noise. For accuracy, use svm_loocv().

    Arguments:
        method: as in fit_signature()
        step: as in svm_loocv()
        max_genes: as in svm_loocv()
        cost: as in svm_loocv()
        folds: as in svm_loocv()

    Paper: Larsen et al. 2013

    Example:
        WITH basal AS (FROM samples WHERE subtype = 'Basal')
        FROM signature_sizes('germline', 'BRCA1', 'sporadic', sheet := 'basal', max_genes := 50);
    """
    search = SvmSearchOptions(method == "rerank", step, max_genes, cost, folds, seed)
    task = _build_training_task(sheet, source, get_expression_scale(source), factor, case_level, control_level, search)
    classifier = task.create_classifier()
    tuning, sizes = classifier.tune_size(search.rerank), classifier.sizes
    top_genes = classifier.ranking.select_top(np.zeros(len(classifier.fold), bool), sizes[-1])
    caveat = "the best of several is optimistic" if search.rerank else "the held-out samples helped to rank the genes"
    return {
        "n_genes": sizes,
        "last_gene": np.array(task.genes)[task.is_usable_gene][top_genes[sizes - 1]],
        "true_positives": tuning.true_positives,
        "true_negatives": tuning.true_negatives,
        "selection_score": tuning.accuracy,
        "chosen": sizes == sizes[tuning.best_index],
        "note": f"not an accuracy: {caveat}",
    }


@table_function(
    "expression",
    f"sample_id VARCHAR, {CALL_COLUMNS}, n_genes INTEGER, n_model_genes INTEGER, in_training BOOLEAN, note VARCHAR",
)
def score_signature(
    model: pa.Table = rows(),
    *,
    centring: Literal["frozen", "cohort", "uncalibrated"] = "frozen",
    min_present: Probability = 0.5,
    source: Matrix = matrix("expression"),
) -> Columns:
    """Each sample's probability of being a case, by a saved signature. One row per sample.

    The probability assumes equal numbers of cases and controls. If genes are missing, the sum over the others is
    divided by their fraction of the case-control difference. A sample far from both training groups, such as one from
    another platform, gets NULL. `in_training` marks training samples, which must be excluded from an estimate of
    accuracy.

    A shift or gain of the sample's log scale is measured at the model's anchor genes and removed. If those genes also
    scatter more than in training, a call that such scatter could reverse is withheld.

    Arguments:
        model: a saved result of fit_signature()
        centring: 'frozen' uses the model's, so that a sample scores the same alone as in any batch. 'cohort'
            computes z-scores over these samples, for another platform with a similar fraction of cases.
            'uncalibrated' is 'frozen' without the anchors
        min_present: the minimum fraction of the model's genes that a sample needs for a call

    Paper: Larsen et al. 2013

    Example:
        WITH basal AS (FROM samples WHERE subtype = 'Basal' AND sample_id < 'P070'),
            signature AS (FROM fit_signature('germline', 'BRCA1', 'sporadic', sheet := 'basal'))
        SELECT sample_id, germline, probability, n_genes FROM score_signature('signature')
        JOIN samples USING (sample_id) WHERE subtype = 'Basal' AND NOT in_training ORDER BY sample_id;
    """
    model, scale = _sort_by_gene(model), get_expression_scale(source)
    weight, centre, sd, case_z, control_z = (
        _get_finite_column(model, name)[:, None] for name in ("weight", "centre", "sd", "case_z", "control_z")
    )
    intercept, platt_intercept, platt_slope, n_case, n_control = (
        _get_finite_column(model, name)[0]
        for name in ("intercept", "platt_intercept", "platt_slope", "n_case", "n_control")
    )
    if centring != "cohort":
        require_scale(model, MODEL_LABEL, source.name, scale, "For another platform, pass centring := 'cohort'")
    values = _load_model_genes(model, source, scale)
    effects = BatchEffects.create_identity(len(source.samples))
    if centring == "frozen":
        effects = estimate_gene_effects(model, source, scale)
    z = _compute_z_scores(values) if centring == "cohort" else (effects.correct_values(values) - centre) / sd
    present, contribution = ~np.isnan(z), weight * (case_z - control_z)
    min_genes = max(int(np.ceil(min_present * len(z))), 1)
    # cumsum fixes the summation order, so the result is bitwise independent of the batch size.
    signal_fraction = np.cumsum(contribution * present, axis=0)[-1] / np.cumsum(contribution)[-1]
    reason = np.full(len(source.samples), None, object)
    reason[effects.is_out_of_range | (is_out_of_distribution(z - case_z) & is_out_of_distribution(z - control_z))] = (
        f"{OUT_OF_DISTRIBUTION_NOTE}; see centring := 'cohort'"
    )
    reason[~(signal_fraction >= MIN_SIGNAL_FRACTION)] = "the genes present carry too little of the signature"
    reason[present.sum(axis=0) < min_genes] = f"fewer than {min_genes} genes"
    decision = intercept + np.cumsum(weight * np.nan_to_num(z), axis=0)[-1] / np.where(
        reason.astype(bool), np.nan, signal_fraction
    )
    log_odds, training_hashes = platt_intercept + platt_slope * decision, _get_training_hashes(model)
    adjusted_log_odds = log_odds - np.log(n_case / n_control)
    error_sd = effects.error_sd * abs(platt_slope) * np.sqrt(np.cumsum(weight**2 * present, axis=0)[-1])
    is_uncertain = np.abs(adjusted_log_odds * signal_fraction) < MIN_MARGIN_SDS * error_sd
    reason[is_uncertain] = WITHIN_BATCH_ERROR_NOTE
    return {
        "sample_id": source.samples,
        **build_call_columns(decision, log_odds, adjusted_log_odds),
        "predicted": pa.array(adjusted_log_odds >= 0, mask=np.isnan(adjusted_log_odds) | is_uncertain),
        "n_genes": present.sum(axis=0),
        "n_model_genes": len(z),
        "in_training": [sample_hash in training_hashes for sample_hash in _hash_ids(source.samples)],
        "note": reason,
    }


@table_function(
    "expression",
    f"sample_id VARCHAR, is_case BOOLEAN, n_genes INTEGER, n_model_genes INTEGER, {CALL_COLUMNS}, note VARCHAR",
)
def validate_signature(
    model: pa.Table = rows(),
    factor: str = "germline",
    case_level: str | None = None,
    control_level: str = "sporadic",
    *,
    method: Literal["independent", "paper"] = "independent",
    min_present: Probability = 0.5,
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("expression"),
    cost: Cost = 1.0,
    folds: Folds | None = None,
    seed: int = 0,
) -> Columns:
    """Leave-one-out calls in another cohort or platform, on the signature's genes present in it. One row per sample.

    Only the gene list is reused: the SVM is refitted without each subject, as in svm_loocv().

    Arguments:
        model: a saved result of fit_signature(), or any table with a column `gene`
        case_level: the cases' value of the factor; by default the signature's own
        method: 'independent' excludes the signature's training subjects, on which even a signature fitted to noise
            appears accurate; 'paper' keeps them
        min_present: the minimum fraction of the signature's genes present in the cohort
        cost: as in svm_loocv()
        folds: as in svm_loocv()

    Paper: Larsen et al. 2013

    Example:
        WITH early AS (FROM samples WHERE sample_id < 'P050'),
            signature AS (FROM fit_signature('germline', 'BRCA2', 'sporadic', sheet := 'early'))
        SELECT balanced_accuracy(predicted, is_case) FROM validate_signature('signature');
    """
    model = _sort_by_gene(model)
    case_level = case_level or str(get_column(model, "case_level", f"No case_level was given. {MODEL_LABEL}")[0])
    groups = select_comparison(sheet, source, factor, case_level, control_level)
    training_hashes = _get_training_hashes(model)
    in_training = np.isin(_hash_ids(groups.samples), list(training_hashes)) | np.isin(
        _hash_ids(_get_subject_ids(groups)), list(training_hashes)
    )
    if in_training.all() and method != "paper":
        raise EpiduckError(
            "All subjects are in the signature's training set, so they cannot validate it. Pass another cohort as "
            "sheet and source. To repeat the paper's cross-platform check, pass method := 'paper'."
        )
    if in_training.any() and method != "paper":
        notify(f"{in_training.sum():,} samples were excluded: their subjects are in the signature's training set.")
        groups, in_training = groups.take(~in_training), in_training[~in_training]
    values = _load_model_genes(model, groups.select_samples(source), get_expression_scale(source))
    search = SvmSearchOptions(step=len(values), max_genes=len(values), cost=cost, folds=folds, seed=seed)
    task = ClassificationTask(groups, [], values[~np.isnan(values).all(axis=1)], search, case_level)
    if task.is_usable_gene.sum() < min_present * len(values):
        raise EpiduckError(
            f"{source.name} has only {task.is_usable_gene.sum()} of the signature's {len(values)} genes. "
            f"Reduce min_present (currently {min_present:g}) to validate on these genes."
        )
    task.validate()
    predictions = task.predict_samples()
    caveat = "not an accuracy: this subject helped to choose the genes"
    return {
        **predictions,
        "n_genes": (~np.isnan(task.values[task.is_usable_gene])).sum(axis=0),
        "n_model_genes": len(values),
        "note": [
            note or (caveat if is_training_sample else None)
            for note, is_training_sample in zip(predictions["note"], in_training, strict=True)
        ],
    }


def _build_training_task(
    sheet: pa.Table,
    source: Matrix,
    scale: str,
    factor: str,
    case_level: str,
    control_level: str,
    search: SvmSearchOptions,
) -> ClassificationTask:
    groups = select_comparison(sheet, source, factor, case_level, control_level)
    selected_assay = groups.select_samples(source)
    task = ClassificationTask(
        groups,
        *load_sorted_genes(selected_assay, create_log_transform(selected_assay, scale, per_sample=True)),
        search,
        case_level,
    )
    task.validate(n_held_out_folds=1)
    return task


def _sort_by_gene(model: pa.Table) -> pa.Table:
    genes = get_column(model, "gene", MODEL_LABEL).cast(pa.string())
    if not len(genes) or genes.null_count or len(genes.unique()) < len(genes):
        raise EpiduckError(f"{MODEL_LABEL} must have one row for each gene. Save it from fit_signature().")
    return model.take(np.argsort(genes.to_pylist()))


def _get_finite_column(model: pa.Table, name: str) -> Floats:
    values = to_floats(get_column(model, name, MODEL_LABEL))
    if not np.isfinite(values).all():
        raise EpiduckError(
            f"{MODEL_LABEL} has missing or non-finite values in column {name}. Save it from fit_signature()."
        )
    return values


def _load_model_genes(model: pa.Table, source: Matrix, scale: str) -> Floats:
    genes = get_column(model, "gene").cast(pa.string()).to_pylist()
    values = load_genes(source, [[gene] for gene in genes], create_log_transform(source, scale, per_sample=True))
    if np.isnan(values).all():
        example_genes = format_list(source.features["gene"][:3])
        notify(
            f"{source.name} has none of the signature's genes, such as {format_list(genes[:3])}. "
            f"It has {example_genes}."
        )
    return values


def _compute_z_scores(values: Floats) -> Floats:
    if values.shape[1] < MIN_SAMPLES_TO_CENTRE:
        raise EpiduckError(f"centring := 'cohort' requires {MIN_SAMPLES_TO_CENTRE} samples; got {values.shape[1]}.")
    masked = np.ma.masked_invalid(values)
    z = (masked - masked.mean(axis=1, keepdims=True)) / masked.std(axis=1, ddof=1, keepdims=True)
    return np.asarray(z.filled(np.nan))


def _get_subject_ids(cohort: Cohort) -> list[str]:
    subject_ids = (
        get_column(cohort.sheet, "subject_id").to_pylist() if has_column(cohort.sheet, "subject_id") else cohort.samples
    )
    return [
        str(sample_id if subject is None else subject)
        for subject, sample_id in zip(subject_ids, cohort.samples, strict=True)
    ]


def _hash_ids(ids: Iterable[str]) -> list[str]:
    return [hashlib.sha256(identifier.encode()).hexdigest()[:12] for identifier in ids]


def _get_training_hashes(model: pa.Table) -> set[str]:
    hash_lists = get_column(model, "trained_on").drop_null().to_pylist() if has_column(model, "trained_on") else []
    return {id_hash for text in hash_lists for id_hash in text.split()}

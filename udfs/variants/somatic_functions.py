"""Training and scoring for the macros of `sql/variants/somatic*.sql`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Columns, Ints, make_contiguous, to_floats
from epiduck.common.messages import EpiduckError, format_list, notify
from epiduck.udfs.core import Count, Probability, Range, Vectors, rows, scalar, table_function
lazy from epiduck.udfs.variants.somatic import (
    FEATURES,
    MIN_SITES,
    LabelledVariants,
    SomaticModel,
    build_feature_matrix,
    cross_validate,
    encode_subset,
    estimate_somatic_fraction,
)

type Algorithm = Literal["boosted_trees", "logistic"]
type SomaticFraction = Annotated[float, Range(0, 1 - 1e-9, low_included=False)]

_MODEL_COLUMN_TYPES = {
    "part": "VARCHAR",
    "features": "VARCHAR",
    "name": "VARCHAR",
    "tree": "INTEGER",
    "node": "INTEGER",
}
_MODEL_COLUMN_TYPES |= {"value": "DOUBLE", "note": "VARCHAR"}


def _load_training_rows(labelled: pa.Table) -> tuple[LabelledVariants, Ints]:
    """Return the training rows in a deterministic order, and their original indices."""
    if not labelled.num_rows:
        raise EpiduckError(
            "No variant has a known `somatic` label for training. Ingest tumour–normal calls, or label a file "
            "with --label somatic or --label germline."
        )
    x = build_feature_matrix(make_contiguous(labelled["_features"]))
    data = LabelledVariants(x, np.asarray(labelled["_somatic"]), np.asarray(labelled["_site"]))
    order = data.get_canonical_order()
    return data.take(order), order


def _select_features(data: LabelledVariants, features: Sequence[str], min_sites: int) -> tuple[int, dict[str, str]]:
    """Return the bit mask of usable features, and the reason for each exclusion."""
    requested = [name.lower() for name in features]
    if unknown := set(requested) - set(FEATURES):
        raise EpiduckError(f"features has {format_list(sorted(unknown))}. Choose from: {format_list(FEATURES)}.")
    if data.min_class_sites < min_sites:
        raise EpiduckError(
            f"{data.count_sites(True):,} sites are labelled somatic and {data.count_sites(False):,} germline. "
            f"Training requires at least {min_sites} of each."
        )
    exclusion_reasons = data.find_unusable_features(requested)
    summary = "; ".join(f"{name} ({reason})" for name, reason in exclusion_reasons.items() if name in requested)
    if len(exclusion_reasons) == len(FEATURES):
        raise EpiduckError(f"No feature can be used: {summary or 'features is empty'}.")
    if summary:
        notify(f"Features excluded from the somatic model: {summary}.")
    return encode_subset(set(FEATURES) - set(exclusion_reasons)), exclusion_reasons


@table_function("variants", ", ".join(f"{name} {kind}" for name, kind in _MODEL_COLUMN_TYPES.items()))
def _fit_somatic(
    features: Sequence[str], algorithm: Algorithm, max_trees: Count, optional: bool, labelled: pa.Table = rows()
) -> Columns:
    """The classifiers of a model, as rows."""
    data, _ = _load_training_rows(labelled)
    if optional and data.min_class_sites < MIN_SITES:
        notify("Too few variants are labelled in one class to train a model, so only known labels are used.")
        model_rows = SomaticModel(0, 0.5, {}).to_rows()
    else:
        used, exclusion_reasons = _select_features(data, features, MIN_SITES)
        model_rows = SomaticModel.fit(data, used, max_trees if algorithm == "boosted_trees" else 0).to_rows()
        model_rows += [{"part": "left_out", "name": name, "note": reason} for name, reason in exclusion_reasons.items()]
        model_rows.append({"part": "germline_vaf_sd", "value": data.compute_germline_vaf_sd()})
    return {name: [row.get(name) for row in model_rows] for name in _MODEL_COLUMN_TYPES}


@table_function("variants", "_id BIGINT, _fold INTEGER, _probability DOUBLE, _note VARCHAR")
def _somatic_folds(
    features: Sequence[str],
    algorithm: Algorithm,
    max_trees: Count,
    n_folds: Annotated[int, Range(2, 100)],
    expected_share: SomaticFraction | None,
    labelled: pa.Table = rows(),
) -> Columns:
    """Out-of-fold probabilities."""
    data, order = _load_training_rows(labelled)
    used, _ = _select_features(data, features, 2 * MIN_SITES)
    fold = data.assign_folds(n_folds)
    probability, row_notes = cross_validate(
        data, fold, used, max_trees if algorithm == "boosted_trees" else 0, expected_share
    )
    return {"_id": labelled["_id"].take(order), "_fold": fold + 1, "_probability": probability, "_note": row_notes}


def _load_model(table: pa.Table) -> SomaticModel:
    return SomaticModel.from_rows(table)


@table_function("variants", "_rna_share DOUBLE")
def _estimate_somatic_share(histogram: pa.Table = rows(), model: pa.Table = rows()) -> Columns:
    """The somatic fraction of calls, at most that in training, from their log likelihood ratios. One row."""
    log_ratio, counts = to_floats(histogram["_log_ratio"]), to_floats(histogram["_count"])
    if not len(counts):
        return {"_rna_share": np.array([np.nan])}
    share = estimate_somatic_fraction(log_ratio, counts, _load_model(model).somatic_fraction)
    return {"_rna_share": np.array([share])}


@scalar("variants", "STRUCT(probability DOUBLE, without_frequency DOUBLE, n_present INTEGER, note VARCHAR)")
def _somatic_probability(
    features: Vectors,
    expected_share: SomaticFraction | None,
    min_present: Probability,
    model: Any = rows(prepare=_load_model),
) -> Columns:
    """Each variant's probability of being somatic."""
    x = build_feature_matrix(features)
    probability, present_subsets = model.score(x, expected_share)
    n_present = np.bitwise_count(present_subsets).astype(np.int32)
    too_few = n_present < min_present * model.used.bit_count()
    probability[too_few], present_subsets[too_few] = np.nan, len(model.notes) - 1
    return {
        "probability": probability,
        "without_frequency": model.score(x, expected_share, with_frequency=False)[0],
        "n_present": n_present,
        "note": model.notes.take(present_subsets),
    }

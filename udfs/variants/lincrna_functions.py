"""Background sampling and models for the macros of `sql/lincrna.sql`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy from threadpoolctl import threadpool_limits

from epiduck.common.arrays import Bools, Columns
from epiduck.common.messages import EpiduckError, format_list, notify
from epiduck.common.parallel import parallel_map
from epiduck.genomics.covariates import read_categories
from epiduck.genomics.design import select_cohort
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.sheets import get_column, require_same_build
from epiduck.udfs.core import Count, Range, matrix, rows, table_function
from epiduck.udfs.core.sources import get_single_value
lazy from epiduck.udfs.variants.background import STATUSES, find_expressed_exons, sample_background
lazy from epiduck.udfs.variants.mutation_likelihood import ALGORITHMS, build_site_dataset

_MODEL_SCHEMA = (
    "cancer_type VARCHAR, status VARCHAR, algorithm VARCHAR, n_mutated BIGINT, n_lincrnas BIGINT, auc DOUBLE, "
    "auc_sd DOUBLE, importances STRUCT(feature VARCHAR, gain DOUBLE, auc_drop DOUBLE)[], note VARCHAR"
)
_MODEL_COLUMNS = (
    "cancer_type",
    "status",
    "algorithm",
    "n_mutated",
    "n_lincrnas",
    "auc",
    "auc_sd",
    "importances",
    "note",
)


@table_function(
    "variants",
    "sample_id VARCHAR, chrom VARCHAR, pos BIGINT, status VARCHAR, mutated BOOLEAN, transversion BOOLEAN, "
    "build VARCHAR",
)
def _draw_background(
    min_expression: float,
    seed: int,
    calls: pa.Table = rows(),
    exons: pa.Table = rows(),
    expression: Matrix | None = matrix("expression", None),
) -> Columns:
    """Mutated sites and their sampled background sites."""
    if not exons.num_rows:
        raise EpiduckError(
            "exons has no lincRNA exon. Ingest genes, with --biotype lincRNA if the file has no biotype."
        )
    if calls["status"].null_count == calls.num_rows:
        raise EpiduckError("No SNV of source with status somatic or germline overlaps exons.")
    build = require_same_build(
        source=get_single_value("source", calls, "build"), exons=get_single_value("exons", exons, "build")
    )
    index_by_sample = {sample: index for index, sample in enumerate(expression.samples)} if expression else {}
    if expression:
        cohort = select_cohort(pa.table({"sample_id": calls["sample_id"].unique()}), expression)
        calls = calls.filter(pc.is_in(calls["sample_id"], pa.array(cohort.samples)))
        get_mask_by_column, n_measured = find_expressed_exons(exons, expression, min_expression)
        if not n_measured:
            raise EpiduckError(f"{expression.name} has none of the exons' genes, such as {exons['gene'][0]}.")

    def get_expressed_mask(sample: str) -> Bools:
        return get_mask_by_column(index_by_sample[sample]) if expression else np.ones(len(exons), bool)

    sites = sample_background(calls, exons, get_expressed_mask, seed)
    n_snvs = calls.num_rows - calls["status"].null_count
    if n_excluded := n_snvs - len(sites) // 2:
        notify(f"{n_excluded:,} of {n_snvs:,} SNVs were excluded: their lincRNA is not expressed in their sample.")
    return {**dict(zip(sites.column_names, sites.columns, strict=True)), "build": build}


@table_function("variants", _MODEL_SCHEMA)
def _likelihood_models(
    factor: str | None,
    algorithms: Sequence[str],
    method: Literal["by_lincrna", "paper"],
    n_folds: Annotated[int, Range(2, 100)],
    max_sites: Count,
    seed: int,
    sites: pa.Table = rows(),
    sheet: pa.Table = rows(),
) -> Columns:
    """The AUC and importances of each model."""
    if not algorithms or set(algorithms) - set(ALGORITHMS):
        raise EpiduckError(f"algorithms is {format_list(algorithms)}. Choose from: {format_list(ALGORITHMS)}.")
    cancer_types = pa.repeat("all", len(sites))
    if factor:
        sheet_rows = pc.index_in(sites["sample_id"], get_column(sheet, "sample_id").cast(pa.string()))
        cancer_types = get_column(sheet, factor).cast(pa.string()).take(sheet_rows)
        if untyped_samples := sorted(sites["sample_id"].filter(cancer_types.is_null()).unique().to_pylist()):
            notify(
                f"{len(untyped_samples):,} samples have no {factor} and were excluded: "
                f"{format_list(untyped_samples, 4)}."
            )
    if cancer_types.null_count == len(cancer_types):
        raise EpiduckError(f"No sample{f' with a {factor}' if factor else ''} has an SNV in a lincRNA it expresses.")
    groups = {
        (name, status): build_site_dataset(
            sites.filter(pc.and_(pc.equal(cancer_types, name), pc.equal(sites["status"], status))),
            method == "paper",
            max_sites,
            seed,
        )
        for name in sorted(cancer_types.unique().drop_null().to_pylist())
        for status in STATUSES
    }

    def evaluate_model(model: tuple[str, str, str]) -> dict[str, Any]:
        folds = (5, 1) if method == "paper" else (n_folds, n_folds)
        return dict(zip(_MODEL_COLUMNS, model, strict=False)) | groups[model[:2]].evaluate(model[2], *folds, seed)

    models = [(*group, algorithm) for group in groups for algorithm in dict.fromkeys(algorithms)]
    # Multithreaded BLAS would make rounding depend on the thread count.
    with threadpool_limits(1, "blas"):
        results = list(parallel_map(evaluate_model, models, "Training"))
    return {name: [model.get(name) for model in results] for name in _MODEL_COLUMNS}


@table_function("variants", "_sample VARCHAR, _type VARCHAR")
def _cancer_types(factor: str | None, sheet: pa.Table = rows()) -> Columns:
    """Each sample's value of the column `factor`. With no `factor` there is no row."""
    if factor is None:
        return {"_sample": pa.array([], pa.string()), "_type": pa.array([], pa.string())}
    types = read_categories(sheet, factor)
    labels = pa.array(types.levels, pa.string()).take(pa.array(types.codes, mask=types.codes < 0))
    return {"_sample": get_column(sheet, "sample_id").cast(pa.string()), "_type": labels}

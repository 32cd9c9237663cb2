"""Keeping the sex chromosomes from mimicking an effect in a cohort of both sexes.

A feature on X or Y is close to an indicator of sex. So it can mimic an effect if that indicator itself differs over the
tested variable, in mean or in variance. Such features are then tested within one sex.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
lazy from scipy import special

from epiduck.common.arrays import Bools, Floats
from epiduck.genomics.chromosomes import match_chromosomes
from epiduck.genomics.context import get_study_context, record_decision
from epiduck.genomics.covariates import CategoricalVariable, read_categories
from epiduck.genomics.masks import mask_cells
from epiduck.genomics.matching import find_listed_features
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.sex_scores import PREDICTED_SEXES, call_sexes, score_x_inactivation, score_y_expression
from epiduck.genomics.sheets import get_sexes, has_column

type TestedVariables = Sequence[Floats | CategoricalVariable]

MAX_IMBALANCE_P = 0.1
# Without annotation, a feature counts as sex-linked if the sexes differ at this p-value.
MAX_SEX_EFFECT_P = 1e-4
_PREDICTION_PROBES = 500


def mask_sex_chromosomes(source: Matrix, sheet: pa.Table, tested: TestedVariables) -> Matrix:
    """If sex is unbalanced over `tested`, keep X in one sex and Y in males. `sheet` has a row for each sample."""
    sexes = np.array([sex or "" for sex in get_sexes(sheet)], "U6")
    if (sexes != "").all() and not is_unbalanced(sexes == "male", tested):
        return source
    complete = source.restore_features()
    on_x, on_y = _find_sex_linked(complete)
    if not (on_x.any() or on_y.any()):
        return _mask_sex_effects(source, sheet, sexes, tested)
    if (is_unknown := sexes == "").any():
        sexes[is_unknown] = _predict_sexes(complete.take_samples(is_unknown), on_x, on_y)
    is_male, is_female = sexes == "male", sexes == "female"
    if not (is_male.any() and is_female.any() and is_unbalanced(is_male, tested)):
        return source
    x_sex = "male" if _measure_information(is_male, tested) > _measure_information(is_female, tested) else "female"
    record_decision(
        f"Sex is unbalanced and not in the model, so features on X use {x_sex}s only"
        + (", and those on Y males only." if on_y.any() else ".")
    )
    return mask_cells(mask_cells(source, complete.rows[on_x], sexes != x_sex), complete.rows[on_y], ~is_male)


def is_unbalanced(indicator: Bools, tested: TestedVariables) -> bool:
    """Whether `indicator` varies over `tested` in mean (a score test) or in variance (Bartlett's test)."""
    if indicator.all() or not indicator.any():
        return False
    residuals, rank = _fit_residuals(indicator.astype(np.float64), tested)
    p_values = [special.chdtrc(max(rank - 1, 1), len(indicator) * max(1 - residuals.var() / indicator.var(), 0))]
    for variable in tested:
        if isinstance(variable, CategoricalVariable):
            sizes, counts = np.bincount(variable.codes), np.bincount(variable.codes, indicator)
            sizes, counts = sizes[sizes > 1], counts[sizes > 1]
            variances = counts * (sizes - counts) / sizes**2
            if len(sizes) > 1 and variances.any():
                with np.errstate(divide="ignore"):
                    statistic = (sizes - 1) @ np.log(np.average(variances, weights=sizes - 1) / variances)
                p_values.append(special.chdtrc(len(sizes) - 1, max(statistic, 0)))
    return bool(min(p_values) < MAX_IMBALANCE_P)


def _build_design(tested: TestedVariables) -> Floats:
    columns = np.column_stack([v.build_indicators() if isinstance(v, CategoricalVariable) else v for v in tested])
    return np.column_stack([np.ones(len(columns)), columns - columns.mean(axis=0)])


def _fit_residuals(values: Floats, tested: TestedVariables) -> tuple[Floats, int]:
    design = _build_design(tested)
    coefficients, _, rank, _ = np.linalg.lstsq(design, values)
    return values - design @ coefficients, int(rank)


def _measure_information(is_selected: Bools, tested: TestedVariables) -> float:
    """The sum of squares of the tested variables among the selected samples, on which a test's power depends."""
    return float(_build_design(tested)[is_selected].var(axis=0).sum() * is_selected.sum())


def _find_sex_linked(source: Matrix) -> tuple[Bools, Bools]:
    """Which features are on X, and which on Y alone, by their position or else by the annotation."""
    key, masks = source.features.column_names[0], np.zeros((2, source.shape[0]), bool)
    annotation = get_study_context().sex_linked.get(key)
    if key == "chrom":
        masks[:] = [match_chromosomes(source.features[key], chromosome) for chromosome in "XY"]
    elif annotation is not None and len(annotation):
        names = source.features[key]
        linked = np.flatnonzero(find_listed_features(annotation["id"], names))
        x_ids = annotation["id"].filter(match_chromosomes(annotation["chrom"], "X"))
        is_on_x = find_listed_features(x_ids, names.take(linked))
        masks[:, linked] = is_on_x, ~is_on_x
    elif key == "probe_id" and len(source.features) and ":" in (source.features[key][0].as_py() or ""):
        # Sequenced sites are named chrom:pos.
        masks[:] = [np.asarray(pc.starts_with(source.features[key], f"chr{name}:").fill_null(False)) for name in "XY"]
    return masks[0], masks[1]


def _predict_sexes(source: Matrix, on_x: Bools, on_y: Bools) -> list[str]:
    assay = source.assay.name
    if assay == "methylation":
        names = source.features.column(0)
        # The first probes by name are usually stored together, and do not depend on the order of rows.
        x, autosomes = (
            source.take_features(indices[np.asarray(pc.bottom_k_unstable(names.take(indices), _PREDICTION_PROBES))])
            for indices in (np.flatnonzero(on_x), np.flatnonzero(~on_x & ~on_y))
        )
        score = score_x_inactivation(x, autosomes)
    elif assay == "expression":
        score = score_y_expression(source)
    else:
        return [""] * source.shape[1]
    return [PREDICTED_SEXES[call] or "" for call in call_sexes(score, assay)]


def _mask_sex_effects(source: Matrix, sheet: pa.Table, sexes: NDArray[np.str_], tested: TestedVariables) -> Matrix:
    """With no annotation, find the sex-linked features from the values, and keep them in one sex."""
    assay, groups = source.assay.name, [sexes == "female", sexes == "male"]
    if not (sexes != "").any() and has_column(sheet, "sex"):
        # A column of 0 and 1 does not say which is male, but that is not needed here.
        groups = [read_categories(sheet, "sex").codes == code for code in (0, 1)]
    if (
        assay not in ("methylation", "expression")
        or not all(map(np.any, groups))
        or not is_unbalanced(groups[1], tested)
    ):
        return source
    is_used = max(groups, key=lambda group: _measure_information(group, tested))
    design = _build_design(tested)
    basis = np.linalg.svd(design, full_matrices=False)[0][:, : np.linalg.matrix_rank(design)]
    contrast, df = is_used - basis @ (basis.T @ is_used), len(basis) - basis.shape[1] - 1
    if df < 1 or contrast @ contrast < 1e-8:
        record_decision(
            "Sex is confounded with the tested variable. Ingest probes or genes, so that X and Y are known."
        )
        return source
    is_logged = assay == "expression" and source.attributes.get("scale") != "log"

    def compute_p_values(rows: slice, block: Floats) -> Floats:
        with np.errstate(all="ignore"):
            values = np.log1p(block) if is_logged else block
            is_present = np.isfinite(values)
            values = np.where(is_present, values, 0)
            values -= is_present * (values.sum(axis=1) / is_present.sum(axis=1))[:, None]
            total = np.einsum("ij,ij->i", values, values) - ((values @ basis) ** 2).sum(axis=1)
            explained = (values @ contrast) ** 2 / (contrast @ contrast)
            return np.asarray(special.fdtrc(1, df, df * explained / np.maximum(total - explained, 1e-12)))

    p_values = source.apply(compute_p_values, next(iter(source.assay.values)), label="Finding sex-linked features")
    if not (is_linked := p_values < MAX_SEX_EFFECT_P).any():
        return source
    record_decision(
        f"Sex is unbalanced and not in the model, so {is_linked.sum():,} features that differ by sex use one sex only."
    )
    return mask_cells(source, source.rows[is_linked], ~is_used)

"""A score test of carrier probabilities against disease that controls type I error under familial clustering.

The test conditions on disease and treats the mark as random. The score is Σ weight × carrier probability over typed
people, and its null distribution is that of Mendelian gene dropping through the pedigrees.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse, special

from epiduck.common.arrays import Floats, decode_notes, to_floats
from epiduck.common.messages import EpiduckError, notify
from epiduck.common.parallel import split_range
from epiduck.genomics.pedigrees import Pedigree
from epiduck.genomics.sheets import get_column
from epiduck.udfs.heritability import circuit, em
from epiduck.udfs.stats.regression.fitting import EFRON, RegressionDesign
from epiduck.udfs.stats.regression.grouped_rows import encode_levels, validate_indicator
from epiduck.udfs.stats.survival.cox import compute_martingale_residuals

# The grid on which the generating function is tabulated, denser near 0, for weights of at most 1.
_GRID = np.sinh(np.linspace(-5, 5, 96)) / 8
_DIFFERENCE_STEP = 1e-5
_REASONS = (None, "carriers lacks a typed person", "carrier probabilities or outcomes do not vary among the typed")


class PedigreeOutcomes:
    """The pedigree's ages at onset, stratified by sex. `covariates` has shape people by terms."""

    def __init__(self, pedigree: Pedigree, typed: Sequence[int], covariates: Floats, typed_only: bool) -> None:
        affected, age = (to_floats(get_column(pedigree.table, name, "The pedigree")) for name in ("affected", "age"))
        sex = encode_levels(pa.array([sex or "" for sex in pedigree.sex]))
        if typed_only:
            affected[~np.isin(np.arange(len(age)), typed)] = np.nan
        self.typed, self.design = (
            typed,
            RegressionDesign.from_arrays(EFRON, validate_indicator(affected, "affected"), covariates, age, sex),
        )
        if not (events := affected[self.design.rows].sum()):
            raise EpiduckError(
                "No affected person has an age and every covariate. Check the pedigree's affected and age."
            )
        if excluded_count := int(np.nansum(affected) - events):
            notify(f"{excluded_count:,} affected people lack an age or a covariate and were excluded.")
        self.residuals = np.zeros(len(age))
        self.residuals[self.design.rows] = compute_martingale_residuals(self.design)
        adjustments = np.ma.masked_invalid(np.column_stack([sex[:, None] == np.unique(sex), covariates])[typed])
        self.kinship = KinshipTest(pedigree, typed, adjustments.anom(axis=0).filled(0))

    def test_marks(self, probabilities: Floats) -> dict[str, Any]:
        """Run the kinship score test and the Cox likelihood ratio test on `probabilities`, marks by people."""
        among_typed = probabilities[:, self.typed]
        blocks = split_range(len(probabilities), 4096) or [slice(0)]
        z, p = np.concatenate(
            [self.kinship.test_scores(among_typed[block], self.residuals) for block in blocks], axis=1
        )
        cox = self.design.fit_features(probabilities).to_columns()
        note = decode_notes(np.select([np.isnan(among_typed).any(axis=1), np.isnan(p)], [1, 2], 0), _REASONS)
        return {
            **{name: cox[name] for name in ("n", "events", "lrt")},
            "statistic": z,
            "p_value": p,
            "p_lrt": cox["p_value"],
            "note": pc.coalesce(note, pc.if_else(np.isnan(cox["p_value"]), cox["note"], None)),
        }


def _build_block_diagonal(blocks: Sequence[Floats]) -> Any:
    """Return a CSR array. Given only dense blocks, SciPy would return its deprecated sparse matrix type."""
    return sparse.block_diag([sparse.coo_array(block) for block in blocks], "csr")


class KinshipTest:
    """The score test's terms that depend only on `pedigree`, `typed` (ascending indices) and `covariates`."""

    def __init__(self, pedigree: Pedigree, typed: Sequence[int], covariates: Floats) -> None:
        relatedness_blocks, transfers, founder_blocks, typed_set = [], [], [], set(typed)
        for family in pedigree.families:
            is_typed = np.isin(list(family.genome), typed)
            related = 2 * family.compute_kinship()[is_typed]
            relatedness_blocks.append(related[:, is_typed])
            founder_blocks.append(
                2 * family.compute_kinship(family.find_principal_founders(typed_set))[np.ix_(is_typed, is_typed)]
            )
            transfers.append(np.linalg.pinv(relatedness_blocks[-1], 1e-10, hermitian=True) @ related)
        self.transfer, self.relatedness = _build_block_diagonal(transfers), _build_block_diagonal(relatedness_blocks)
        self.same_family = _build_block_diagonal([np.ones_like(block) for block in relatedness_blocks])
        self.founder_relatedness = _build_block_diagonal(founder_blocks)
        ones = np.ones(len(typed))
        # Marks are chosen for having many carriers, which favours people with many typed relatives, and founder lines.
        terms = np.column_stack([ones, self.relatedness @ ones, self.founder_relatedness.diagonal(), covariates])
        terms[:, 1:] -= terms[:, 1:].mean(axis=0)
        basis, singular_values, _ = np.linalg.svd(
            terms / np.maximum(np.abs(terms).max(axis=0), 1e-9), full_matrices=False
        )
        self.basis = basis[:, singular_values > 1e-5 * singular_values[0]]
        # What each source of covariance (columns) adds to a mark's sum of squares by person and by family (rows).
        forms, sources = (
            (sparse.eye_array(len(typed), format="csr"), self.same_family),
            (self.relatedness, self.same_family),
        )
        self.expected = np.array([[self._compute_trace(form, source) for source in sources] for form in forms])
        self.expected_founder_squares = self._compute_trace(forms[0], self.founder_relatedness)
        self.gene_drop_circuit = circuit.build_founder_sum_circuit(pedigree.families, typed)

    def _compute_trace(self, a: Any, b: Any) -> float:
        """Return the trace of a P b P, where P projects out the adjustment terms."""
        left, right = a @ self.basis, b @ self.basis
        inner = np.sum((self.basis.T @ left) * (self.basis.T @ right))
        return float(a.multiply(b).sum() - 2 * np.sum(left * right) + inner)

    def _regress_out_adjustments(self, values: Floats) -> Floats:
        return values - values @ self.basis @ self.basis.T  # type: ignore[no-any-return]

    def test_scores(self, probabilities: Floats, residuals: Floats) -> tuple[Floats, Floats]:
        """z and the two-sided p for marks by typed people, from everyone's martingale residuals. NaN if untestable."""
        # An untyped person's residual is transferred to the typed relatives who predict their genotype.
        weights = self._regress_out_adjustments(self.transfer @ residuals)
        unit_variances = np.array([weights @ self.relatedness @ weights, weights @ self.same_family @ weights])
        if unit_variances[0] < 1e-12 or self.expected[0, 0] < 1e-6:
            return np.full(len(probabilities), np.nan), np.full(len(probabilities), np.nan)
        adjusted = self._regress_out_adjustments(probabilities)
        squares = np.array(
            [np.sum(adjusted * adjusted, axis=1), np.sum(adjusted * (adjusted @ self.same_family), axis=1)]
        )
        variance = squares[0] / self.expected[0, 0] * unit_variances[0]
        # A selected mark often descends from a family's principal founders, as does the ascertained disease.
        if self.expected_founder_squares > 1e-6:
            founder_variance = (
                squares[0] / self.expected_founder_squares * (weights @ self.founder_relatedness @ weights)
            )
            variance = np.maximum(variance, (variance + founder_variance) / 2)
        # Relatives also share environment and array chips, which adds non-genetic variance between families.
        if np.linalg.det(self.expected) > 1e-6 * self.expected[0, 0] * max(self.expected[1, 1], 1):
            genetic, shared = np.linalg.solve(self.expected, squares)
            purely_shared = squares[0] / self.expected[0, 1] * unit_variances[1]
            combined_variance = np.where(
                genetic > 0, genetic * unit_variances[0] + shared * unit_variances[1], purely_shared
            )
            variance = np.where(shared > 0, np.maximum(variance, combined_variance), variance)
        with np.errstate(all="ignore"):
            z = np.where(squares[0] > 1e-20, probabilities @ weights / np.sqrt(variance), np.nan)
            carriers = probabilities.sum(axis=1) ** 2 / np.square(probabilities).sum(axis=1)
        tails = self._compute_tail_probabilities(weights / np.abs(weights).max(), np.abs(z), carriers / len(weights))
        return z, np.minimum(np.maximum(2 * special.ndtr(-np.abs(z)), tails), 1)

    def _compute_tail_probabilities(self, weights: Floats, z: Floats, rate: Floats) -> Floats:
        """Return P(|score| > z) given the carrier count, by Skovgaard's double saddlepoint approximation.

        A few carrier lineages make the score far from normal. If founders carry alleles at `rate`, the cumulant
        generating function of the carriers and the score is rate × Σ(T - 1), with λ = exp(s + t × weight). The
        s that keeps the expected number of carriers fixed does not depend on the rate, so one table serves all marks.
        """
        t, s = np.append(_GRID, 0), np.zeros(len(_GRID) + 1)
        for _ in range(50):
            exponents = s[:, None] + np.outer(t, weights)
            (logs, carriers), (shifted_logs, shifted_carriers) = (
                em.evaluate_circuit(self.gene_drop_circuit, exponents + offset) for offset in (0, _DIFFERENCE_STEP)
            )
            log_count = logs + np.log(carriers.sum(axis=1))
            growth = (shifted_logs + np.log(shifted_carriers.sum(axis=1)) - log_count) / _DIFFERENCE_STEP
            step = (log_count[-1] - log_count) / growth
            if np.abs(step).max() < 1e-10:
                break
            s += step
        total = np.exp(logs)
        score = total * (carriers @ weights)
        score -= score[-1]
        divergence = s * np.exp(log_count) + t * score - (total - total[-1] - t * total[-1] * (carriers[-1] @ weights))
        t, score = t[:-1], score[:-1]
        root = np.sign(t) * np.sqrt(2 * np.maximum(divergence[:-1], 1e-300))
        curvature = np.maximum(np.gradient(score, t), 1e-9) * growth[:-1] / growth[-1]
        correction = np.log(t * np.sqrt(curvature) / root) / root
        threshold, tails = z * np.sqrt(weights @ self.relatedness @ weights / rate), np.zeros(len(z))
        for side in (1, -1):
            w, shift = (np.interp(side * threshold, score, curve) for curve in (root, correction))
            tails += special.ndtr(-side * (w * np.sqrt(rate) + shift / np.sqrt(rate)))
        return tails

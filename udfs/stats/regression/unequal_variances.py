"""How the variance of the errors may depend on the tested term, and whether that affects its test."""

from dataclasses import dataclass

import numpy as np

from epiduck.common.arrays import Floats
from epiduck.udfs.stats.distributions import compute_critical_z, compute_normal_p
from epiduck.udfs.stats.regression.least_squares import ModelBasis

# The simpler test is kept while its true level at TAIL_LEVEL is within this factor of the nominal one.
TAIL_LEVEL, MAX_LEVEL_FACTOR = 0.001, 1.5
# Groups are balanced while no sample's leverage exceeds the mean by this factor.
_MAX_BALANCED_LEVERAGE = 1.08
# Below this kurtosis, a trait is symmetric up to the first skewness, and mildly skewed up to the second.
_MAX_KURTOSIS, _MAX_SYMMETRIC_SKEWNESS, _MAX_MILD_SKEWNESS = 4.0, 0.5, 1.0
# Noisy arrays fake a small trend in variance, so a mildly skewed trait keeps the simpler test up to this factor.
_MAX_MILD_LEVEL_FACTOR = 5.0
_MAX_SEPARATE_GROUPS = 5
_MIN_PROFILE_FEATURES = 50


@dataclass(frozen=True)
class VarianceStructure:
    """The log variances of the samples: a shared profile, plus each feature's multiples of `directions`."""

    directions: Floats
    # Samples by columns: the indicators of the groups, or a quadratic in a transformed trait.
    profile_terms: Floats
    is_categorical: bool
    is_mildly_skewed: bool = False

    @classmethod
    def from_term(cls, contained: Floats, tested: Floats) -> VarianceStructure | None:
        """None for balanced groups or a symmetric trait. `contained` has the columns of an interaction's factors."""
        sample_count = len(tested)
        basis = ModelBasis.from_columns(np.column_stack([np.ones(sample_count), contained]), tested)
        if not basis.tested_count:
            return None
        leverage = basis.tested_leverage
        _, cells, sizes = np.unique(np.hstack([contained, tested]), axis=0, return_inverse=True, return_counts=True)
        if len(sizes) <= len(basis.terms):
            if leverage.max() < _MAX_BALANCED_LEVERAGE * leverage.mean():
                return None
            indicators = np.eye(len(sizes))[cells]
            if len(sizes) > _MAX_SEPARATE_GROUPS:
                return cls(np.array([(leverage - leverage.min()) / np.ptp(leverage)]), indicators, True)
            return cls(indicators.T[np.argsort(sizes, kind="stable")[:-1]], indicators, True)
        kurtosis = np.mean(leverage**2) / leverage.mean() ** 2
        trait = basis.terms[-1] * np.sqrt(sample_count) if basis.tested_count == 1 else leverage
        skewness = np.mean(trait**3) if basis.tested_count == 1 else 0
        if abs(skewness) < _MAX_SYMMETRIC_SKEWNESS and kurtosis < _MAX_KURTOSIS:
            return None
        # asinh is logarithmic in the tails, where a variance that is a power of the trait is then linear.
        deviations = trait - np.median(trait)
        scores = np.arcsinh(2 * deviations / np.abs(deviations).mean())
        is_mildly_skewed = bool(abs(skewness) < _MAX_MILD_SKEWNESS and kurtosis < _MAX_KURTOSIS)
        return cls(np.array([scores / np.ptp(scores)]), np.vander(scores, 3), False, is_mildly_skewed)

    def estimate_profile(self, basis: ModelBasis, values: Floats, weights: Floats | None) -> Floats:
        """Each sample's variance relative to the others over all features, by iterating the REML equations."""
        profile, is_present = np.ones(values.shape[1]), ~np.isnan(values)
        if len(values) < _MIN_PROFILE_FEATURES:
            return profile
        terms = self.profile_terms
        for _ in range(5):
            residuals, residual_df = basis.compute_residuals(values, profile)
            squares = np.where(is_present, residuals**2, 0) * (1 if weights is None else weights) / profile
            observed = np.nan_to_num(is_present @ residual_df / squares.sum(axis=1), posinf=0) @ squares
            expected = is_present.sum(axis=0) * residual_df
            # The constant leaves a variance unchanged where there are few residual degrees of freedom.
            if self.is_categorical:
                profile *= terms @ ((observed @ terms + 10) / (expected @ terms + 10))
            else:
                log_variances = np.log(profile * (observed + 10) / (expected + 10))
                coefficients = np.linalg.lstsq(terms, log_variances)[0]
                # A concave profile would give the extreme samples more weight on the evidence of their own residuals.
                columns = terms[:, int(coefficients[0] < 0) :]
                profile = np.exp(columns @ np.linalg.lstsq(columns, log_variances)[0])
            profile /= np.exp(np.log(profile).mean())
        return profile

    def holds_level(self, basis: ModelBasis, profile: Floats, points: Floats, priors: list[Floats]) -> bool:
        """Whether the test with equal variances holds its level, given each direction's prior over `points`."""

        def compute_log_level_factor(variances: Floats, probabilities: Floats) -> float:
            true_variance = variances @ basis.tested_leverage / basis.tested_count
            assumed_variance = variances @ (1 - basis.leverage) / basis.residual_df
            z = compute_critical_z(1 - TAIL_LEVEL) * np.sqrt(assumed_variance / true_variance)
            return float(np.log(probabilities @ compute_normal_p(z) / TAIL_LEVEL + 1e-9))

        shared = compute_log_level_factor(profile[None], np.ones(1))
        added = [
            compute_log_level_factor(profile * np.exp(np.outer(points, direction)), prior) - shared
            for direction, prior in zip(self.directions, priors, strict=True)
        ]
        if self.is_mildly_skewed:
            return bool(shared + sum(added) < np.log(_MAX_MILD_LEVEL_FACTOR))
        return bool(abs(shared + sum(added)) < np.log(MAX_LEVEL_FACTOR))

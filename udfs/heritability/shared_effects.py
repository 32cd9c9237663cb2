"""Non-genetic explanations of a probe that looks Mendelian: an offset shared by a family or a batch, or two peaks.

The mixture treats people as independent and has a fixed weight, so any of these raises Δl. Relatives are often
measured on one chip, so an offset of whole families needs no batch column to be suspected.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.genomics.covariates import is_batch_name, read_categories
from epiduck.genomics.pedigrees import Pedigree
from epiduck.udfs.core.jit import kernel
from epiduck.udfs.heritability import circuit, em, fitting
from epiduck.udfs.heritability.inputs import SamplesByPerson

# Ratios of the shared variance to the residual variance, at which likelihoods are profiled.
_VARIANCE_RATIOS = np.array([0, 0.05, 0.12, 0.25, 0.5, 1, 2, 4, 10, 30, 100, 1000])
# An explanation must exceed the mixture's log-likelihood by this much, which noise seldom does.
_MIN_GAIN = 4.0
# A polygenic model that exceeds the shared offset by this much shows that resemblance follows kinship.
_MIN_KINSHIP_GAIN = 3.0
# A probe with this Δl within groups is inherited, whatever their offsets.
_MIN_WITHIN_GAIN = 5.0
NO_EXPLANATION = (0, np.nan, np.inf)
_EM_ITERATIONS, _EM_TOLERANCE = 5, 0.3
_PLATFORM_NAME = re.compile(
    r"(?i)(?:\w+_)?(?:platform|array_?(?:type|version)|(?:sample|specimen|dna)_?(?:type|source))"
)
_FAMILY, _INDEPENDENT_PEAKS = "family", "two peaks"
# The other models estimate their weight, so they must also exceed the Mendelian model at this allele frequency.
_COMMON_FREQUENCY = 0.15


def is_batch(explanations: pa.Array) -> Bools:
    """Whether each value of `explained_by` is a batch. The association test holds its level for the other values."""
    names = explanations.cast(pa.string()).fill_null(_FAMILY)
    return ~np.asarray(pc.is_in(names, pa.array([_FAMILY, _INDEPENDENT_PEAKS])))


@dataclass(frozen=True)
class _GroupSums:
    """The count, mean and sum of squared deviations of the values in each group: probes by groups."""

    count: Floats
    mean: Floats
    squares: Floats

    @classmethod
    def from_values(cls, values: Floats, codes: Ints) -> Self:
        order = np.argsort(codes, kind="stable")
        is_finite, starts = np.isfinite(values[:, order]), np.unique(codes[order], return_index=True)[1]
        filled = np.where(is_finite, values[:, order], 0)
        terms = is_finite.astype(float), filled, filled * filled
        count, total, squares = terms if len(starts) == len(codes) else (np.add.reduceat(x, starts, 1) for x in terms)
        mean = total / np.maximum(count, 1)
        return cls(count, mean, np.maximum(squares - total * mean, 0))

    def fit_random_offsets(self, min_sd: Floats, ratios: Floats = _VARIANCE_RATIOS) -> Floats:
        """Return the maximum log-likelihood of a normal model with a random intercept per group."""
        inflation = 1 + ratios[:, None, None] * self.count
        weight = self.count / inflation
        between = (weight * self.mean**2).sum(axis=2) - (weight * self.mean).sum(axis=2) ** 2 / weight.sum(axis=2)
        squares, log_determinant = between + self.squares.sum(axis=1), np.log(inflation).sum(axis=2)
        return _profile_loglik(squares, log_determinant, self.count.sum(axis=1), min_sd)

    def fit_two_levels(self, parameters: Floats, min_sd: Floats) -> Floats:
        """Return the log-likelihood of two normals with a free weight, each holding whole groups, after EM."""
        return _run_two_level_em(*map(np.ascontiguousarray, (self.count, self.mean, self.squares, parameters, min_sd)))


@kernel
def _run_two_level_em(count: Floats, mean: Floats, squares: Floats, parameters: Floats, min_sd: Floats) -> Floats:
    logliks, sums = np.empty(len(count)), np.empty((2, 4))
    for probe in range(len(count)):
        mu0, mu1, weight = parameters[probe, 0], parameters[probe, 2], 0.3
        variance0, variance1, loglik = parameters[probe, 1] ** 2, parameters[probe, 3] ** 2, -np.inf
        for _ in range(_EM_ITERATIONS):
            log_weight0, log_weight1 = math.log1p(-weight), math.log(weight)
            log_scale0, log_scale1 = math.log(2 * math.pi * variance0), math.log(2 * math.pi * variance1)
            previous, loglik, product = loglik, 0.0, 1.0
            # By level: the weighted number of groups and of values, and the sums of deviations and of their squares.
            sums.fill(1e-9)
            for group in range(count.shape[1]):
                n = count[probe, group]
                if n == 0:
                    continue
                deviation0, deviation1 = mean[probe, group] - mu0, mean[probe, group] - mu1
                squares0 = squares[probe, group] + n * deviation0 * deviation0
                squares1 = squares[probe, group] + n * deviation1 * deviation1
                log0 = log_weight0 - (squares0 / variance0 + n * log_scale0) / 2
                log1 = log_weight1 - (squares1 / variance1 + n * log_scale1) / 2
                ratio = math.exp(-abs(log0 - log1)) if abs(log0 - log1) < 12 else 0.0
                loglik += max(log0, log1)
                product *= 1 + ratio
                if product > 1e100:
                    loglik, product = loglik + math.log(product), 1.0
                share1 = (1.0 if log1 > log0 else ratio) / (1 + ratio)
                _add_to_level(sums, 0, 1 - share1, n, deviation0, squares0)
                _add_to_level(sums, 1, share1, n, deviation1, squares1)
            loglik += math.log(product)
            if loglik - previous < _EM_TOLERANCE:
                break
            shift0, shift1 = sums[0, 2] / sums[0, 1], sums[1, 2] / sums[1, 1]
            variance0 = max(sums[0, 3] / sums[0, 1] - shift0 * shift0, min_sd[probe] ** 2)
            variance1 = max(sums[1, 3] / sums[1, 1] - shift1 * shift1, min_sd[probe] ** 2)
            mu0, mu1, weight = mu0 + shift0, mu1 + shift1, sums[1, 0] / (sums[0, 0] + sums[1, 0])
        logliks[probe] = loglik
    return logliks


@kernel(no_cpython_wrapper=True, forceinline=True)
def _add_to_level(sums: Floats, level: int, share: float, count: float, deviation: float, squares: float) -> None:
    sums[level, 0] += share
    sums[level, 1] += share * count
    sums[level, 2] += share * count * deviation
    sums[level, 3] += share * squares


def _profile_loglik(squares: Floats, log_determinant: Floats, count: Floats | int, min_sd: Floats) -> Floats:
    """Maximise a normal log-likelihood over the residual variance, and over the first axis of the arguments."""
    variance = np.maximum(squares / count, min_sd**2)
    return np.asarray(-(count * np.log(2 * np.pi * variance) + squares / variance + log_determinant).min(axis=0) / 2)


@dataclass(frozen=True)
class SharedEffects:
    """`codes_by_name` gives each typed person's group, for the family and for each batch column of the sheet."""

    pedigree: Pedigree
    person_indices: list[int]
    codes_by_name: dict[str, Ints]
    # Maps M-values to `fitting.COLUMNS`.
    fit_models: Callable[[Floats], Floats]

    @classmethod
    def from_samples(cls, pedigree: Pedigree, typed: SamplesByPerson, fit_models: Callable[[Floats], Floats]) -> Self:
        sheet = typed.cohort.sheet.take(typed.starts)
        family = np.unique([pedigree.ids[person][0] for person in typed.person_indices], return_inverse=True)[1]
        codes_by_name = {_FAMILY: family}
        for name in sheet.column_names:
            if (is_batch_name(name) or _PLATFORM_NAME.fullmatch(name)) and not name.lower().startswith("family"):
                codes = read_categories(sheet, name).codes
                if 2 <= len(np.unique(codes)) <= len(codes) / 2:
                    codes_by_name[name] = codes
        return cls(
            pedigree, typed.person_indices, codes_by_name | {_INDEPENDENT_PEAKS: np.arange(len(family))}, fit_models
        )

    @property
    def names(self) -> list[str]:
        return list(self.codes_by_name)

    def explain_marks(
        self, m_values: Floats, parameters: Floats, ll_mendel: Floats, ll_mix: Floats, min_sd: Floats
    ) -> Floats:
        """For each probe: an explanation's number, its log-likelihood, and an upper bound of Δl.

        The number is 1 + the index in `names` of a model that exceeds the Mendelian one, or 0. The bound is the Δl
        within groups, for a mark that segregates in spite of their offsets. `parameters` are of the Mendelian fit.
        """
        results = np.tile(NO_EXPLANATION, (len(m_values), 1))
        threshold = np.maximum(ll_mendel, ll_mix + _MIN_GAIN)
        for number, (name, codes) in enumerate(self.codes_by_name.items(), 1):
            # Only a Δl that could mislead is examined, which is any above 0 if a batch may coincide with disease.
            is_independent = name == _INDEPENDENT_PEAKS
            probes = np.flatnonzero(ll_mendel > ll_mix + _MIN_GAIN * (is_independent or name == _FAMILY))
            values, ratios = m_values[probes], _VARIANCE_RATIOS[: 1 if is_independent else None]
            sums, floor = _GroupSums.from_values(values, codes), min_sd[probes]
            loglik = np.maximum(sums.fit_random_offsets(floor, ratios), sums.fit_two_levels(parameters[probes], floor))
            is_better = loglik > threshold[probes]
            base, log_ratios = fitting.compute_log_densities(values[is_better], parameters[probes[is_better]])
            ll_common = base.sum(axis=1) + em.evaluate_circuit(self._common_allele_circuit, log_ratios)[0]
            is_better[is_better] = loglik[is_better] > ll_common
            is_better[is_better] = ~self._follows_kinship(values[is_better], codes, floor[is_better], ratios)
            if not is_independent:
                within = self._compute_delta_l_within(values[is_better], codes)
                segregates = within > _MIN_WITHIN_GAIN
                retained = probes[is_better][segregates]
                results[retained, 2] = np.minimum(results[retained, 2], within[segregates])
                is_better[is_better] = ~segregates
            explained = probes[is_better]
            results[explained, 0], results[explained, 1] = number, loglik[is_better]
            threshold[explained] = loglik[is_better]
        return results

    def _compute_delta_l_within(self, values: Floats, codes: Ints) -> Floats:
        """Return Δl after each group's offset is subtracted."""
        if not len(values):
            return np.zeros(0)
        quantiles = np.empty((3, *values.shape))
        for code in np.unique(codes):
            ordered = np.sort(values[:, codes == code], axis=1)
            last = np.maximum(np.isfinite(ordered).sum(axis=1) - 1, 0)
            indices = np.rint(np.outer([0.3, 0.5, 0.7], last)).astype(np.int64)
            quantiles[:, :, codes == code] = ordered[np.arange(len(values)), indices, None]
        # Carriers may be half of a group, so its offset is a quantile on the side away from them.
        is_right_skewed = np.nansum((values - quantiles[1]) ** 3, axis=1, keepdims=True) > 0
        estimates = self.fit_models(values - np.where(is_right_skewed, quantiles[0], quantiles[2]))
        fits = dict(zip(fitting.COLUMNS, estimates.T, strict=True))
        return np.asarray(fits["ll_mendel"] - fits["ll_mix"])

    def _follows_kinship(self, values: Floats, codes: Ints, min_sd: Floats, ratios: Floats) -> Bools:
        """Whether a polygenic model exceeds the shared offset. This retains common variants."""
        if not len(values):
            return np.zeros(0, bool)
        family = self.codes_by_name[_FAMILY]
        # The rotation needs complete data, so both models get the family's mean in place of a missing value.
        values = values - np.nanmean(values, axis=1, keepdims=True)
        values = np.where(np.isfinite(values), values, _GroupSums.from_values(values, family).mean[:, family])
        rotated = np.hstack([values[:, members] @ vectors for members, _, vectors in self._kinship_spectra])
        ones = np.concatenate([vectors.sum(axis=0) for _, _, vectors in self._kinship_spectra])
        inflation = 1 + _VARIANCE_RATIOS[:, None] * np.concatenate([scales for _, scales, _ in self._kinship_spectra])
        precision = 1 / inflation
        squares = precision @ (rotated**2).T - (precision * ones @ rotated.T) ** 2 / (precision @ ones**2)[:, None]
        polygenic = _profile_loglik(squares, np.log(inflation).sum(axis=1, keepdims=True), values.shape[1], min_sd)
        return polygenic > _GroupSums.from_values(values, codes).fit_random_offsets(min_sd, ratios) + _MIN_KINSHIP_GAIN

    @cached_property
    def _common_allele_circuit(self) -> circuit.Circuit:
        return circuit.build_mendelian_circuit(self.pedigree.families, self.person_indices, _COMMON_FREQUENCY, None)

    @cached_property
    def _kinship_spectra(self) -> list[tuple[Ints, Floats, Floats]]:
        """For each family: its typed members' columns, and the eigenvalues and eigenvectors of their relatedness."""
        spectra = []
        for family in self.pedigree.families:
            people = np.array(list(family.genome))
            is_typed = np.isin(people, self.person_indices)
            scales, vectors = np.linalg.eigh(2 * family.compute_kinship()[np.ix_(is_typed, is_typed)])
            spectra.append((np.searchsorted(self.person_indices, people[is_typed]), np.maximum(scales, 0), vectors))
        return spectra

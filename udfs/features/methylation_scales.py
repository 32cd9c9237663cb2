"""Selection of the scale, β or M, on which methylation is analysed."""

from functools import partial
from typing import Literal

from epiduck.common.arrays import Floats
from epiduck.common.messages import EpiduckError
from epiduck.common.parallel import split_range
from epiduck.genomics.assays import convert_beta_to_m
from epiduck.genomics.matrix import Matrix
from epiduck.udfs.features.scaled_matrix import ScaledMatrix

type Scale = Literal["beta", "m"]


def scale_methylation(source: Matrix, scale: Scale | None) -> ScaledMatrix:
    """Return `source` on `scale`, which defaults to the ingested scale."""
    if (scale or get_ingested_scale(source)) == "beta":
        return ScaledMatrix(source, "beta", "beta")
    if source.is_stored("m_value"):
        return ScaledMatrix(source, "m_value", "m")
    return ScaledMatrix(source, "beta", "m", lambda _: partial(convert_to_m_values, source.name))


def get_ingested_scale(source: Matrix) -> Scale:
    return "m" if source.is_stored("m_value") and not source.is_stored("beta") else "beta"


def convert_to_m_values(name: str, beta: Floats) -> Floats:
    """Overwrite β with M. The range is validated first, because the conversion would silently clip other values."""
    # Normalisation can leave β slightly outside [0, 1].
    for invalid_value in beta[(beta < -0.5) | (beta > 1.5)][:1]:
        raise EpiduckError(f"{name} has a beta of {invalid_value:g}. If these are M-values, name the column m_value.")
    # Small slices keep the temporary arrays in the CPU cache.
    for run in split_range(len(beta), max(8192 // beta.shape[1], 1)):
        beta[run] = convert_beta_to_m(beta[run])
    return beta

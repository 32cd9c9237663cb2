"""The tables that are a matrix of features by samples."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from epiduck.common.arrays import Floats

# β is clipped to this distance from 0 and 1 when M is derived, which bounds M at ±19.93.
BETA_MARGIN = 1e-6


def convert_beta_to_m(beta: Floats) -> Floats:
    clipped = np.clip(beta, BETA_MARGIN, 1 - BETA_MARGIN)
    m_value: Floats = np.log2(clipped / (1 - clipped))
    return m_value


def convert_m_to_beta(m_value: Floats) -> Floats:
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp2(-m_value)))


@dataclass(frozen=True)
class DerivedValue:
    """A value that is computed from the `source` value where only that one is stored."""

    source: str
    compute: Callable[[Floats], Floats]
    sql: str


@dataclass(frozen=True)
class Assay:
    """Columns are given with their SQL types. A cell exists where its first value, stored or derived, does."""

    name: str
    keys: Mapping[str, str]
    values: Mapping[str, str]
    # Text columns that hold one value for a whole table.
    attributes: tuple[str, ...] = ()
    derived: Mapping[str, DerivedValue] = field(default_factory=dict)
    # A key that distinguishes features with the same position, numbered in row order where a relation lacks them.
    counter: str | None = None
    sparse: bool = False

    @property
    def single_precision(self) -> bool:
        return "FLOAT" in self.values.values()


_POSITION = {"chrom": "VARCHAR", "pos": "BIGINT"}
_SITE = {**_POSITION, "ref": "VARCHAR", "alt": "VARCHAR"}
_CLIPPED_BETA = f"least(greatest(beta::DOUBLE, {BETA_MARGIN}), 1 - {BETA_MARGIN})"

ASSAYS = {
    assay.name: assay
    for assay in (
        Assay(
            "methylation",
            {"probe_id": "VARCHAR"},
            {"beta": "FLOAT", "m_value": "FLOAT", "depth": "INTEGER", "detection_p": "FLOAT"},
            ("build",),
            {
                "beta": DerivedValue("m_value", convert_m_to_beta, "1 / (1 + pow(2, -m_value::DOUBLE))"),
                "m_value": DerivedValue("beta", convert_beta_to_m, f"log2({_CLIPPED_BETA} / (1 - {_CLIPPED_BETA}))"),
            },
        ),
        Assay(
            "intensities",
            {"probe_id": "VARCHAR"},
            {"methylated": "FLOAT", "unmethylated": "FLOAT"},
        ),
        Assay("expression", {"gene": "VARCHAR"}, {"value": "DOUBLE"}, ("scale",)),
        Assay("log_ratios", {**_POSITION, "marker": "BIGINT"}, {"log2_ratio": "DOUBLE"}, ("build",), counter="marker"),
        Assay(
            "allele_counts",
            _SITE,
            dict.fromkeys(("ref_count", "alt_count", "a_count", "c_count", "g_count", "t_count"), "BIGINT"),
            ("build", "sites"),
            sparse=True,
        ),
        Assay("genotypes", _SITE, {"dosage": "DOUBLE"}, ("build",), sparse=True),
    )
}
KEY_COLUMNS = {name: sql_type for assay in ASSAYS.values() for name, sql_type in assay.keys.items()}
VALUE_COLUMNS = [name for assay in ASSAYS.values() for name in assay.values]


def find_assay(columns: Collection[str]) -> Assay | None:
    """The first assay whose keys, and one of whose measured values, are among `columns`."""
    for assay in ASSAYS.values():
        has_keys = all(key in columns or key == assay.counter for key in assay.keys)
        if has_keys and any(value in columns for value in list(assay.values)[:2]):
            return assay
    return None

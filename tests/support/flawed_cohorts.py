"""Simulated cohorts, each with one flaw of real ones, and every assay derived from the same errors.

The last `PLANTED_FRACTION` of an assay's features follow the cohort's `effect`. The others are null.
"""

from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa

FEATURE_COUNTS = {"methylation": 2000, "expression": 2000, "bisulfite": 1000, "segments": 300, "allele_counts": 150}
FEATURE_COUNTS["sheet"] = 120
PLANTED_FRACTION = 0.15
_ERROR_ROWS = max(FEATURE_COUNTS.values())


@dataclass(frozen=True)
class FlawedCohort:
    sheet: pd.DataFrame
    # Features by samples, with a standard deviation near 1.
    errors: np.ndarray
    # What a planted feature adds to each sample's error.
    effect: np.ndarray
    # The assays that the flaw can affect, and the sheet's columns that an analysis must adjust for.
    assays: tuple = tuple(FEATURE_COUNTS)
    covariates: tuple = ()
    depth: np.ndarray | float = 1.0
    failure_rate: np.ndarray | float = 0.0
    # Whether the null features differ between the groups in distribution, although not in mean.
    differs_in_spread: bool = False
    tables: dict = field(default_factory=dict)


def create_cohort(rng, is_case, effect_size, subject=None, cluster=None, correlation=0.0):
    """Errors are correlated within `cluster`, by default the subject. The trait and survival follow the groups."""
    size = len(is_case)
    subject = np.arange(size) if subject is None else subject
    cluster = subject if cluster is None else cluster
    sheet = {"sample_id": [f"s{i:03}" for i in range(size)], "subject_id": [f"p{i:03}" for i in subject]}
    sheet["status"] = np.where(is_case, "case", "control")
    sheet["grade"] = np.where(is_case, "high", np.where(cluster // 2 % 2, "low", "medium"))
    sheet["dose"] = is_case + rng.normal(0, 0.3, size)[cluster]
    first_is_case = is_case[np.unique(subject, return_index=True)[1]]
    sheet["time"] = rng.exponential(np.where(first_is_case, 1, 3))[subject]
    sheet["died"] = (rng.random(size) < 0.8)[subject]
    shared, own = rng.normal(size=(2, _ERROR_ROWS, size))
    errors = np.sqrt(correlation) * shared[:, cluster] + np.sqrt(1 - correlation) * own
    return FlawedCohort(pd.DataFrame(sheet), errors, effect_size * is_case)


def add_columns(cohort, **columns):
    return replace(cohort, sheet=cohort.sheet.assign(**columns))


def simulate_no_flaw(rng):
    return create_cohort(rng, np.arange(60) < 30, 1.0)


def simulate_repeated_visits(rng):
    """20 subjects with 4 visits. Features differ in how much of their variance is the subject's."""
    subject = np.arange(80) // 4
    return create_cohort(rng, subject < 10, 1.6, subject, correlation=rng.uniform(0.2, 0.9, (_ERROR_ROWS, 1)))


def simulate_partial_pairs(rng):
    """20 pairs and 20 unpaired cases."""
    subject = np.r_[np.arange(40) // 2, 20:40]
    return create_cohort(rng, (np.arange(60) % 2 == 1) | (subject >= 20), 0.7, subject, correlation=0.7)


def simulate_families(rng):
    """12 case and 13 control families of 5 siblings, with heritabilities up to 1."""
    family = np.arange(125) // 5
    cohort = create_cohort(rng, family < 12, 1.0, cluster=family, correlation=rng.uniform(0.2, 0.5, (_ERROR_ROWS, 1)))
    names = pd.Series(family).map("k{}".format)
    children = {"individual_id": cohort.sheet.subject_id, "father_id": names + "f", "mother_id": names + "m"}
    parents = [
        pd.DataFrame({"family_id": names.unique(), "individual_id": names.unique() + suffix, "sex": sex})
        for suffix, sex in (("f", "male"), ("m", "female"))
    ]
    pedigree = pd.concat([pd.DataFrame({"family_id": names, **children, "sex": "female"}), *parents])
    return replace(cohort, tables={"pedigree": pedigree}, assays=cohort.assays[:-1])


def simulate_matched_normals(rng):
    """Each tumour has a normal with its subject's columns, and normals are more often assayed for cases."""
    subject = np.r_[0:60, 0:35]
    cohort = create_cohort(rng, subject < 30, 1.0, subject, correlation=0.5)
    is_normal = np.arange(95) >= 60
    cohort = add_columns(cohort, tissue=np.where(is_normal, "normal", "tumour"))
    return replace(cohort, errors=cohort.errors - is_normal, effect=cohort.effect * ~is_normal)


def simulate_unequal_spread(rng):
    """15 cases with twice the standard deviation of 100 controls."""
    is_case = np.arange(115) < 15
    cohort = create_cohort(rng, is_case, 2.0)
    errors = cohort.errors * (1 + is_case)
    return replace(cohort, errors=errors, differs_in_spread=True, assays=("methylation", "expression"))


def simulate_skewed_trait(rng):
    """A log-normal trait, and errors with heavy tails."""
    dose = rng.lognormal(0, 1.2, 80)
    cohort = add_columns(create_cohort(rng, dose > np.median(dose), 0), dose=dose)
    errors = rng.standard_t(4, cohort.errors.shape) / np.sqrt(2)
    return replace(cohort, errors=errors, effect=0.7 * dose / dose.std(), assays=cohort.assays[:3])


def simulate_numeric_batch(rng):
    """Plates 1, 2 and 3, of which the second has most of the cases and the shortest survival."""
    plate = np.repeat([1, 2, 3, 1, 2, 3], [5, 20, 5, 13, 4, 13])
    cohort = create_cohort(rng, np.arange(60) < 30, 1.2)
    cohort = add_columns(cohort, plate=plate, time=rng.exponential(np.where(plate == 2, 1, 3)))
    errors = cohort.errors + rng.normal(size=(_ERROR_ROWS, 4))[:, plate]
    return replace(cohort, errors=errors, covariates=("plate",), assays=cohort.assays[:3])


def simulate_failed_detection(rng):
    """At a fifth of the probes, 25% of the cases' values and 2% of the controls' fail detection and read about 0.5."""
    cohort = simulate_no_flaw(rng)
    rates = np.outer(np.arange(_ERROR_ROWS) % 5 == 0, np.where(cohort.effect > 0, 0.25, 0.02))
    return replace(cohort, failure_rate=rates, assays=("methylation",))


def simulate_unequal_depth(rng):
    """Cases are sequenced four times as deeply."""
    cohort = simulate_no_flaw(rng)
    depth = np.where(cohort.effect > 0, 2, 0.5)
    return replace(cohort, depth=depth, assays=("expression", "bisulfite", "allele_counts"))


def simulate_unbalanced_sex(rng):
    """A third of the cases and no control are men, and a tenth of the features are on X."""
    is_male, is_on_x = np.arange(60) < 10, np.arange(_ERROR_ROWS) < _ERROR_ROWS // 10
    cohort = add_columns(simulate_no_flaw(rng), sex=np.where(is_male, "male", "female"))
    names, chrom = _name_features(_ERROR_ROWS), np.where(is_on_x, "chrX", "chr1")
    positions = {"chrom": chrom, "pos": 10**7, "start_pos": 10**7, "end_pos": 10**7 + 1}
    tables = {
        "probes": pd.DataFrame({"probe_id": names, **positions}),
        "genes": pd.DataFrame({"gene": names, **positions}),
    }
    errors = cohort.errors - 6 * np.outer(is_on_x, is_male)
    return replace(cohort, errors=errors, tables=tables, assays=cohort.assays[:3])


FLAWS = {
    name.removeprefix("simulate_"): function
    for name, function in list(globals().items())
    if name.startswith("simulate_")
}


@cache
def get_cohort(flaw):
    return FLAWS[flaw](np.random.default_rng(list(flaw.encode())))


def count_null_features(assay):
    return round(FEATURE_COUNTS[assay] * (1 - PLANTED_FRACTION))


def _name_features(count):
    return np.array([f"f{index:05}" for index in range(count)])


@cache
def get_assay_values(flaw, assay):
    """The assay's value columns, each as features by samples."""
    cohort, rng, count = get_cohort(flaw), np.random.default_rng(list(assay.encode())), FEATURE_COUNTS[assay]
    signs = np.where(np.arange(count) < count_null_features(assay), 0, rng.choice([-1, 1], count))
    latent = cohort.errors[:count] + np.outer(signs, cohort.effect)
    std_devs = 0.35 * rng.lognormal(0, 0.25, (count, 1))
    m_values = rng.choice([-3, 3], (count, 1)) + rng.normal(size=(count, 1)) + std_devs * latent
    if assay == "methylation":
        has_failed = rng.random(latent.shape) < cohort.failure_rate
        m_values = np.where(has_failed, rng.normal(0, 0.3, latent.shape), m_values)
        return {"beta": 1 / (1 + 2**-m_values), "detection_p": np.where(has_failed, 0.3, 0.0)}
    if assay == "bisulfite":
        depth = rng.poisson(20 * cohort.depth, latent.shape) + 1
        return {"beta": rng.binomial(depth, 1 / (1 + 2**-m_values)) / depth, "depth": depth}
    if assay == "expression":
        factors = np.exp(0.2 * latent)
        return {"value": rng.poisson(rng.lognormal(3, 2.5, (count, 1)) * cohort.depth * factors).astype(float)}
    if assay == "segments":
        return {"seg_mean": np.where(latent > 0.7, 0.6, 0.0)}
    if assay == "allele_counts":
        subject = pd.factorize(cohort.sheet.subject_id)[0]
        expressed, silenced = (rng.random((2, *latent.shape)) < 0.5)[:, :, subject]
        silenced_fraction = np.where(latent > 0.7, 0.35, 0.02)
        depth = rng.poisson(50 * cohort.depth, latent.shape) + 1
        alt = rng.binomial(depth, 0.002 + 0.996 * (expressed * (1 - silenced_fraction) + silenced * silenced_fraction))
        return {"ref_count": depth - alt, "alt_count": alt}
    return {"value": cohort.errors[:count]}


def load_assay(db, flaw, assay):
    """Create `samples`, the assay's default table and the cohort's other tables."""
    cohort, values = get_cohort(flaw), get_assay_values(flaw, assay)
    feature, sample = np.indices(next(iter(values.values())).shape).reshape(2, -1)
    names = pa.array(_name_features(FEATURE_COUNTS[assay])).take(feature)
    columns = {"sample_id": pa.array(cohort.sheet.sample_id, pa.string()).take(sample), "name": names, "index": feature}
    db.register("_cells", pa.table(columns | {name: array.ravel() for name, array in values.items()}))
    sheet = cohort.sheet
    if assay == "sheet":
        # Clinical columns belong to the subject, so each takes the value of the subject's first sample.
        features = pd.DataFrame(values["value"].T, columns=_name_features(FEATURE_COUNTS[assay]))
        sheet = sheet.join(features.groupby(sheet.subject_id).transform("first"))
    for name, table in {"samples": sheet, **cohort.tables}.items():
        db.register("_table", table)
        db.execute(f"CREATE TABLE {name} AS FROM _table")
    name, keys = {
        "expression": ("expression", "name AS gene, 'counts' AS scale"),
        "segments": (
            "segments",
            "'chr1' AS chrom, index * 100000 + 1 AS start_pos, start_pos + 99999 AS end_pos, 50 AS n_markers",
        ),
        "allele_counts": ("allele_counts", "'chr1' AS chrom, index + 1 AS pos, 'A' AS ref, 'G' AS alt"),
    }.get(assay, ("methylation", "name AS probe_id"))
    db.execute(f"CREATE TABLE {name} AS SELECT {keys}, * EXCLUDE (name, index) FROM _cells")
    if assay == "segments":
        db.execute("CREATE TABLE bins AS SELECT DISTINCT chrom, start_pos, end_pos FROM segments")
    if assay == "allele_counts":
        db.execute(
            "CREATE TABLE known AS FROM allele_counts SELECT DISTINCT chrom, pos, ref, alt, 0.5 ref_freq, 0.97 i_hat"
        )

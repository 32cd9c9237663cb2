"""Heritable marks on data with failed probes, batches, two platforms and ascertained families."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pytest import approx
from scipy import optimize
from support.heritability_data import create_tables, make_long_table, query_frame

from epiduck.demo.families import Families, simulate_paper_design

N_MARKS, N_NULL = 30, 120


class FamilySimulation:
    """The first N_MARKS probes are inherited, and the other N_NULL are not."""

    def __init__(self, db, seed):
        self.db, self.rng = db, np.random.default_rng(seed)
        self.families, self.typed = simulate_paper_design(self.rng)
        self.ids, self.family = self.families.ids[self.typed], self.families.family[self.typed]
        self.m_values = self.rng.normal(-3, 0.3, (N_MARKS + N_NULL, len(self.typed)))
        shares = np.linspace(0.25, 0.8, N_MARKS)
        self.m_values[:N_MARKS] += 2.5 * self.families.simulate_carriers(N_MARKS, shares, self.rng)[:, self.typed]
        self.affected, self.age = self.families.simulate_disease(np.zeros(len(self.families)), self.rng)

    def fit_marks(self, options="", **sheet):
        create_tables(
            self.db,
            pedigree=self.families.to_table(affected=self.affected, age=self.age),
            methylation=make_long_table(self.m_values, self.ids),
            samples=pd.DataFrame({"sample_id": self.ids, **sheet}),
        )
        return query_frame(self.db, f"FROM heritable_marks({options})", "probe_id")


def assert_only_marks_score(fits, max_false=0):
    assert (fits.delta_l[:N_MARKS] > 0).all()
    assert (fits.delta_l[N_MARKS:] > 5).mean() <= max_false
    assert (fits.delta_l[fits.explained_by.notna()] < 0).all()


@pytest.mark.parametrize("offsets", ["chips", "two platforms"])
def test_an_offset_shared_within_families_is_not_inheritance(db, offsets):
    study = FamilySimulation(db, 1)
    shape = len(study.m_values), 25
    shifts = (
        study.rng.normal(0, 0.4, shape)
        if offsets == "chips"
        else (study.rng.random(shape) < 0.2) * study.rng.uniform(0.4, 1.5, (shape[0], 1))
    )
    study.m_values += shifts[:, study.family]
    study.m_values[study.rng.random(study.m_values.shape) < 0.02] = np.nan
    fits = study.fit_marks()
    assert_only_marks_score(fits, max_false=0.01)
    assert sorted(fits["rank"][:N_MARKS]) == list(range(1, N_MARKS + 1))
    assert set(fits.explained_by.dropna()) == {"family"}
    paper = study.fit_marks("method := 'paper'")
    assert (paper.delta_l[N_MARKS:] > 10).sum() > 20 and paper.explained_by.isna().all()


@pytest.mark.parametrize("column", ["Sentrix_ID", "platform"])
def test_a_batch_of_cases_that_splits_families_gives_no_risk_mark(db, column):
    study = FamilySimulation(db, 2)
    batch = (study.affected[study.typed] & (study.family < 20)) | (study.family < 4)
    study.m_values[N_MARKS:] += batch * study.rng.uniform(-2, 2, (N_NULL, 1))
    fits = study.fit_marks(**{column: batch + 1})
    assert_only_marks_score(fits)
    assert column in set(fits.explained_by)
    assert query_frame(db, "FROM heritable_risk_marks").empty
    db.execute("CREATE TABLE fitted AS FROM heritable_marks()")
    tested = query_frame(db, "FROM mark_association(marks := 'fitted')")
    assert set(tested.probe_id) == set(fits.index[fits.explained_by != column]) == set(fits.index[fits["rank"].notna()])


def test_two_large_peaks_are_not_inheritance_but_a_common_variant_is(db):
    study = FamilySimulation(db, 3)
    study.m_values[N_MARKS:] += 2.5 * (study.rng.random((N_NULL, 210)) < study.rng.uniform(0.2, 0.5, (N_NULL, 1)))
    assert_only_marks_score(study.fit_marks(), max_false=0.01)
    founders = study.rng.random((2, N_NULL, len(study.families))) < 0.3
    alleles = sum(study.families.drop_alleles(half, study.rng).astype(int) for half in founders)
    study.m_values[N_MARKS:] = 2 * alleles[:, study.typed] + study.rng.normal(-2, 0.3, (N_NULL, 210))
    assert study.fit_marks().explained_by.notna().mean() < 0.05


def test_the_shared_likelihood_agrees_with_a_multivariate_normal(db):
    study = FamilySimulation(db, 4)
    study.m_values = study.m_values[-2:] + study.rng.normal(0, 0.4, (2, 25))[:, study.family]

    def compute_loss(x, values):
        groups = [values[study.family == family] for family in np.unique(study.family)]
        covariances = [np.exp(x[1]) * np.eye(len(group)) + np.exp(x[2]) for group in groups]
        squares = sum((g - x[0]) @ np.linalg.solve(c, g - x[0]) for g, c in zip(groups, covariances, strict=True))
        return (squares + sum(np.linalg.slogdet(2 * np.pi * c)[1] for c in covariances)) / 2

    expected = np.array([-optimize.minimize(compute_loss, [-3, -2.4, -1.8], m, tol=1e-3).fun for m in study.m_values])
    # The variance ratio is profiled on a grid.
    assert study.fit_marks().ll_shared.to_numpy() == approx(expected - 0.4, abs=0.41)


def test_values_that_fail_detection_in_some_families_are_missing(db):
    study = FamilySimulation(db, 5)
    carriers = study.families.simulate_carriers(len(study.m_values), 0.3, study.rng)[:, study.typed]
    has_failed = carriers & (np.arange(len(carriers))[:, None] >= N_MARKS)
    study.m_values[has_failed] = np.nan
    expected = study.fit_marks()
    cells = make_long_table(np.where(has_failed, study.rng.normal(0, 0.2, has_failed.shape), study.m_values), study.ids)
    create_tables(db, methylation=cells.append_column("detection_p", pa.array(0.3 * has_failed.ravel())))
    fits = query_frame(db, "FROM heritable_marks()", "probe_id")
    pd.testing.assert_frame_equal(fits, expected)
    assert_only_marks_score(fits)


def test_tumours_of_relatives_are_left_out(db):
    study = FamilySimulation(db, 6)
    expected = study.fit_marks(tissue="blood", subject_id=study.ids)
    db.execute("""
        INSERT INTO samples SELECT sample_id || '-T', 'tumour', subject_id FROM samples WHERE sample_id < 'F09';
        INSERT INTO methylation SELECT probe_id, sample_id || '-T', 2 FROM methylation WHERE sample_id < 'F09'""")
    pd.testing.assert_frame_equal(query_frame(db, "FROM heritable_marks()", "probe_id"), expected)


def test_p_value_holds_its_level_in_families_recruited_for_three_cases(db):
    rng, p_values = np.random.default_rng(7), []
    for _ in range(3):
        families = Families.simulate([16] * 150, rng)
        affected, age = families.simulate_disease(1.2 * families.simulate_polygenic_scores(1, rng)[0] - 0.5, rng)
        is_recruited = np.isin(families.family, np.flatnonzero(np.bincount(families.family, affected) >= 3)[:25])
        # Cases are typed more often than their relatives.
        typed = np.flatnonzero(is_recruited & (rng.random(len(families)) < np.where(affected, 0.9, 0.4)))
        m_values = 2.5 * families.simulate_carriers(400, 0.5, rng)[:, typed] + rng.normal(0, 0.4, (400, len(typed)))
        pedigree = families.to_table(affected=affected, age=age).filter(is_recruited)
        create_tables(db, pedigree=pedigree, methylation=make_long_table(m_values, families.ids[typed]))
        p_values += list(query_frame(db, "FROM mark_association()").p_value)
    assert len(p_values) > 1150 and 0.02 < np.mean(np.array(p_values) < 0.05) < 0.07 and min(p_values) > 5e-5

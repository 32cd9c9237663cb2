"""The type I error rate of mark_association() for marks that are independent of disease.

`PYTHONPATH=tests python -m support.heritability_levels [DRAWS]` prints the table in docs/heritability.md.
"""

import sys

import duckdb
import numpy as np
from support.heritability_data import create_tables, make_long_table, query_frame

import epiduck
from epiduck.demo.families import simulate_paper_design

MARKS_PER_KIND = 200
MARKS = ("rare", "from the founding couple", "common", "uncertain", "shared by a family")
DISEASES = ("no clustering", "polygenes", "shared frailty", "an unlinked gene", "rare, with polygenes", "ascertained")


class NullStudy:
    """Five kinds of mark, chosen by Δl and fitted once. Ages are tied to five years, and a familial covariate acts."""

    def __init__(self, db, seed):
        self.db, self.rng = db, np.random.default_rng(seed)
        self.families, self.typed = families, typed = simulate_paper_design(self.rng)
        rng, count = self.rng, 2 * MARKS_PER_KIND
        founders = rng.random((count, len(families))) < rng.uniform(0.02, 0.4, (count, 1))
        kinds = [
            families.simulate_carriers(count, 0.08, rng),
            families.simulate_carriers(count, 0.6, rng),
            families.drop_alleles(founders, rng),
            families.simulate_carriers(count, 0.4, rng) / 4,
            (rng.random((count, 25)) < 0.25)[:, families.family],
        ]
        m = 3.0 * np.vstack(kinds)[:, typed] + rng.normal(-2, 0.4, (5 * count, len(typed)))
        create_tables(db, pedigree=families.to_table(), cells=make_long_table(m, families.ids[typed]))
        db.execute(f"""
            CREATE OR REPLACE TABLE chosen AS
            FROM heritable_marks(source := 'cells', mask := false)
            QUALIFY rank() OVER (PARTITION BY probe_id[3:]::INT // {count} ORDER BY ll_mix - ll_mendel, probe_id)
                <= {MARKS_PER_KIND};
            CREATE OR REPLACE TABLE methylation AS FROM cells SEMI JOIN chosen USING (probe_id)""")

    def simulate_p_values(self, disease):
        """p_value and p_lrt, by kind of mark, for one draw of the disease."""
        families, rng = self.families, self.rng
        everyone = np.arange(len(families))
        is_descendant = (families.father >= 0) | (everyone - np.searchsorted(families.family, families.family) < 2)
        polygenes, weight = families.simulate_polygenic_scores(2, rng)
        log_hazard = [
            0,
            1.2 * polygenes,
            rng.normal(size=25)[families.family],
            2.3 * families.simulate_carriers(1, 0.8, rng)[0] - 0.7,
            1.2 * polygenes - 2,
            1.5 * is_descendant + 1.5 * np.isin(everyone, self.typed) - 2,
        ][DISEASES.index(disease)]
        affected, age = families.simulate_disease(log_hazard + 0.5 * weight, rng)
        create_tables(self.db, pedigree=families.to_table(affected=affected, age=5 * np.ceil(age / 5), weight=weight))
        results = query_frame(
            self.db, "FROM mark_association(marks := 'chosen', covariates := ['weight'], mask := false)", "probe_id"
        )
        return results[["p_value", "p_lrt"]].to_numpy(float).T.reshape(2, len(MARKS), -1)


def main(draws=50):
    results = {disease: [] for disease in DISEASES}
    for seed in range(4):
        study = NullStudy(epiduck.register(duckdb.connect()), seed)
        for disease, drawn in results.items():
            drawn += [study.simulate_p_values(disease) for _ in range(draws)]
    print(f"{4 * draws * len(MARKS) * MARKS_PER_KIND:,} tests in each row\n")
    print(
        "| Disease | `p_value` < 0.05 | by kind of mark | < 5e-5, per 100,000 | `p_lrt` < 0.05 | < 5e-5, per 100,000 |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for disease, drawn in results.items():
        score_p, paper = np.moveaxis(drawn, 1, 0)
        kinds = (score_p < 0.05).mean(axis=(0, 2))
        cells = [
            f"{(score_p < 0.05).mean():.3f}",
            f"{kinds.min():.3f}–{kinds.max():.3f}",
            f"{(score_p < 5e-5).mean() * 1e5:.1f}",
        ]
        print(f"| {disease} | {' | '.join(cells)} | {(paper < 0.05).mean():.3f} | {(paper < 5e-5).mean() * 1e5:.0f} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

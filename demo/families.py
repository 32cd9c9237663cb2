"""Simulated multiple-case families, with alleles and disease, for the demo, tests and benchmarks."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Bools, Floats, Ints


@dataclass(frozen=True)
class Families:
    """Pedigrees as arrays over individuals. Parents precede their children; a founder's parent indices are -1."""

    family: Ints
    father: Ints
    mother: Ints
    female: Bools

    @classmethod
    def simulate(cls, sizes: list[int], rng: np.random.Generator) -> Families:
        """Simulate one family per size: one founding couple, whose descendants mate in order until it is reached."""
        individuals: list[tuple[int, int, int, bool]] = []
        for family, size in enumerate(sizes):
            first_index, unmarried = len(individuals), [len(individuals)]
            individuals.append((family, -1, -1, True))
            while len(individuals) - first_index < size - 1:
                parent, mate = unmarried.pop(0), len(individuals)
                individuals.append((family, -1, -1, not individuals[parent][3]))
                father, mother = (mate, parent) if individuals[parent][3] else (parent, mate)
                for _ in range(min(int(rng.integers(2, 6)), size - (len(individuals) - first_index))):
                    unmarried.append(len(individuals))
                    individuals.append((family, father, mother, bool(rng.uniform() < 0.6)))
        return cls(*map(np.array, zip(*individuals, strict=True)))

    def __len__(self) -> int:
        return len(self.family)

    @property
    def ids(self) -> np.ndarray:
        return np.array([f"F{family + 1:02}-{index + 1:04}" for index, family in enumerate(self.family)])

    def to_table(self, **columns: np.ndarray) -> pa.Table:
        ids, founder = self.ids, self.father < 0
        parents = {
            "father_id": pa.array(ids[self.father], mask=founder),
            "mother_id": pa.array(ids[self.mother], mask=founder),
        }
        names = {"family_id": [name.partition("-")[0] for name in ids], "individual_id": ids}
        return pa.table({**names, **parents, "sex": np.where(self.female, "female", "male"), **columns})

    def drop_alleles(self, founders: Bools, rng: np.random.Generator) -> Bools:
        """Return carrier status (alleles × individuals) by gene dropping from the heterozygous `founders`."""
        copies = (founders & (self.father < 0)).T.astype(np.int8, order="C")
        for child in np.flatnonzero(self.father >= 0):
            transmitted = rng.random((2, len(founders))) * 2 < copies[[self.father[child], self.mother[child]]]
            copies[child] = transmitted.sum(axis=0)
        return (copies > 0).T

    def simulate_carriers(self, count: int, family_fraction: float | Floats, rng: np.random.Generator) -> Bools:
        """Return carrier status for alleles that one founder introduces in `family_fraction` of the families."""
        segregates = rng.random((count, self.family.max() + 1)) < np.reshape(family_fraction, (-1, 1))
        index_in_family = np.arange(len(self)) - np.searchsorted(self.family, self.family)
        source = np.where(segregates, rng.integers(2, size=segregates.shape), -1)
        return self.drop_alleles(source[:, self.family] == index_in_family, rng)

    def simulate_polygenic_scores(self, count: int, rng: np.random.Generator) -> Floats:
        """Return standard normal scores (traits × individuals) whose correlation is twice the kinship."""
        scores = rng.normal(size=(len(self), count))
        for child in np.flatnonzero(self.father >= 0):
            scores[child] = (scores[self.father[child]] + scores[self.mother[child]]) / 2 + scores[child] * 0.5**0.5
        return scores.T

    def simulate_disease(self, log_hazard: Floats, rng: np.random.Generator) -> tuple[Bools, Floats]:
        """Return affection status and the integer age at onset or last follow-up. Males have 3% of the hazard."""
        hazard = np.exp(log_hazard) * np.where(self.female, 1, 0.03)
        onset = 20 + 80 * (rng.exponential(size=hazard.shape) / hazard) ** (1 / 3)
        follow_up_age = rng.uniform(45, 85, hazard.shape)
        return onset < follow_up_age, np.ceil(np.minimum(onset, follow_up_age))

    def choose_typed(self, count: int, rng: np.random.Generator) -> Ints:
        """Sample the individuals to assay, favouring female non-founders as a study of breast cancer does."""
        weight = np.where(self.female, 3.0, 1.0) * np.where(self.father >= 0, 3, 1)
        return np.sort(rng.choice(len(self), count, replace=False, p=weight / weight.sum()))


def simulate_paper_design(rng: np.random.Generator) -> tuple[Families, Ints]:
    """Return 25 families of unequal size, and the indices of the 210 individuals who are assayed."""
    families = Families.simulate([int(size) for size in rng.integers(9, 30, 25)], rng)
    return families, families.choose_typed(210, rng)


def simulate_mixed_probes(families: Families, typed: Ints, count: int, rng: np.random.Generator) -> Floats:
    """Simulate M-values, cycling through normal, heavy-tailed, skewed, outlier, multimodal and inherited probes."""
    kind, shape = np.arange(count) % 10, (count, len(typed))
    noise = rng.normal(size=shape)
    noise[kind == 3] = rng.standard_t(4, noise[kind == 3].shape)
    noise[kind == 4] = rng.gamma(4, 0.5, noise[kind == 4].shape)
    shift = np.zeros(shape)
    for probe_kind, copies, max_frequency in ((5, 1, 0.03), (6, 1, 0.5), (7, 2, 0.5)):
        mask = kind == probe_kind
        shift[mask] = rng.binomial(copies, rng.uniform(0.005, max_frequency, (mask.sum(), 1)), shift[mask].shape)
    shift[kind == 8] = families.simulate_carriers(
        int((kind == 8).sum()), rng.uniform(0.1, 0.9, (kind == 8).sum()), rng
    )[:, typed]
    founders = rng.random(((kind == 9).sum(), len(families))) < rng.uniform(0.02, 0.4, ((kind == 9).sum(), 1))
    shift[kind == 9] = families.drop_alleles(founders, rng)[:, typed]
    level, effect = rng.uniform(-4, 4, (count, 1)), rng.uniform(1, 4, (count, 1))
    spread = rng.uniform(0.15, 0.6, (count, 1)) * rng.uniform(0.6, 1.6, (count, 1)) ** shift
    return level - np.sign(level) * effect * shift + spread * noise

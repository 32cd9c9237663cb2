"""Loading pedigrees and M-values into a connection, and a brute-force likelihood for comparison."""

import itertools

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import stats


def create_tables(db, **tables):
    for name, table in tables.items():
        db.register("given", table)
        db.execute(f"CREATE OR REPLACE TABLE {name} AS FROM given")


def make_long_table(m_values, samples, probes=None):
    m_values = np.asarray(m_values, float)
    probes = [f"cg{index:04}" for index in range(len(m_values))] if probes is None else list(probes)
    cells = {"probe_id": np.repeat(probes, len(samples)), "sample_id": np.tile(list(samples), len(probes))}
    return pa.table({**cells, "m_value": pa.array(m_values.ravel(), from_pandas=True)})


def query_frame(db, query, index=None):
    result = db.sql(query).df()
    return result if index is None else result.set_index(index).sort_index()


def parse_pedigree(text, family="f"):
    """From "child:father+mother founder …", with nothing for an unknown parent and "=t" after a twin."""
    rows = []
    for entry in text.split():
        entry, _, twin = entry.partition("=")
        person, _, parents = entry.partition(":")
        father, _, mother = parents.partition("+")
        rows.append((family, person, father or None, mother or None, twin or None))
    return pd.DataFrame(
        rows, columns=["family_id", "individual_id", "father_id", "mother_id", "twin_id"], dtype="string"
    )


def enumerate_likelihood(table, values, parameters, frequency=0.01):
    """Return one complete family's log-likelihood and carrier probabilities by enumerating all transmissions."""
    parents = {row.individual_id: (row.father_id, row.mother_id) for row in table.itertuples()}
    founders = [person for person, pair in parents.items() if pd.isna(pair[0])]
    children = [person for person in parents if person not in founders]
    odds = 2 * frequency / (1 - frequency)
    density = {p: stats.norm.pdf(x, parameters[::2], parameters[1::2]) for p, x in values.items()}
    transmissions = np.array(list(itertools.product((0, 1), repeat=2 * len(children)))).T
    total, carried = 0.0, dict.fromkeys(parents, 0.0)
    for source in [None, *founders]:
        alleles = {p: np.outer([p == source, False], np.ones(transmissions.shape[1], bool)) for p in founders}
        for index, child in enumerate(children):
            alleles[child] = np.array(
                [np.choose(transmissions[2 * index + s], alleles[parents[child][s]]) for s in (0, 1)]
            )
        weight = np.prod([density[p][alleles[p].any(axis=0).astype(int)] for p in values], axis=0)
        weight *= (1 if source is None else odds) / (1 + odds * len(founders))
        total += weight.mean()
        for person in parents:
            carried[person] += (weight * alleles[person].any(axis=0)).mean()
    return np.log(total), {person: value / total for person, value in carried.items()}

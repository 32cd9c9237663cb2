"""Table and matrix helpers for the expression tests."""

import numpy as np
import pandas as pd


def read_reference(shared, name, **options):
    [path] = (shared / "reference" / "expression").glob(f"{name}.tsv*")
    return pd.read_csv(path, sep="\t", **options)


def create_table(db, name, frame):
    db.register("_frame", frame)
    db.execute(f"CREATE OR REPLACE TABLE {name} AS FROM _frame")
    db.unregister("_frame")


def create_matrix(db, matrix, scale="log", name="expression"):
    """Create a long table from a frame of genes by samples, omitting missing cells."""
    create_table(db, name, matrix.copy().rename_axis("gene").reset_index())
    scale_column = f", '{scale}' AS scale" if scale else ""
    unpivoted = f"UNPIVOT {name} ON COLUMNS(* EXCLUDE gene) INTO NAME sample_id VALUE value"
    db.execute(f"CREATE OR REPLACE TABLE {name} AS SELECT *{scale_column} FROM ({unpivoted})")


def label_matrix(values, prefix="S"):
    n_genes, n_samples = np.shape(values)
    return pd.DataFrame(values, [f"G{i:05}" for i in range(n_genes)], [f"{prefix}{i:03}" for i in range(n_samples)])


def query_matrix(db, query):
    return db.sql(query).df().pivot(index="gene", columns="sample_id", values="value")

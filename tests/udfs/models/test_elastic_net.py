"""The elastic net: its solver, nested cross-validation and scoring."""

import duckdb
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from support.copy_number_data import ELASTIC_NET_ARGUMENTS, IS_CASE, TISSUES, create_log_ratios, create_sheet, query_auc

from epiduck.udfs.models.elastic_net_path import fit_penalty_path


@pytest.mark.parametrize("alpha", [0.1, 0.5, 1.0])
@pytest.mark.reference
def test_the_elastic_net_agrees_with_scikit_learn(alpha):
    rng = np.random.default_rng(3)
    x = rng.normal(size=(100, len(IS_CASE))) + 0.5 * rng.normal(size=len(IS_CASE))
    x[:5] += IS_CASE
    penalty_fractions = np.geomspace(1, 0.1, 8)
    fit = fit_penalty_path(x, IS_CASE, alpha, penalty_fractions)[-1]
    penalty = penalty_fractions[-1] * np.abs(x[:, IS_CASE].mean(axis=1) - x[:, ~IS_CASE].mean(axis=1)).max() / 4 / alpha
    options = {"solver": "saga", "class_weight": "balanced", "tol": 1e-9, "max_iter": 100_000, "random_state": 0}
    peer = LogisticRegression(l1_ratio=alpha, alpha=penalty * len(IS_CASE), **options)
    peer.fit(x.T, IS_CASE)
    assert fit == pytest.approx(np.append(peer.coef_, peer.intercept_), abs=0.005)


def test_the_elastic_net_learns_and_scores_each_sample_by_itself(db):
    rng = np.random.default_rng(4)
    values = rng.normal(size=(400, len(IS_CASE)))
    values[:10] += 1.3 * IS_CASE
    values[rng.random(values.shape) < 0.01] = np.nan
    values[20], values[21] = 1, np.nan
    create_log_ratios(db, values)
    create_sheet(db, TISSUES)
    assert query_auc(db, f"elastic_net_cv({ELASTIC_NET_ARGUMENTS})") > 0.9
    db.execute(f"CREATE TABLE model AS FROM fit_elastic_net({ELASTIC_NET_ARGUMENTS})")
    top_features = db.sql("SELECT feature FROM model ORDER BY weight DESC LIMIT 5").fetchall()
    assert {name for (name,) in top_features} <= {f"chr1:{pos}:1" for pos in range(1, 11)}
    scoring = "FROM score_elastic_net('model', log_ratios := 'log_ratios')"
    together = db.sql(scoring).fetchall()
    assert np.mean([row[2] for row in together] == IS_CASE) > 0.95
    db.execute("CREATE OR REPLACE TABLE log_ratios AS FROM log_ratios WHERE sample_id = 's005' ORDER BY pos DESC")
    assert db.sql(scoring).fetchall() == [together[5]]
    db.execute("DELETE FROM log_ratios WHERE 'chr1:' || pos || ':1' IN (SELECT feature FROM model) AND pos > 2")
    assert db.sql(f"SELECT score, predicted, n_present {scoring}").fetchall() == [(None, None, 2)]
    with pytest.raises(duckdb.Error, match="Pass exactly one of"):
        db.sql("FROM score_elastic_net('model')").fetchall()


def test_a_folds_own_samples_do_not_shape_its_net(db):
    values = np.random.default_rng(5).normal(size=(200, len(IS_CASE))) + 0.9 * IS_CASE * (np.arange(200) < 8)[:, None]
    create_sheet(db, TISSUES)
    create_log_ratios(db, values)
    before = db.sql(f"FROM elastic_net_cv({ELASTIC_NET_ARGUMENTS})").df()
    unchanged, *changed = np.flatnonzero(before.fold == 1)
    values[:, changed] = 5 * values[::-1, changed]
    create_log_ratios(db, values)
    after = db.sql(f"FROM elastic_net_cv({ELASTIC_NET_ARGUMENTS})").df()
    assert after.score[unchanged] == before.score[unchanged] != 0.5

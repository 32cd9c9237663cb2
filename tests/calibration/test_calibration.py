"""Every analysis of a cohort, crossed with every flaw of support/flawed_cohorts.py.

A new function joins with one line in ANALYSES. Run with `-s` to print the table of docs/agreement.md.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom
from support.flawed_cohorts import (
    FEATURE_COUNTS,
    FLAWS,
    count_null_features,
    get_assay_values,
    get_cohort,
    load_assay,
)
from support.r_scripts import run_r_script

pytestmark = pytest.mark.slow

GROUPS = "'status', 'case', 'control'"
# A correct test exceeds each bound with this probability.
FALSE_ALARM_RATE = 1e-4
INDEX_BY_ASSAY = {"expression": "gene[2:]::INT", "segments": "start_pos // 100000", "allele_counts": "pos - 1"}


@dataclass(frozen=True)
class Analysis:
    """In `call`, {covariates} and {terms} stand for the covariates as an argument and in a formula."""

    assay: str
    call: str
    # Whether the null hypothesis is equal means, and so holds for groups that differ in spread.
    tests_means: bool = False
    # The sheet's column for which its power is compared with R's.
    peer_term: str | None = None
    p_value: str = "p_value"
    q_value: str = "q_value"

    def applies_to(self, cohort):
        can_adjust = "{covariates}" in self.call or "{terms}" in self.call
        return (
            self.assay in cohort.assays
            and (can_adjust or not cohort.covariates)
            and (self.tests_means or not cohort.differs_in_spread)
        )

    def run_tests(self, db, cohort):
        """Return the p-values and q-values, and whether each is of a null feature."""
        covariates = f", covariates := {list(cohort.covariates)}" * bool(cohort.covariates)
        call = self.call.format(covariates=covariates, terms="".join(f" + {x}" for x in cohort.covariates), x="{x}")
        if self.assay == "sheet":
            # One call tests few terms, so each call takes other columns.
            names = [f"f{index:05}" for index in range(FEATURE_COUNTS["sheet"])]
            calls = (call.format(x=" + ".join(names[start : start + 2])) for start in range(0, len(names), 2))
            results = pd.concat(db.sql(f"SELECT p_value AS p, 1 AS q FROM {call}").df() for call in calls)
            return results.assign(is_null=True)
        is_null = f"{INDEX_BY_ASSAY.get(self.assay, 'probe_id[2:]::INT')} < {count_null_features(self.assay)}"
        return db.sql(f"SELECT {self.p_value} AS p, {self.q_value} AS q, {is_null} AS is_null FROM {call}").df()


ANALYSES = [
    Analysis("methylation", "fit_linear_model('~ status{terms}')", True, "status"),
    Analysis("methylation", f"differential_methylation({GROUPS}{{covariates}})", True, "status"),
    Analysis("methylation", f"differential_methylation({GROUPS}, test := 'welch', scale := 'm')", True),
    Analysis("methylation", f"differential_methylation({GROUPS}, test := 'rank_sum')"),
    Analysis("methylation", f"differential_methylation({GROUPS}, test := 'permutation', n_permutations := 999)"),
    Analysis("methylation", f"differential_variance({GROUPS})"),
    Analysis("methylation", "methylation_by_group('grade')", True),
    Analysis("methylation", "methylation_by_group('grade', test := 'kruskal')"),
    Analysis("methylation", "methylation_correlation('dose')", True),
    Analysis("methylation", "methylation_correlation('dose', test := 'spearman')"),
    Analysis("methylation", "methylation_regression('dose'{covariates})", True, "dose"),
    Analysis("methylation", "methylation_regression('status', 'case', model := 'logistic'{covariates})"),
    Analysis("methylation", "methylation_survival('time', 'died'{covariates})"),
    Analysis("methylation", f"ievora({GROUPS})", p_value="p_t", q_value="1"),
    Analysis("methylation", f"find_field_defects({GROUPS})", p_value="NULL", q_value="if(is_defect, 0, 1)"),
    Analysis("bisulfite", f"differential_methylation({GROUPS}{{covariates}})", True),
    Analysis("bisulfite", "fit_linear_model('~ dose{terms}')", True),
    Analysis("bisulfite", "methylation_by_group('grade')", True),
    Analysis("expression", "fit_linear_model('~ status{terms}', source := 'expression')", True, "status"),
    Analysis("expression", f"differential_expression({GROUPS}{{covariates}})", True, "status"),
    Analysis("expression", f"differential_expression({GROUPS}, test := 'rank_sum')"),
    Analysis("expression", "expression_by_group('grade')", True),
    Analysis("expression", "expression_correlation('dose')", True),
    Analysis("expression", "expression_regression('dose'{covariates})", True, "dose"),
    Analysis("expression", "expression_survival('time', 'died'{covariates})"),
    Analysis("segments", f"differential_copy_number({GROUPS}, features := 'bins', permutations := 199)"),
    Analysis("allele_counts", f"differential_imprinting({GROUPS}, imprinted := 'known', permutations := 499)"),
    Analysis("sheet", "fit_survival_model('time', 'died', '~ {x}')"),
]

# For each flaw, the expression that fits the best R model to `y`, given `design`, the sheet `s` and `block`.
CORRELATED_FIT = """lmFit(y, design, block = block,
    correlation = duplicateCorrelation(y[seq(1, nrow(y), length = 100), ], design, block = block)$consensus)"""
R_FIT_BY_FLAW = {
    "repeated_visits": CORRELATED_FIT,
    "partial_pairs": CORRELATED_FIT,
    "families": CORRELATED_FIT,
    "unequal_spread": """lmFit(y, design, weights = rep(arrayWeights(y, design, var.group = s$status), each = nrow(y)) *
        matrix(if (is.list(y)) y$weights else 1, nrow(y), ncol(y)))""",
}


def count_hits(is_hit, is_null):
    return int((is_hit & ~is_null).sum()), int((is_hit & is_null).sum())


@pytest.fixture(scope="module")
def peer_results(tmp_path_factory):
    """R's p-values and q-values for each flaw and assay, given the clean-up that an analyst would do by hand."""
    directory, calls = tmp_path_factory.mktemp("peer"), []
    for flaw, assay in POWER_CASES:
        cohort, values = get_cohort(flaw), get_assay_values(flaw, assay)
        sheet = cohort.sheet.assign(block=np.arange(125) // 5 if flaw == "families" else cohort.sheet.subject_id)
        if assay == "methylation":
            y = np.where(values["detection_p"] > 0.01, np.nan, np.log2(values["beta"] / (1 - values["beta"])))
        else:
            y = values["value"]
        is_used = np.array(sheet.get("tissue", sheet.status) != "normal")
        sheet[is_used].to_csv(directory / f"{flaw}.csv")
        y[:, is_used].T.tofile(directory / f"{flaw}_{assay}.bin")
        adjusted = [*cohort.covariates, *["sex"] * ("sex" in sheet)]
        terms = [get_peer_term(flaw), *(f"factor({name})" for name in adjusted)]
        fit = R_FIT_BY_FLAW.get(flaw, "lmFit(y, design)")
        calls.append(f"run_peer('{flaw}', '{assay}', ~ {' + '.join(terms)}, function(y, design, s, block) {fit})")
    (directory / "peer.R").write_text(f"""
        library(edgeR)
        run_peer <- function(flaw, assay, formula, fit) {{
            s <- read.csv(paste0(flaw, '.csv')); design <- model.matrix(formula, s)
            y <- matrix(readBin(paste0(flaw, '_', assay, '.bin'), 'double', 1e6), ncol = nrow(s))
            index <- seq_len(nrow(y))
            if (assay == 'expression') {{
                index <- which(filterByExpr(y, design[, 1:2]))
                y <- voom(calcNormFactors(DGEList(y[index, ])), design)
            }}
            p <- eBayes(fit(y, design, s, s$block))$p.value[, 2]
            data.frame(flaw, assay, index = index - 1, p, q = p.adjust(p, 'BH'))
        }}
        write.csv(rbind({",\n".join(calls)}), 'out.csv')""")
    results = run_r_script(directory, "source('peer.R')")
    return results.assign(is_null=results["index"] < results.assay.map(count_null_features))


def get_peer_term(flaw):
    return "dose" if flaw == "skewed_trait" else "status"


CASES = [(flaw, assay) for flaw in FLAWS for assay in get_cohort(flaw).assays]
POWER_CASES = [(flaw, assay) for flaw, assay in CASES if assay in ("methylation", "expression")]


@pytest.mark.parametrize(("flaw", "assay"), CASES)
def test_null_features_hold_the_level(db, flaw, assay):
    cohort, failures = get_cohort(flaw), []
    load_assay(db, flaw, assay)
    for analysis in (analysis for analysis in ANALYSES if analysis.assay == assay and analysis.applies_to(cohort)):
        results = analysis.run_tests(db, cohort)
        null_p = results.p[results.is_null].dropna()
        true_count, false_count = count_hits(results.q.fillna(1) < 0.05, results.is_null)
        rates = {level: (null_p < level).sum() / max(len(null_p), 1) for level in (0.05, 0.005)}
        summary = f"{flaw} | {assay} | {analysis.call} | {len(null_p)} | {rates[0.05]:.3f} | {rates[0.005]:.4f}"
        print(f"\nlevel | {summary} | {true_count} | {false_count}", end="")
        # An analysis cannot pass by testing nothing.
        is_valid = len(null_p) > 0.3 * count_null_features(assay) or analysis.p_value == "NULL"
        is_valid &= false_count <= binom.isf(FALSE_ALARM_RATE, true_count + false_count + 5, 0.05)
        is_valid &= all((null_p < level).sum() <= binom.isf(FALSE_ALARM_RATE, len(null_p), level) for level in rates)
        failures += [f"{summary} | {false_count} false of {true_count + false_count}"] * (not is_valid)
    assert failures == []


@pytest.mark.reference
@pytest.mark.parametrize(("flaw", "assay"), POWER_CASES)
def test_power_is_at_least_90_percent_of_limmas(db, peer_results, flaw, assay):
    peer = peer_results[(peer_results.flaw == flaw) & (peer_results.assay == assay)]
    peer_counts = count_hits(peer.q < 0.05, peer.is_null)
    # Where over 5% of the peer's discoveries are false, its power counts only up to the p-value where 5% are.
    is_false = peer[peer.q < 0.05].sort_values("p").is_null
    peer_power = (~is_false).cumsum()[is_false.expanding().mean() <= 0.05].max()
    load_assay(db, flaw, assay)
    for analysis in ANALYSES:
        if (analysis.assay, analysis.peer_term) == (assay, get_peer_term(flaw)):
            results = analysis.run_tests(db, get_cohort(flaw))
            counts = count_hits(results.q < 0.05, results.is_null)
            print(f"\npower | {flaw} | {assay} | {analysis.call} | {counts} | {peer_counts} | {peer_power}", end="")
            assert counts[0] >= 0.9 * peer_power > 20

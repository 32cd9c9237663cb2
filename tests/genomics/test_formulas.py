"""Column types and model matrices."""

import shutil
import subprocess

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv

from epiduck.common.messages import EpiduckError
from epiduck.genomics.covariates import CategoricalVariable, is_batch_name, read_variable
from epiduck.genomics.formulas import ModelFormula

_rng = np.random.default_rng(0)
SHEET = pa.table(
    {
        "group": ["a", "b", "c"] * 12,
        "er.status": ["neg", "pos"] * 18,
        "age at onset": _rng.uniform(20, 80, 36),
        "class": _rng.normal(size=36),
        "dose": np.repeat([0, 1, 4], 12),
    }
)
FORMULAS = [
    "~ group * er.status + log(`age at onset`)",
    "~ 0 + group + er.status",
    "~ (group + er.status + class)^2 - group:class",
    "~ group / class",
    "~ class + class:er.status + factor(dose)",
    "~ relevel(factor(group), ref = 'b') + I(class^2 + 1) + scale(class)",
    "~ poly(class, 3) + sqrt(`age at onset`) + I(dose > 0)",
    "~ group + ns(`age at onset`, df = 4)",
]


def build_matrix(text, tested=None):
    formula = ModelFormula.parse(text)
    return formula.build_matrix(SHEET, [formula.find_term(tested)])


@pytest.mark.reference
@pytest.mark.skipif(not shutil.which("Rscript"), reason="needs R")
def test_model_matrices_match_r(tmp_path):
    csv.write_csv(SHEET, tmp_path / "sheet.csv")
    script = "library(splines); d <- read.csv('sheet.csv', check.names = FALSE)\n" + "".join(
        f"m <- model.matrix({text}, d); write(t(rbind(attr(m, 'assign'), m)), '{index}.txt', ncol(m))\n"
        for index, text in enumerate(FORMULAS)
    )
    subprocess.run(["Rscript", "-e", "options(digits = 15)", "-e", script], cwd=tmp_path, check=True)
    for index, text in enumerate(FORMULAS):
        model, table = build_matrix(text), np.loadtxt(tmp_path / f"{index}.txt")
        terms, expected = table[0], table[1:]
        assert [list(columns) for columns in model.columns_by_term.values()] == [
            list(np.flatnonzero(terms == term)) for term in range(1, int(terms.max()) + 1)
        ], text
        if "ns(" in text:
            expected = expected @ np.linalg.lstsq(expected, model.values)[0]
        np.testing.assert_allclose(model.values, expected, atol=1e-9, err_msg=text)


def test_a_tested_integer_is_numeric_and_a_covariate_is_categorical():
    assert build_matrix("~ dose + class").names == ["(Intercept)", "dose", "class"]
    assert build_matrix("~ dose + class", "class").names == ["(Intercept)", "dose=1", "dose=4", "class"]


def test_terms_are_found_however_they_are_written():
    formula = ModelFormula.parse("~ log(`age at onset`) + group * er.status + strata(dose)", ["strata"])
    assert formula.variables == ["age at onset", "group", "er.status", "dose"]
    assert formula.specials == {"strata": ["dose"]}
    assert formula.find_term("ER.status : group") == "group:er.status"
    assert formula.find_term("age at onset") == formula.find_term(None) == "log(age at onset)"


def test_redundant_covariates_are_dropped():
    model = build_matrix("~ class + dose + I(dose > 0)")
    assert model.names == ["(Intercept)", "class", "dose=1", "dose=4"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("~ I(dose > 0) + class + factor(dose)", r"I\(dose > 0\) is collinear with factor\(dose\), so"),
        ("~ I(dose * 0)", "only one value"),
        ("~ log(dose)", "undefined for 12 samples"),
        ("~ log(group)", "group must hold numbers"),
        ("~ relevel(group, 'z')", "the levels are a, b, c"),
        ("~ poly(dose, 3)", "from 1 to 2"),
        ("~ weight", "no column 'weight'"),
        ("~ group + (1 | dose)", "no random term"),
        ("class ~ group", "left side"),
        ("~ group +", "not valid"),
        ("~ 1", "no term"),
    ],
)
def test_a_bad_formula_names_the_cause(text, message):
    with pytest.raises(EpiduckError, match=message):
        build_matrix(text)


@pytest.mark.parametrize("template", ["open('{}', 'w')", "{{open('{}', 'w')}}", "log(dose, open('{}', 'w'))"])
def test_a_formula_runs_no_python(tmp_path, template):
    with pytest.raises(EpiduckError):
        build_matrix("~ " + template.format(tmp_path / "created"))
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    ("values", "levels"),
    [
        ([1, 2, 10] * 4, ["1", "2", "10"]),
        ([1.0, 2.0, None, 3.0] * 3, ["1", "2", "3"]),
        ([0.5, 1.0, 2.0] * 4, None),
        (list(range(40, 52)), None),
        ([*map(str, range(40, 50)), "NA", "[Not Available]"], None),
        (["Male", "male ", "Female", ""] * 3, ["Female", "Male"]),
        ([True, False] * 6, ["false", "true"]),
        (["0 h", "24 h", "48 h"] * 4, ["0 h", "24 h", "48 h"]),
        (["1a", "1b", "2a", "2b", "3a", "3c", "4"], ["1a", "1b", "2a", "2b", "3a", "3c", "4"]),
        (["40-49", "50-59", "60-69", "70+"], ["40-49", "50-59", "60-69", "70+"]),
    ],
)
def test_column_types(values, levels):
    variable = read_variable(pa.table({"x": values}), "x")
    assert (variable.levels if isinstance(variable, CategoricalVariable) else None) == levels


@pytest.mark.parametrize("template", ["{} years", "{}y", "{},5", "{} kg/m2", ">{}"])
def test_numbers_mixed_with_text_are_refused(template):
    with pytest.raises(EpiduckError, match="column x mixes numbers with text"):
        read_variable(pa.table({"x": ["39", *map(template.format, range(40, 50))]}), "x")


def test_batch_names():
    assert all(map(is_batch_name, ["batch", "Sample_Plate", "Sentrix_ID", "Slide", "seqRun", "batch2", "plate.no"]))
    assert not any(map(is_batch_name, ["age", "platelets", "n_array", "age_of_donor", "cells_per_plate", "runtime"]))

"""Model matrices from formulas in R's syntax.

formulaic expands the operators into terms. It would evaluate a call as Python, so calls are interpreted here instead,
from a fixed set of transforms.
"""

import ast
import inspect
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from formulaic import Formula
from formulaic.errors import FormulaicError

from epiduck.common.arrays import Floats, Ints
from epiduck.common.messages import EpiduckError, format_list
from epiduck.genomics.context import record_decision
from epiduck.genomics.covariates import CategoricalVariable, read_categories, read_numbers, read_variable
from epiduck.genomics.sheets import normalise_level

_TOKEN = re.compile(
    r"""(?P<literal>"[^"]*"|'[^']*'|%in%|\d+\.?\d*(?:[eE][-+]?\d+)?|\b(?:TRUE|FALSE)\b)|`(?P<quoted>[^`]+)`"""
    r"|(?P<name>[^\W\d][\w.]*)(?P<suffix>\s*(?:\(|=(?!=)))?"
)
_PLACEHOLDER = re.compile(r"\b_v(\d+)\b")
_OPERATORS: Mapping[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
_RANK_TOLERANCE = 1e-7


@dataclass(frozen=True)
class ModelMatrix:
    """`values` is samples by columns and has full column rank. An intercept is the first column."""

    names: list[str]
    values: Floats
    columns_by_term: dict[str, Ints]


@dataclass(frozen=True)
class ModelFormula:
    """A factor is a column or a call. In its expression, `_v0`, `_v1`, … stand for the elements of `columns`."""

    columns: list[str]
    factors_by_term: dict[str, list[str]]
    has_intercept: bool
    # The columns of each special call, such as strata(site). They are in no term.
    specials: dict[str, list[str]]

    @classmethod
    def parse(cls, text: str, specials: Collection[str] = ()) -> ModelFormula:
        response, _, predictors = text.partition("~") if "~" in re.sub(r"`[^`]*`", "", text) else ("", "", text)
        if response.strip():
            raise EpiduckError(f"formula {text!r} has a left side. Give only the right side, as in '~ status + age'.")
        columns: list[str] = []
        try:
            terms = [[factor.expr for factor in term.factors] for term in Formula(_hide_names(predictors, columns))]
            expressions = {factor: _parse_factor(factor) for factors in terms for factor in factors}
        except FormulaicError, SyntaxError, ValueError, AttributeError, RecursionError:
            hint = "Repeated and related samples need no random term: subject_id and the pedigree are used. "
            raise EpiduckError(
                f"formula {text!r} is not valid. {hint * ('|' in text)}Combine the sheet's columns with +, :, * and -, "
                "as in '~ status * sex + log(age)', and put a name with spaces in backticks."
            ) from None
        formula = cls(columns, {}, ["1"] in terms, {})
        for factors in (factors for factors in terms if factors != ["1"]):
            match expressions[factors[0]]:
                case ast.Call(func=ast.Name(id=name)) if name in specials and len(factors) == 1:
                    formula.specials.setdefault(name, []).extend(formula._find_columns(factors))
                case _:
                    formula.factors_by_term[":".join(map(formula._format_label, factors))] = factors
        return formula

    @property
    def terms(self) -> list[str]:
        return list(self.factors_by_term)

    @property
    def variables(self) -> list[str]:
        """The sheet's columns that the terms and the special calls use."""
        in_terms = self._find_columns([factor for factors in self.factors_by_term.values() for factor in factors])
        return list(dict.fromkeys([*in_terms, *(name for names in self.specials.values() for name in names)]))

    def find_term(self, term: str | None) -> str:
        """The label of `term`, however its factors are ordered or spaced. None means the first term."""
        if not self.terms:
            raise EpiduckError("formula has no term to test. Name a column of the sheet, as in '~ status'.")
        if term is None:
            return self.terms[0]
        matches = [label for label in self.terms if _normalise_term(label) == _normalise_term(term)] or [
            label
            for label in self.terms
            if _normalise_term(":".join(self.get_term_variables(label))) == _normalise_term(term)
        ]
        if len(matches) != 1:
            raise EpiduckError(f"term {term!r} is not in the formula. Its terms are: {format_list(self.terms, 20)}.")
        return matches[0]

    def get_term_variables(self, term: str) -> list[str]:
        return self._find_columns(self.factors_by_term[term])

    def build_matrix(self, sheet: pa.Table, tested: Sequence[str] = ()) -> ModelMatrix:
        """Code the terms as R's `model.matrix` does, for a sheet with no missing value of `variables`."""
        tested_columns = {name for term in tested for name in self.get_term_variables(term)}
        evaluator = _FactorEvaluator(sheet, self.columns, tested_columns)
        blocks = {"(Intercept)": (["(Intercept)"], np.ones((len(sheet), 1)))} if self.has_intercept else {}
        margins: list[set[str]] = [set()] * self.has_intercept
        for term, factors in self.factors_by_term.items():
            names, values = [""], np.ones((len(sheet), 1))
            for factor in factors:
                label, margin = self._format_label(factor), set(factors) - {factor}
                variable = evaluator.evaluate_factor(factor, label)
                if isinstance(variable, CategoricalVariable):
                    # A factor needs a column for its first level only if no earlier term spans the rest of this term.
                    first = int(margin in margins)
                    suffixes = [f"={level}" for level in variable.levels[first:]]
                    coded = variable.build_indicators()[:, first:]
                    margins += [set()] * (not margin)
                else:
                    coded = variable.reshape(len(sheet), -1)
                    suffixes = [str(index + 1) for index in range(coded.shape[1])] if variable.ndim > 1 else [""]
                names = [f"{name}{':' * bool(name)}{label}{suffix}" for suffix in suffixes for name in names]
                values = (coded[:, :, None] * values[:, None, :]).reshape(len(sheet), len(names))
            margins.append(set(factors))
            blocks[term] = names, values
        return self._drop_aliased_columns(blocks, tested)

    def _drop_aliased_columns(self, blocks: dict[str, tuple[list[str], Floats]], tested: Sequence[str]) -> ModelMatrix:
        def get_priority(term: str) -> int:
            """A tested term is checked against all terms except the interactions that contain it."""
            factors = set(self.factors_by_term.get(term, ()))
            return 2 if any(factors > set(self.factors_by_term[other]) for other in tested) else term in tested

        kept: dict[str, Floats] = {}
        names_by_term: dict[str, list[str]] = {}
        for term in sorted(blocks, key=get_priority):
            names, values = blocks[term]
            indices = _find_independent_columns(values, list(kept.values()))
            if not indices and term in tested:
                raise EpiduckError(_describe_collinearity(term, values, kept))
            if len(indices) < len(names):
                record_decision(f"{term} has {len(names) - len(indices):,} redundant columns, which are left out.")
            kept[term], names_by_term[term] = values[:, indices], [names[index] for index in indices]
        column_terms = np.array([term for term in blocks for _ in names_by_term[term]])
        return ModelMatrix(
            [name for term in blocks for name in names_by_term[term]],
            np.hstack([kept[term] for term in blocks]),
            {term: np.flatnonzero(column_terms == term) for term in self.terms},
        )

    def _find_columns(self, factors: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(self.columns[int(index)] for index in _PLACEHOLDER.findall(" ".join(factors))))

    def _format_label(self, factor: str) -> str:
        text = factor.replace(" ^ ", "^").replace("as_factor(", "as.factor(").replace("as_numeric(", "as.numeric(")
        return _PLACEHOLDER.sub(lambda match: self.columns[int(match[1])], text)


def _hide_names(text: str, columns: list[str]) -> str:
    """Replace each column's name with a placeholder, since R allows names that Python does not. Fills `columns`."""

    def replace_token(match: re.Match[str]) -> str:
        if match["literal"]:
            return {"TRUE": "1", "FALSE": "0"}.get(match[0], match[0])
        if match["suffix"]:
            return match["name"].replace(".", "_") + match["suffix"].strip()
        name = match["quoted"] or match["name"]
        if name.lower() not in map(str.lower, columns):
            columns.append(name)
        return f"_v{[column.lower() for column in columns].index(name.lower())}"

    return _TOKEN.sub(replace_token, text)


def _parse_factor(factor: str) -> ast.expr:
    return ast.parse(factor.replace("^", "**"), mode="eval").body


def _normalise_term(term: str) -> list[str]:
    return sorted(re.sub(r"[\s`]", "", term).replace('"', "'").lower().split(":"))


def _find_independent_columns(values: Floats, earlier: Sequence[Floats]) -> list[int]:
    """The columns of `values` that neither `earlier`, which has full rank, nor the columns before them span."""
    basis = np.linalg.qr(np.hstack([values[:, :0], *earlier]))[0]
    indices = []
    for index, column in enumerate(values.T):
        residual = column - basis @ (basis.T @ column)
        residual -= basis @ (basis.T @ residual)
        if (norm := np.linalg.norm(residual)) > _RANK_TOLERANCE * np.linalg.norm(column):
            basis = np.column_stack([basis, residual / norm])
            indices.append(index)
    return indices


def _describe_collinearity(term: str, values: Floats, others: Mapping[str, Floats]) -> str:
    if not np.ptp(values, axis=0).any():
        return f"{term} has only one value among the {len(values):,} samples used, so it cannot be tested."
    candidates = [name for name in others if name != "(Intercept)"]
    causes = [
        name
        for name in candidates
        if _find_independent_columns(values, [block for other, block in others.items() if other != name])
    ]
    return f"{term} is collinear with {format_list(causes or candidates)}, so it cannot be tested. Remove one of them."


@dataclass(frozen=True)
class _FactorEvaluator:
    sheet: pa.Table
    columns: Sequence[str]
    tested_columns: Collection[str]

    def evaluate_factor(self, factor: str, label: str) -> Floats | CategoricalVariable:
        node = _parse_factor(factor)
        try:
            with np.errstate(all="ignore"):
                if name := self._get_column_name(node):
                    result = read_variable(self.sheet, name, name in self.tested_columns)
                else:
                    result = self._evaluate(node)
            if not isinstance(result, CategoricalVariable):
                result = np.asarray(result, np.float64)
                if result.shape[:1] != (len(self.sheet),):
                    raise ValueError("it uses no column of the sheet")
                if n_invalid := (~np.isfinite(result)).reshape(len(result), -1).any(axis=1).sum():
                    raise ValueError(f"it is infinite or undefined for {n_invalid:,} samples")
        except (TypeError, ValueError) as error:
            raise EpiduckError(f"{label} cannot be used in a formula: {error}.") from None
        return result

    def _get_column_name(self, node: ast.expr) -> str | None:
        match = _PLACEHOLDER.fullmatch(node.id) if isinstance(node, ast.Name) else None
        return self.columns[int(match[1])] if match else None

    def _evaluate(self, node: ast.expr, as_categories: bool = False) -> Any:
        if name := self._get_column_name(node):
            return (read_categories if as_categories else read_numbers)(self.sheet, name)
        match node:
            case ast.Constant(value=int() | float() as number):
                return float(number)
            case ast.Constant(value=str() as text):
                return text
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._evaluate(operand))
            case ast.Compare(left, [ast.Eq() | ast.NotEq() as op], [ast.Constant(value=str() as level)]):
                categories = _to_categories(self._evaluate(left, as_categories=True))
                return _OPERATORS[type(op)](categories.codes, _find_level(categories, level)) * 1.0
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._evaluate(left), self._evaluate(right)) * 1.0
            case ast.Call(ast.Name(id="c"), arguments, []):
                return [self._evaluate(argument) for argument in arguments]
            case ast.Call(ast.Name(id=name), [first, *others], keywords) if name.replace("_", ".") in _TRANSFORMS:
                transform = _TRANSFORMS[name.replace("_", ".")]
                values = [self._evaluate(first, transform in (_make_factor, _relevel)), *map(self._evaluate, others)]
                options = {str(keyword.arg): self._evaluate(keyword.value) for keyword in keywords}
                inspect.signature(transform).bind(*values, **options)
                return transform(*values, **options)
        raise ValueError(f"a formula takes only columns, arithmetic and {format_list(_TRANSFORMS, 20)}")


def _to_categories(values: Floats | CategoricalVariable) -> CategoricalVariable:
    return values if isinstance(values, CategoricalVariable) else read_categories(pa.table({"x": values}), "x")


def _find_level(variable: CategoricalVariable, level: object) -> int:
    keys = [normalise_level(candidate) for candidate in variable.levels]
    if normalise_level(level) not in keys:
        raise ValueError(f"no sample has the level {level!r}; the levels are {format_list(variable.levels)}")
    return keys.index(normalise_level(level))


def _make_factor(x: Floats | CategoricalVariable, levels: Sequence[object] = ()) -> CategoricalVariable:
    variable = _to_categories(x)
    order = list(dict.fromkeys([*(_find_level(variable, level) for level in levels), *range(len(variable.levels))]))
    return CategoricalVariable([variable.levels[code] for code in order], np.argsort(order)[variable.codes])


def _relevel(x: Floats | CategoricalVariable, ref: object) -> CategoricalVariable:
    return _make_factor(x, [ref])


def _standardise(x: Floats) -> Floats:
    return (x - np.mean(x)) / np.std(x, ddof=1)


def _validate_degrees(x: Floats, count: float) -> int:
    if not 1 <= count < len(np.unique(x)):
        raise ValueError(f"its degrees of freedom must be from 1 to {len(np.unique(x)) - 1}")
    return int(count)


def _build_polynomials(x: Floats, degree: float = 1) -> Floats:
    """Orthonormal polynomials, as R's `poly`."""
    basis, triangle = np.linalg.qr(np.vander(_standardise(x), _validate_degrees(x, degree) + 1, increasing=True))
    return np.asarray(basis * np.sign(np.diag(triangle)))[:, 1:]


def _build_natural_spline(x: Floats, df: float = 1) -> Floats:
    """A basis of the same space as R's `ns`, so a test of the whole term is the same."""
    scaled = _standardise(x)
    knots = np.unique(np.quantile(scaled, np.linspace(0, 1, _validate_degrees(x, df) + 1)))
    cubes = np.maximum(scaled[:, None] - knots[:-1], 0) ** 3 / (knots[-1] - knots[:-1])
    return np.column_stack([scaled, cubes[:, :-1] - cubes[:, -1:]])


_TRANSFORMS: Mapping[str, Callable[..., Any]] = {
    **dict.fromkeys(("factor", "as.factor", "C"), _make_factor),
    "relevel": _relevel,
    **dict.fromkeys(("I", "as.numeric"), lambda x: x),
    "log": lambda x, base=math.e: np.log(x) / np.log(base),
    "log2": lambda x: np.log2(x),
    "log10": lambda x: np.log10(x),
    "log1p": lambda x: np.log1p(x),
    "sqrt": lambda x: np.sqrt(x),
    "exp": lambda x: np.exp(x),
    "abs": lambda x: np.abs(x),
    "scale": _standardise,
    "poly": _build_polynomials,
    "ns": _build_natural_spline,
}

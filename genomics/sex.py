"""The spellings and codes of sex in sheets and pedigrees."""

from collections.abc import Sequence

_SPELLINGS = {
    **dict.fromkeys(("m", "male", "man", "xy"), "male"),
    **dict.fromkeys(("f", "female", "woman", "xx"), "female"),
}
# PLINK's codes, as a number column of any type prints them.
_CODES = {"1": "male", "1.0": "male", "2": "female", "2.0": "female"}
SEX_LABELS = _SPELLINGS | _CODES


def parse_sex(label: object) -> str | None:
    """'male', 'female' or None, from a pedigree's label, where 1 and 2 are always PLINK's codes."""
    return SEX_LABELS.get(str(label).strip().casefold())


def parse_sheet_sexes(labels: Sequence[object]) -> list[str | None]:
    """As `parse_sex`, for a sheet's column. A 1 says nothing in a column with no 2, which may be coded 0 and 1."""
    texts = [str(label).strip().casefold() for label in labels]
    sex_by_label = SEX_LABELS if "female" in map(_CODES.get, texts) else _SPELLINGS
    return [sex_by_label.get(text) for text in texts]

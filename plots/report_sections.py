"""Which analyses the report shows, and with which figures."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from epiduck.plots.catalog import FIGURES
from epiduck.store.format.manifest import Manifest


@dataclass(frozen=True)
class ReportSection:
    title: str
    # It is shown if the store has these tables.
    required_tables: tuple[str, ...]
    views: tuple[str, ...] = ()
    # Each figure's queries, of which the first that runs is drawn.
    figures: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


def _get_default_queries(*names: str) -> dict[str, tuple[str, ...]]:
    return {name: (str(FIGURES[name].default),) for name in names}


# This avoids a second fit of every probe, but needs ages and disease in the pedigree.
_BEST_MARK = """WITH best AS (FROM top_heritable_marks WHERE rank = 1)
    FROM carrier_probabilities(marks := 'best') QUALIFY dense_rank() OVER (ORDER BY family_id) <= 2"""
_BRCA_SCORES = "SELECT probability, is_case, carrier FROM brcaness WHERE scope = 'general'"


SECTIONS = (
    ReportSection(
        "Quality control",
        ("samples",),
        ("qc_missingness", "qc_sex", "qc_identity", "qc_pedigree", "qc_confounding", "qc_problems"),
    ),
    ReportSection(
        "Imprinting",
        ("allele_counts",),
        ("imprinted_snps", "imprinting_changes"),
        _get_default_queries("allele-fractions"),
    ),
    ReportSection(
        "Heritable methylation",
        ("methylation", "pedigree"),
        ("top_heritable_marks", "heritable_risk_marks"),
        {"pedigree": (_BEST_MARK, *_get_default_queries("pedigree")["pedigree"])},
    ),
    ReportSection("Methylation", ("methylation",), (), _get_default_queries("pca", "volcano", "manhattan", "qq")),
    ReportSection(
        "Field defects", ("methylation",), ("field_defects",), _get_default_queries("betas", "field-defects", "roc")
    ),
    ReportSection(
        "Copy number",
        ("segments",),
        ("copy_number_field_defects",),
        _get_default_queries("copy-number", "copy-number-frequencies"),
    ),
    ReportSection(
        "Subtypes and BRCA1/2 status",
        ("expression",),
        ("subtypes", "brcaness", "brcaness_accuracy"),
        _get_default_queries("heat-map") | {"roc": (_BRCA_SCORES,)},
    ),
    ReportSection(
        "Somatic variants and lincRNAs",
        ("variants",),
        ("somatic_calls", "lincrna_mutation_density"),
        _get_default_queries("importance", "mutation-density"),
    ),
)


def select_sections(manifest: Manifest) -> list[ReportSection]:
    """Return the sections whose required tables are in `manifest`."""
    table_names = {entry.name.lower() for entry in manifest.entries.values()}
    if any(entry.samples for entry in manifest.entries.values()):
        table_names.add("samples")
    return [section for section in SECTIONS if table_names.issuperset(section.required_tables)]

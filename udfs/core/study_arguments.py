"""The arguments that the study design adds to every table function that reads an assay or a sheet."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from epiduck.common.messages import EpiduckError
from epiduck.common.quoting import quote_identifier, quote_literal
from epiduck.genomics.assays import ASSAYS, KEY_COLUMNS
from epiduck.genomics.context import StudyContext
from epiduck.genomics.masks import find_feature_keys, mask_failed_detection, merge_probe_versions, select_features
from epiduck.udfs.core.parameters import OMITTED_RELATION, Parameter, rows
from epiduck.udfs.core.sources import ANY_ASSAY, convert_list_to_table

_PEDIGREE_COLUMNS = ("family_id", "individual_id", "father_id", "mother_id", "twin_id")
_FEATURES = Parameter("features", None, relation=rows(None, columns=list(KEY_COLUMNS)))
_PEDIGREE = Parameter("pedigree", "pedigree", relation=rows("pedigree", columns=_PEDIGREE_COLUMNS))
# By an assay's key, the annotation table and its columns that can hold that key.
_ANNOTATION_BY_KEY = {"probe_id": ("probes", ["probe_id"]), "gene": ("genes", ["gene", "gene_id"])}
_SEX_CHROMOSOMES = ("chrX", "chrY", "X", "Y", "chr23", "chr24", "23", "24")


@dataclass(frozen=True)
class StudyArguments:
    """`declared` is the parameters of the function's body. A declared name is never added again."""

    declared: Sequence[Parameter]

    @property
    def added(self) -> list[Parameter]:
        relations = {p.name: p.relation for p in self.declared if p.relation}
        # If `source` is a table of rows, such as segments, then any assay is only auxiliary.
        reads_assay = self._assays and ("source" not in relations or relations["source"].assay)
        candidates = [_FEATURES] * bool(reads_assay) + [_PEDIGREE] * ("sheet" in relations)
        return [p for p in candidates if p.name not in (declared.name for declared in self.declared)]

    @property
    def _assays(self) -> set[str]:
        names = {p.relation.assay for p in self.declared if p.relation and p.relation.assay}
        return set(ASSAYS) if ANY_ASSAY in names else names

    @property
    def _annotated_keys(self) -> list[str]:
        has_sheet = any(p.name == "sheet" for p in self.declared)
        return [key for key in _ANNOTATION_BY_KEY if has_sheet and any(key in ASSAYS[a].keys for a in self._assays)]

    def format_annotation_expressions(self) -> list[str]:
        """The SQL that lists the features on X and Y. An annotation table that lacks a column lists none."""
        expressions = []
        for table, id_columns in map(_ANNOTATION_BY_KEY.__getitem__, self._annotated_keys):
            is_declared = any(p.name == table and p.relation for p in self.declared)
            name = f"coalesce({quote_identifier(table)}, '{OMITTED_RELATION}')" if is_declared else quote_literal(table)
            nulls = ", ".join(f"NULL AS {column}" for column in [*id_columns, "chrom"])
            ids = ", ".join(f"_a.{column}::VARCHAR" for column in id_columns)
            expressions.append(f"""(SELECT list(_r) FROM (
                SELECT unnest([{ids}]) AS id, _a.chrom::VARCHAR AS chrom
                FROM (FROM query_table({name}) UNION ALL BY NAME SELECT {nulls}) _a
                WHERE _a.chrom::VARCHAR IN {_SEX_CHROMOSOMES}) _r)""")
        return expressions

    def build_context(self, values: Mapping[str, Any], annotations: Sequence[pa.Array]) -> StudyContext:
        pedigree = values.get("pedigree")
        if not isinstance(pedigree, pa.Table) or not len(pedigree):
            pedigree = None
        tables = map(convert_list_to_table, annotations)
        return StudyContext(pedigree, dict(zip(self._annotated_keys, tables, strict=True)))

    def prepare_values(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The body's arguments, with the rules for values and features applied to each matrix."""
        prepared = {p.name: values[p.name] for p in self.declared}
        features = values["features"] if _FEATURES in self.added else None
        sources = {p.name: p.relation for p in self.declared if p.relation and p.relation.assay and values[p.name]}
        for name, relation in sources.items():
            if not relation.raw:
                prepared[name] = merge_probe_versions(mask_failed_detection(prepared[name]))
        if features is not None and sources:
            selected = [name for name in sources if find_feature_keys(prepared[name], features)]
            if not selected:
                source = prepared[next(iter(sources))]
                keys = " and ".join(source.features.column_names[:2])
                raise EpiduckError(f"features must name a relation with the key of {source.name}: {keys}.")
            prepared |= {name: select_features(prepared[name], features) for name in selected}
        return prepared

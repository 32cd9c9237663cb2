"""Parsing the `pedigree` table into validated, topologically sorted families."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Floats
from epiduck.common.messages import EpiduckError, format_list
from epiduck.genomics.sex import parse_sex
from epiduck.genomics.sheets import get_column, has_column

# Each genome's two parents, or none for a founder. Parents come before their children.
type Parents = Mapping[int, tuple[int, ...]]
type _Links = dict[str, tuple[str | None, str | None]]


@dataclass(frozen=True)
class PedigreeFamily:
    """Identical twins are one genome. An unknown mate of a known parent is a founder's genome with no person."""

    name: str
    parents: Parents
    # The genome of each member, by their index in the pedigree.
    genome: Mapping[int, int]

    def compute_kinship(self, through: Collection[int] | None = None) -> Floats:
        """Return the members' kinship matrix, counting only alleles of the founders in `through`, if given."""
        table, share = np.zeros((len(self.parents), len(self.parents))), np.zeros(len(self.parents))
        for child, pair in self.parents.items():
            if pair:
                table[child, :child] = table[:child, child] = (table[pair[0], :child] + table[pair[1], :child]) / 2
            share[child] = (share[pair[0]] + share[pair[1]]) / 2 if pair else through is None or child in through
            table[child, child] = (share[child] + (table[pair] if pair else 0)) / 2
        genomes = list(self.genome.values())
        return table[np.ix_(genomes, genomes)]

    def find_principal_founders(self, people: Collection[int]) -> list[int]:
        """Return the founders whose expected carrier count among `people` is at least 75% of the maximum."""
        expected_carriers = dict.fromkeys(self.parents, 0.0)
        for person, genome in self.genome.items():
            expected_carriers[genome] += person in people
        for child, pair in reversed(list(self.parents.items())):
            for parent in pair:
                expected_carriers[parent] += expected_carriers[child] / 2
        # A founder's own sample does not count, so that a couple stays together.
        for person, genome in self.genome.items():
            expected_carriers[genome] -= person in people
        founders = [genome for genome, pair in self.parents.items() if not pair]
        max_carriers = max(expected_carriers[genome] for genome in founders)
        return [genome for genome in founders if expected_carriers[genome] >= 0.75 * max_carriers]


@dataclass(frozen=True)
class Pedigree:
    """People are sorted by family and id. They include parents who are named but have no row."""

    families: list[PedigreeFamily]
    ids: list[tuple[str, str]]
    # Each person's row of the table, all NULL where they have none.
    table: pa.Table
    # From the sex column, or else inferred from being a father or a mother.
    sex: list[str | None]

    @classmethod
    def from_table(cls, table: pa.Table) -> Pedigree:
        if not len(table):
            raise EpiduckError("The pedigree has no rows. Ingest pedigree first, or name another with pedigree := '…'.")
        required = [read_ids(table, name) for name in ("family_id", "individual_id", "father_id", "mother_id")]
        optional = [read_ids(table, n) if has_column(table, n) else [None] * len(table) for n in ("sex", "twin_id")]
        optional[0] = [parse_sex(sex) for sex in optional[0]]
        records: dict[str, dict[str, tuple[Any, ...]]] = defaultdict(dict)
        for row, (family, person, *fields) in enumerate(zip(*required, *optional, strict=True)):
            if family is None or person is None:
                raise EpiduckError("The pedigree has a row with no family_id or no individual_id. Both are required.")
            if records[family].setdefault(person, (row, *fields))[0] != row:
                raise EpiduckError(
                    f"The pedigree has more than one row for {person} of family {family}; remove duplicates."
                )
        families, rows, sexes = [], [], []
        ids: list[tuple[str, str]] = []
        for name, listed in sorted(records.items()):
            unknown = {None, "0"} - listed.keys()
            links: _Links = {
                person: (None if father in unknown else father, None if mother in unknown else mother)
                for person, (_, father, mother, _, _) in listed.items()
            }
            roles = {
                parent: sex for pair in links.values() for parent, sex in zip(pair, ("male", "female"), strict=True)
            }
            links |= {parent: (None, None) for parent in roles if parent is not None and parent not in links}
            twins = {person: fields[4] for person, fields in listed.items() if fields[4] not in (None, "0")}
            for twin_id in set(twins.values()):
                if len({listed[person][3] for person in twins if twins[person] == twin_id} - {None}) > 1:
                    raise EpiduckError(
                        f"Twins {twin_id} of family {name} differ in sex. Give only identical twins a twin_id."
                    )
            families.append(_build_family(name, dict(sorted(links.items())), twins, len(ids)))
            for person in sorted(links):
                row, _, _, sex, _ = listed.get(person, (None,) * 5)
                ids.append((name, person))
                rows.append(row)
                sexes.append(sex or roles.get(person))
        return cls(families, ids, table.take(pa.array(rows, pa.int64())), sexes)

    @property
    def listed(self) -> np.ndarray:
        return np.asarray(get_column(self.table, "individual_id").is_valid())

    def keys(self, people: Any) -> dict[str, pa.Array]:
        """Return the `family_id` and `individual_id` columns for the indices in `people`."""
        names = ("family_id", "individual_id")
        return {name: pa.array(ids).take(people) for name, ids in zip(names, zip(*self.ids, strict=True), strict=True)}


def read_ids(table: pa.Table, name: str, relation_name: str = "The pedigree") -> list[Any]:
    return [text or None for text in get_column(table, name, relation_name).cast(pa.string()).to_pylist()]


def _build_family(name: str, links: _Links, twins: Mapping[str, str], first: int) -> PedigreeFamily:
    first_twin: dict[str, str] = {}
    alias = {person: first_twin.setdefault(twins[person], person) if person in twins else person for person in links}
    parents_by_person: dict[str, list[str | None]] = {
        person: [None, None] for person in links if alias[person] == person
    }
    for person, pair in links.items():
        merged = parents_by_person[alias[person]]
        for side, parent in enumerate(pair):
            if parent is not None and merged[side] not in (None, alias[parent]):
                raise EpiduckError(
                    f"{alias[person]} and {person} of family {name} share a twin_id but not their parents. "
                    "Give each set of identical twins its own twin_id."
                )
            merged[side] = merged[side] if parent is None else alias[parent]
        if merged[0] is not None and merged[0] == merged[1]:
            raise EpiduckError(
                f"{merged[0]} is both father and mother of {person} in family {name}. Check its parent ids."
            )
    try:
        order = list(TopologicalSorter({p: filter(None, pair) for p, pair in parents_by_person.items()}).static_order())
    except CycleError as error:
        cycle = format_list(error.args[1][1:])
        raise EpiduckError(
            f"In family {name} these people are their own ancestors: {cycle}. Check father_id and mother_id."
        ) from None
    parents: dict[int, tuple[int, ...]] = {}
    genome_by_person: dict[str, int] = {}

    def add_genome(pair: tuple[int, ...] = ()) -> int:
        parents[len(parents)] = pair
        return len(parents) - 1

    for person in order:
        genome_by_person[person] = add_genome(
            tuple(genome_by_person[p] if p else add_genome() for p in parents_by_person[person])
            if any(parents_by_person[person])
            else ()
        )
    return PedigreeFamily(
        name, parents, {first + index: genome_by_person[alias[person]] for index, person in enumerate(links)}
    )


def index_children(parents: Parents) -> dict[int, list[int]]:
    children: dict[int, list[int]] = {genome: [] for genome in parents}
    for child, pair in parents.items():
        for parent in pair:
            children[parent].append(child)
    return children


def select_with_ancestors(parents: Parents, genomes: Collection[int]) -> Parents:
    retained = set(genomes)
    for genome in reversed(list(parents)):
        if genome in retained:
            retained.update(parents[genome])
    return {genome: pair for genome, pair in parents.items() if genome in retained}


def trim_pedigree(parents: Parents, typed: Collection[int]) -> Parents:
    """Trim as heritEWAS does: keep `typed` and their ancestors, except untyped founder couples with one child."""
    retained = dict(select_with_ancestors(parents, typed))
    children = index_children(retained)
    for child, pair in list(retained.items()):
        if pair and all(not retained[parent] and parent not in typed and len(children[parent]) == 1 for parent in pair):
            retained[child] = ()
            for parent in pair:
                del retained[parent]
    return retained

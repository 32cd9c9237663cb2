"""Resolving the ids given to a withdrawal into the samples and subjects to remove, and their tombstones."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from epiduck.common.messages import EpiduckError, format_list
from epiduck.store.format import tombstones
from epiduck.store.format.manifest import Manifest, iter_manifests
from epiduck.store.format.tombstones import (
    hash_whole_subject,
    hash_withdrawn_id,
    link_tombstones,
    list_sample_keys,
    make_subject_key,
)
from epiduck.store.format.transactions import Transaction
from epiduck.store.samples.aliases import AliasIndex, read_id_columns

_ID_COLUMN_BY_KIND = {"samples": "sampleid", "subjects": "subjectid", "pedigree": "individualid"}


@dataclass(frozen=True)
class WithdrawalSelection:
    # The stored sample ids to remove.
    samples: set[str]
    # Those, the ids that were given for them, and their aliases in the sheets.
    ids: set[str]
    # The subjects that have no sample left.
    subjects: set[str]
    # The samples that remain of the other affected subjects.
    related_samples: set[str]
    # The retained samples whose ids differ from a withdrawn one only in case or punctuation.
    similar_samples: set[str]
    # All of the store's tombstones after the withdrawal.
    hashes: set[str]


class _Person(NamedTuple):
    """Individual ids are unique only within a family. The family is '' if it is unknown."""

    family: str
    subject: str


def select_withdrawn(transaction: Transaction, ids: Sequence[str], subject: bool) -> WithdrawalSelection:
    """Select the samples that `ids` name, or with `subject` their subjects, and those that are already withdrawn."""
    selector = _Selector(transaction, ids)
    people = {person for name in ids for person in selector.find_people(name)} if subject else set()
    if not subject:
        selector.reject_unknown_samples(ids)
    return selector.select([] if subject else ids, people)


class _Selector:
    def __init__(self, transaction: Transaction, ids: Sequence[str]) -> None:
        self.root, self.hashes = transaction.root, transaction.tombstones
        entries = list(transaction.base.entries.values())
        self.index = AliasIndex(entries, transaction.locate_file, ids)
        family_by_id: dict[tuple[str, str], str] = {}
        # Everyone in a sheet, a table of subjects or a pedigree, with the ids of their samples.
        self.samples_by_person: dict[_Person, set[str]] = defaultdict(set)
        for entry in (candidate for candidate in entries if candidate.kind in _ID_COLUMN_BY_KIND):
            for part in entry.parts:
                columns = read_id_columns(transaction.locate_file(part.file))
                names = map(str, columns[_ID_COLUMN_BY_KIND[entry.kind]])
                for name, family in zip(names, columns.get("familyid") or [None] * part.rows, strict=True):
                    family_by_id[entry.kind, name] = family or ""
                    if entry.kind != "samples":
                        self.samples_by_person[_Person(family or "", name)] = set()
        for group in self.index.find_groups(self.index.stored):
            families = {family_by_id.get(("samples", name), "") for name in group} - {""}
            for subject in {subject for name in group for subject in self.index.subjects[name]}:
                for family in families or {family_by_id.get(("subjects", subject), "")}:
                    self.samples_by_person[_Person(family, subject)] |= group & self.index.stored

    def reject_unknown_samples(self, ids: Sequence[str]) -> None:
        unknown = [
            name
            for name in ids
            if not self._find_stored_ids(name) and not tombstones.is_withdrawn_sample(name, self.hashes)
        ]
        # An earlier commit still holds the samples of a dropped table.
        for _, manifest in iter_manifests(self.root) if unknown else ():
            if isinstance(manifest, Manifest):
                earlier_samples = {sample for entry in manifest.entries.values() for sample in entry.samples}
                unknown = [name for name in unknown if name not in earlier_samples]
        if unknown:
            is_subject = any(
                make_subject_key(p.subject) == tombstones.make_id_key(unknown[0]) for p in self.samples_by_person
            )
            advice = f"{unknown[0]} is a subject: add --subject" if is_subject else "`FROM samples` lists the samples"
            raise EpiduckError(f"The store has no sample {format_list(unknown)}. {advice}.")

    def _find_stored_ids(self, name: str) -> set[str]:
        return self.index.stored.intersection(set().union(*self.index.find_groups([name])))

    def find_people(self, name: str) -> set[_Person]:
        """Return the records of the one subject that `name` identifies: by their id, `family/id`, or a sample's id."""
        candidates = self.samples_by_person
        people = {person for person in candidates if name in (person.subject, "/".join(person))}
        people = people or {p for p in candidates if make_subject_key(p.subject) == make_subject_key(name)}
        if not people:
            samples = self._find_stored_ids(name)
            people = {person for person, person_samples in candidates.items() if person_samples & samples}
        if not people and not tombstones.is_withdrawn_subject(name, self.hashes):
            raise EpiduckError(f"The store has no subject {name}. `FROM samples` lists the subjects.")
        if len(families := sorted({"/".join(person) for person in people if person.family})) > 1:
            raise EpiduckError(f"{name} is an individual in several families. Specify one of: {format_list(families)}.")
        return people or {_Person("", name)}

    def select(self, ids: Collection[str], people: set[_Person]) -> WithdrawalSelection:
        samples_by_person, hashes = self.samples_by_person, set(self.hashes)
        # Another spelling of a subject is the same person, unless a different family says otherwise.
        keys = {(person.family, make_subject_key(person.subject)) for person in people}
        people = people | {
            person
            for person in samples_by_person
            if not hashes.isdisjoint(hash_whole_subject(person.subject, scope) for scope in (None, person.family))
            or any(_is_same_person(person, family, key) for family, key in keys)
        }
        seeds = {*ids, *(name for person in people for name in samples_by_person.get(person, ()))}
        seeds |= {name for name in self.index.stored if tombstones.is_withdrawn_sample(name, hashes)}
        groups = self.index.find_groups(seeds)
        all_ids, sample_hashes = self.index.build_tombstones(groups)
        hashes |= sample_hashes
        samples = all_ids & self.index.stored
        affected = {person for person, person_samples in samples_by_person.items() if person_samples & samples}
        removed = people | {person for person in affected if samples_by_person[person] <= samples}
        retained = {person for person, person_samples in samples_by_person.items() if person_samples - samples}
        retained_keys = {make_subject_key(person.subject) for person in retained}
        retained_ids = {person.subject for person in retained}
        root_by_id = {name: hash_withdrawn_id(min(group)) for group in groups for name in group}
        for person in removed:
            person_hashes = {hash_withdrawn_id("/".join(person), "person")}
            if person.subject not in retained_ids:
                person_hashes.add(hash_withdrawn_id(person.subject, "subject"))
            if make_subject_key(person.subject) not in retained_keys:
                person_hashes |= tombstones.list_subject_tombstones(person.subject)
            if person in people:
                person_hashes |= self._list_whole_subject_tombstones(person, people, self.index.stored - samples)
            roots = {root_by_id[name] for name in samples_by_person.get(person, ()) if name in root_by_id}
            hashes |= link_tombstones(roots or [hash_withdrawn_id("/".join(person), "person")], person_hashes)
        related_samples = {name for person in affected for name in samples_by_person[person]} - samples
        subjects = {person.subject for person in removed} - retained_ids - all_ids
        withdrawn_keys = {key for name in all_ids for key in list_sample_keys(name)}
        similar_samples = {name for name in self.index.stored - samples if withdrawn_keys & list_sample_keys(name)}
        return WithdrawalSelection(samples, all_ids, subjects, related_samples, similar_samples, hashes)

    def _list_whole_subject_tombstones(self, person: _Person, people: set[_Person], retained: set[str]) -> set[str]:
        """Return the tombstones that exclude the person's future samples, and no one else's."""
        key = make_subject_key(person.subject)
        hashes = {hash_whole_subject(person.subject, person.family)} if person.family else set()
        has_namesake = any(make_subject_key(other.subject) == key for other in self.samples_by_person.keys() - people)
        is_numbered_in_family = key.isdigit() and any(p.family and p.subject == person.subject for p in people)
        if not has_namesake and not is_numbered_in_family:
            hashes.add(hash_whole_subject(person.subject))
            # A file may name its samples for their subjects.
            if not key.isdigit() and key not in map(tombstones.make_id_key, retained):
                hashes |= tombstones.list_sample_tombstones(person.subject)
        return hashes


def _is_same_person(person: _Person, family: str, subject_key: str) -> bool:
    return make_subject_key(person.subject) == subject_key and (
        person.family == family or "" in (person.family, family)
    )
